"""A directory of checkpoints: its folders' names, and how one appears and goes, all at once.

Where folders can be renamed, an unfinished one has a temporary name. Elsewhere it has its own name,
and an empty file beside it says that it does not count. Process 0 alone changes the directory.
"""

import contextlib
import itertools
import re
import uuid
from typing import NamedTuple

import jax
from etils import epath

from jaxdist import cluster
from jaxdist.checkpoints import _manifest
from jaxdist.checkpoints._stores import store_of

_NAME = re.compile(r"(0|[1-9][0-9]*)(?:\.([1-9][0-9]*))?")
_UNFINISHED = re.compile(r"([0-9.]+)\.jaxdist-tmp-[0-9a-f]+")


class Saved(NamedTuple):
    """One checkpoint's folder. They sort from oldest to newest."""

    step: int
    generation: int  # A step saved again gets a new folder, so that the old one stays whole.

    @property
    def name(self) -> str:
        return f"{self.step}.{self.generation}" if self.generation else str(self.step)


def _names(directory: epath.Path) -> set[str]:
    try:
        return {path.name for path in directory.iterdir()}
    except FileNotFoundError:  # `exists` would also say no for a lack of permission.
        return set()


def _unfinished(names: set[str]) -> dict[str, str]:
    """Returns, for each temporary name, the name of the checkpoint that it stands for."""
    return {name: match[1] for name in names if (match := _UNFINISHED.fullmatch(name))}


def _temporary(entry: Saved) -> str:
    return f"{entry.name}.jaxdist-tmp-{uuid.uuid4().hex[:12]}"


def _is_marker(path: epath.Path) -> bool:
    return path.exists() and not path.is_dir()


def entries(directory: epath.Path, owner: str = "jaxdist") -> list[Saved]:
    """Returns the finished checkpoints, damaged or not, oldest first."""
    names, found = _names(directory), []
    names -= {name for marker, name in _unfinished(names).items() if _is_marker(directory / marker)}
    for match in filter(None, map(_NAME.fullmatch, names)):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if _manifest.owner(directory / match[0]) == owner:
                found.append(Saved(int(match[1]), int(match[2] or 0)))
    return sorted(found)


def require_newest_on_first(directory: epath.Path) -> None:
    """Raises if another host's own disk has a later checkpoint. Every process calls it."""
    if jax.process_count() == 1 or store_of(directory).is_on_every_host:
        return

    def newest(is_asked: bool) -> int:
        with contextlib.suppress(OSError):  # If process 0 cannot list it, it says so later.
            return max((e.step for e in entries(directory)), default=-1) if is_asked else -1
        return -1

    # Process 0 looks last, so that a job that is saving there cannot make it seem behind.
    is_first, what = jax.process_index() == 0, "looking for checkpoints"
    others = cluster.everywhere(what, lambda: newest(not is_first))
    own = cluster.everywhere(what, lambda: newest(is_first))[0]
    if (step := max(others)) > own:
        raise FileNotFoundError(
            f"Rank {others.index(step)} holds checkpoints up to step {step} in {directory}, but "
            f"rank 0, which reads for all, has {f'only step {own}' if own >= 0 else 'none'}. The "
            "hosts do not share this directory. Copy it to rank 0's host, make that host rank 0, "
            "or use a shared directory. To go on without them, move them away."
        )


class Draft(NamedTuple):
    """A checkpoint that is being written.

    Attributes:
        temporary: The name of its folder or, if it is written in place, of the file beside it.
    """

    directory: epath.Path
    entry: Saved
    temporary: str
    is_in_place: bool

    @property
    def folder(self) -> epath.Path:
        return self.directory / (self.entry.name if self.is_in_place else self.temporary)

    @classmethod
    def begin(cls, directory: epath.Path, step: int) -> "Draft":
        names, store = _names(directory), store_of(directory)
        taken = filter(None, map(_NAME.fullmatch, [*names, *_unfinished(names).values()]))
        entry = Saved(
            step, max((int(m[2] or 0) for m in taken if int(m[1]) == step), default=-1) + 1
        )
        can_rename = store.can_rename(directory / _temporary(entry), directory / _temporary(entry))
        draft = cls(directory, entry, _temporary(entry), is_in_place=not can_rename)
        if draft.is_in_place:
            store.write(directory / draft.temporary, b"")
        store.make_folder(draft.folder)
        return draft

    def try_writing(self, process: int) -> None:
        """Raises OSError unless this process can write into the draft that process 0 began."""
        store, probe = store_of(self.directory), self.folder / f"probe-{process}"
        store.size(self.directory / self.temporary)
        store.write(probe, b"jaxdist")
        probe.unlink()

    def commit(self) -> None:
        if self.is_in_place:
            (self.directory / self.temporary).unlink()
        elif not store_of(self.directory).renamed(self.folder, self.directory / self.entry.name):
            _move_by_copy(self.folder, self.entry)

    def discard(self) -> None:
        """Removes the draft. It does nothing after `commit`."""
        _remove_unfinished(self.directory / self.temporary, self.entry.name)


def _copy(folder: epath.Path, target: epath.Path) -> None:
    store_of(target).make_folder(target)
    for path in folder.iterdir():
        if path.is_dir():
            _copy(path, target / path.name)
        else:
            store_of(target).write(target / path.name, path.read_bytes())


def _move_by_copy(folder: epath.Path, entry: Saved) -> None:
    """Commits on a mount that renames only folders of a few files."""
    store, marker = store_of(folder), folder.parent / _temporary(entry)
    store.write(marker, b"")
    _copy(folder, folder.parent / entry.name)
    marker.unlink()
    store.remove(folder)


def _remove_unfinished(temporary: epath.Path, name: str) -> None:
    store = store_of(temporary)
    if _is_marker(temporary):
        if (temporary.parent / name).exists():
            store.remove(temporary.parent / name)
        temporary.unlink()
    elif temporary.exists():
        store.remove(temporary)


def remove_unfinished(directory: epath.Path) -> None:
    """Removes what killed jobs left behind."""
    for temporary, name in _unfinished(_names(directory)).items():
        with contextlib.suppress(OSError):  # A survivor of that job may still be writing there.
            _remove_unfinished(directory / temporary, name)


def remove(directory: epath.Path, entry: Saved) -> None:
    store, temporary = store_of(directory), directory / _temporary(entry)
    if not store.renamed(directory / entry.name, temporary):
        store.write(temporary, b"")
    _remove_unfinished(temporary, entry.name)


def set_aside(directory: epath.Path, entry: Saved, reason: str) -> epath.Path:
    """Gives a folder a name that no longer counts as a checkpoint, and returns its new path."""
    names, store = _names(directory), store_of(directory)
    spellings = (f"{entry.name}.{reason}{f'-{n}' * (n > 1)}" for n in itertools.count(1))
    path = directory / next(name for name in spellings if name not in names)
    if not store.renamed(directory / entry.name, path):
        _copy(directory / entry.name, path)
        remove(directory, entry)
    return path
