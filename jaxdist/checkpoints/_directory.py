"""A directory of checkpoints: its folders' names, and how one appears and goes, all at once.

On a local disk that is a rename. An object store has none, so there a marker beside the folder says
that it does not count. Process 0 alone changes the directory.
"""

import contextlib
import itertools
import os
import re
import urllib.parse
import uuid
from typing import NamedTuple

from etils import epath

from jaxdist.checkpoints import _manifest
from jaxdist.checkpoints._chunks import file_size, is_remote, write_file

_NAME = re.compile(r"(0|[1-9][0-9]*)(?:\.([1-9][0-9]*))?")
_UNFINISHED = re.compile(r"([0-9.]+)\.jaxdist-tmp-[0-9a-f]+")
_STORES = ("gs://", "s3://", "az://")


class Entry(NamedTuple):
    """One checkpoint's folder. Entries sort from oldest to newest."""

    step: int
    generation: int  # A step saved again gets a new folder, so that the old one stays whole.

    @property
    def name(self) -> str:
        return f"{self.step}.{self.generation}" if self.generation else str(self.step)


def resolve(directory: str | os.PathLike[str]) -> epath.Path:
    path = os.fspath(directory)
    if path.startswith("file://"):
        path = urllib.parse.unquote(path.removeprefix("file://"))
    if path.startswith(_STORES):
        return epath.Path(path)
    if re.match(r"[\w+.-]+:/", path):  # `pathlib` drops a URL's second slash.
        raise ValueError(
            f"Checkpoints cannot be kept at {path!r}. Pass an absolute path, or a string that "
            f"begins with one of {', '.join(_STORES)}."
        )
    return epath.Path(os.path.abspath(os.path.expanduser(path)))


def _names(directory: epath.Path) -> set[str]:
    try:
        return {path.name for path in directory.iterdir()}
    except FileNotFoundError:  # `exists` would also say no for a lack of permission.
        return set()


def _unfinished(names: set[str]) -> dict[str, str]:
    """Returns, for each temporary name, the name of the checkpoint that it stands for."""
    return {name: match[1] for name in names if (match := _UNFINISHED.fullmatch(name))}


def entries(directory: epath.Path, owner: str = "jaxdist") -> list[Entry]:
    """Returns the finished checkpoints, damaged or not, oldest first."""
    names, found = _names(directory), []
    if is_remote(directory):
        names -= set(_unfinished(names).values())
    for match in filter(None, map(_NAME.fullmatch, names)):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if _manifest.owner(directory / match[0]) == owner:
                found.append(Entry(int(match[1]), int(match[2] or 0)))
    return sorted(found)


class Draft(NamedTuple):
    """A checkpoint that is being written, or removed."""

    directory: epath.Path
    entry: Entry
    token: str

    @property
    def marker(self) -> epath.Path:
        return self.directory / f"{self.entry.name}.jaxdist-tmp-{self.token}"

    @property
    def folder(self) -> epath.Path:
        return self.directory / self.entry.name if is_remote(self.directory) else self.marker

    @classmethod
    def begin(cls, directory: epath.Path, step: int) -> "Draft":
        names = _names(directory)
        taken = filter(None, map(_NAME.fullmatch, [*names, *_unfinished(names).values()]))
        generation = max((int(m[2] or 0) for m in taken if int(m[1]) == step), default=-1) + 1
        draft = cls(directory, Entry(step, generation), uuid.uuid4().hex[:12])
        if is_remote(directory):
            draft.marker.write_bytes(b"")
        else:
            draft.marker.mkdir()
        return draft

    def try_writing(self, process: int) -> None:
        """Raises OSError unless this process can write into the draft that process 0 began."""
        file_size(self.marker)
        probe = self.folder / f"probe-{process}"
        write_file(probe, b"jaxdist")
        probe.unlink()

    def commit(self) -> None:
        if is_remote(self.directory):
            self.marker.unlink()
            return
        os.rename(self.folder, self.directory / self.entry.name)
        # After a power cut, the removal of older checkpoints must not be all that is left.
        handle = os.open(self.directory, os.O_RDONLY)
        with contextlib.suppress(OSError):  # Not every file system can sync a directory.
            os.fsync(handle)
        os.close(handle)

    def discard(self) -> None:
        """Removes the draft. It does nothing after `commit`."""
        if self.marker.exists():
            _remove_unfinished(self.marker, self.entry.name)


def _remove_unfinished(marker: epath.Path, name: str) -> None:
    if is_remote(marker):
        if (marker.parent / name).exists():
            (marker.parent / name).rmtree()
        marker.unlink()
    else:
        marker.rmtree()


def remove_unfinished(directory: epath.Path) -> None:
    """Removes what killed jobs left behind."""
    for marker, name in _unfinished(_names(directory)).items():
        with contextlib.suppress(OSError):  # A survivor of that job may still be writing there.
            _remove_unfinished(directory / marker, name)


def remove(directory: epath.Path, entry: Entry) -> None:
    draft = Draft(directory, entry, uuid.uuid4().hex[:12])
    if is_remote(directory):
        draft.marker.write_bytes(b"")
    else:
        os.rename(directory / entry.name, draft.marker)
    draft.discard()


def set_aside(directory: epath.Path, entry: Entry, reason: str) -> epath.Path:
    """Gives a folder a name that no longer counts as a checkpoint, and returns its new path."""
    names = _names(directory)
    spellings = (f"{entry.name}.{reason}{f'-{n}' * (n > 1)}" for n in itertools.count(1))
    path = directory / next(name for name in spellings if name not in names)
    (directory / entry.name).rename(path)
    return path
