"""Replaces a bundle's files as one step, so that a failed or killed save loses nothing.

The new files are written in a hidden folder. Renaming that to `bundles.INCOMING` is the step:
readers prefer what is there, so the files can then move into place one by one. The bundle's own
folder stays, and so does all else in it, such as a log that is being written.

A mount of an object store may be unable to rename a folder. There the files go into `INCOMING` one
by one, beside a mark that makes readers ignore them, and removing the mark is the step.
"""

import contextlib
import errno
import os
import pathlib
import shutil
import time
import uuid
from collections.abc import Iterator

from jaxdist import _files
from jaxdist.program import bundles, local_path

_ABANDONED_SECONDS = 24 * 3600
_OCCUPIED = (errno.ENOTEMPTY, errno.EEXIST)
_POLL_SECONDS = 0.1


def _staging_prefix(folder: pathlib.Path) -> str:
    return f".{folder.name}.saving-"


def destination(path: str | os.PathLike[str]) -> pathlib.Path:
    """Returns the folder to write, having checked that it is absent, empty or a bundle."""
    if not os.fspath(path):
        raise ValueError("The path is empty. Give the folder to write, such as 'model'.")
    folder = local_path(path).resolve()
    if not folder.exists():
        return folder
    if folder.is_dir():
        names = {entry.name for entry in folder.iterdir()} - {bundles.INCOMING, _files.LOCK}
        if all(name.startswith(_staging_prefix(folder)) for name in names):
            return folder
        if bundles.own_files(folder):
            return folder
    raise FileExistsError(
        f"{path} exists and is not a bundle, so it was left alone. Remove it, or save to a new "
        "folder."
    )


def _remove_abandoned(place: pathlib.Path, prefix: str) -> None:
    with contextlib.suppress(OSError):
        for other in place.iterdir():
            age = time.time() - other.stat().st_ctime if other.name.startswith(prefix) else 0
            if age > _ABANDONED_SECONDS:
                shutil.rmtree(other)


def _renamed(staging: pathlib.Path, target: pathlib.Path) -> bool:
    """Renames a folder, or returns False if another that has files is in the way."""
    try:
        staging.rename(target)
    except OSError as error:
        if error.errno not in _OCCUPIED:
            raise
        return False
    return True


def _move_in(folder: pathlib.Path) -> None:
    """Completes the save whose files are incoming: this one, a killed one or a concurrent one."""
    incoming = folder / bundles.INCOMING
    if incoming.is_symlink():
        raise FileExistsError(f"{incoming} is a link, and save needs its name. Remove it.")
    with contextlib.suppress(FileNotFoundError):
        for file in list(incoming.iterdir()):
            with contextlib.suppress(FileNotFoundError):
                file.replace(folder / file.name)
    with contextlib.suppress(OSError):  # The next save's files may be in it already.
        incoming.rmdir()


def _by_renaming(staging: pathlib.Path, folder: pathlib.Path) -> bool:
    """Returns False if the files must go in one by one instead."""
    try:
        if not folder.exists() and _renamed(staging, folder):
            return True
        while not _renamed(staging, destination(folder) / bundles.INCOMING):
            if (folder / bundles.INCOMING / bundles.UNFINISHED).exists():
                return False
            _move_in(folder)
    except OSError as error:
        if error.errno not in _files.NO_FOLDER_RENAME:
            raise
        return False
    _move_in(folder)
    return True


def _file_by_file(staging: pathlib.Path, folder: pathlib.Path) -> None:
    incoming = folder / bundles.INCOMING
    folder.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        while True:
            with contextlib.suppress(BlockingIOError):
                stack.enter_context(_files.locked(folder))
                break
            time.sleep(_POLL_SECONDS)
        mark = incoming / bundles.UNFINISHED
        if mark.exists() and not incoming.is_symlink():  # A save was killed before its step.
            for file in sorted(incoming.iterdir(), key=lambda file: file == mark):
                file.unlink()
        _move_in(folder)
        incoming.mkdir(exist_ok=True)
        mark.touch()
        for file in list(staging.iterdir()):
            file.replace(incoming / file.name)
        mark.unlink()
        _move_in(folder)


def _install(staging: pathlib.Path, folder: pathlib.Path) -> None:
    older = bundles.own_files(destination(folder))
    for file in staging.glob("program.*.mlirbc"):
        if file.name not in older and (folder / file.name).exists():
            raise FileExistsError(
                f"{folder / file.name} is not part of the bundle, and save needs its name. Move it."
            )
    if not _by_renaming(staging, folder):
        _file_by_file(staging, folder)
    for name in older - bundles.own_files(folder):  # Functions that the bundle no longer has.
        (folder / name).unlink(missing_ok=True)


@contextlib.contextmanager
def new_bundle(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields an empty folder, whose files become the bundle `folder` if the block succeeds."""
    if not folder.exists() and bundles.own_files(bundles.set_aside(folder)):
        bundles.set_aside(folder).rename(folder)
    prefix = _staging_prefix(folder)
    for place in (folder, folder.parent):
        _remove_abandoned(place, prefix)
    # Inside the folder if it exists, because it may be a file system of its own.
    staging = (folder if folder.exists() else folder.parent) / (prefix + uuid.uuid4().hex[:8])
    staging.mkdir(parents=True)
    try:
        with _files.naming(folder):
            yield staging
            for path in staging.iterdir():
                _files.flush(path)
        _install(staging, folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
