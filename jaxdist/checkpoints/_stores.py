"""The two kinds of place that hold checkpoints: local folders, and object stores."""

import contextlib
import os
import pathlib
import re
import shutil
import urllib.parse
from typing import Any

import numpy as np
from etils import epath

from jaxdist import _files

_SCHEMES = ("gs://", "s3://", "az://")
_LEAST_LINKED_BYTES = 4096  # Linking less saves no block of the disk.


class ObjectStore:
    """Has only objects, each written whole. A folder is a common start of their names."""

    is_on_every_host = True

    def identity(self, folder: epath.Path) -> str:
        return str(folder)

    def make_folder(self, folder: epath.Path) -> None:
        pass

    def locked(self, folder: epath.Path) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def size(self, path: epath.Path) -> int:
        return path.stat().length

    def write(self, path: epath.Path, data: Any) -> None:
        with path.open("wb") as file:
            file.write(data)

    def link_if_equal(self, source: epath.Path, path: epath.Path, data: np.ndarray) -> bool:
        return False

    def is_linked(self, path: epath.Path) -> bool:
        return False

    def renamed(self, folder: epath.Path, target: epath.Path) -> bool:
        return False

    def can_rename(self, folder: epath.Path, target: epath.Path) -> bool:
        return False

    def remove(self, folder: epath.Path) -> None:
        folder.rmtree()


class LocalFolders:
    """A disk or a mount. It may have hard links, locks and the renaming of folders."""

    is_on_every_host = False

    def identity(self, folder: epath.Path) -> str:
        return os.path.realpath(folder)

    def make_folder(self, folder: epath.Path) -> None:
        os.makedirs(folder, exist_ok=True)

    def locked(self, folder: epath.Path) -> contextlib.AbstractContextManager[None]:
        return _files.locked(folder)

    def size(self, path: epath.Path) -> int:
        return os.stat(path).st_size  # epath also looks up the owner, whom a container often lacks.

    def write(self, path: epath.Path, data: Any) -> None:
        """Writes through to the disk."""
        with _files.naming(path), open(path, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def link_if_equal(self, source: epath.Path, path: epath.Path, data: np.ndarray) -> bool:
        """Makes `path` a hard link to `source`, if that holds the bytes `data`."""
        with contextlib.suppress(OSError):  # No such file, or a file system without links.
            if data.size >= _LEAST_LINKED_BYTES and np.array_equal(np.fromfile(source, "u1"), data):
                os.link(source, path)
                return True
        return False

    def is_linked(self, path: epath.Path) -> bool:
        return os.path.exists(path) and os.stat(path).st_nlink > 1

    def renamed(self, folder: epath.Path, target: epath.Path) -> bool:
        """Renames a folder in one step, or returns False if the file system cannot."""
        try:
            os.rename(folder, target)
        except OSError as error:
            if error.errno not in _files.NO_FOLDER_RENAME:
                raise
            return False
        # After a power cut, the removal of older checkpoints must not be all that is left.
        with contextlib.suppress(OSError):  # Not every system can sync a directory.
            handle = os.open(target.parent, os.O_RDONLY)
            try:
                os.fsync(handle)
            finally:
                os.close(handle)
        return True

    def can_rename(self, folder: epath.Path, target: epath.Path) -> bool:
        """Tries it under these two free names. Some mounts can rename only an empty folder."""
        os.mkdir(folder)
        try:
            pathlib.Path(folder, "probe").touch()
            return self.renamed(folder, target)
        finally:
            shutil.rmtree(target if target.exists() else folder, ignore_errors=True)

    def remove(self, folder: epath.Path) -> None:
        """Of a link to another run's checkpoint, it removes only the link."""
        if os.path.islink(folder):
            os.unlink(folder)
        else:
            shutil.rmtree(folder)


def store_of(path: epath.Path) -> ObjectStore | LocalFolders:
    return ObjectStore() if os.fspath(path).startswith(_SCHEMES) else LocalFolders()


def resolve(directory: str | os.PathLike[str]) -> epath.Path:
    path = os.fspath(directory)
    if path.startswith("file://"):
        path = urllib.parse.unquote(path.removeprefix("file://"))
    if path.startswith(_SCHEMES):
        return epath.Path(path)
    if re.match(r"[\w+.-]{2,}:/", path):  # `pathlib` drops a URL's second slash.
        raise ValueError(
            f"Checkpoints cannot be kept at {path!r}. Pass an absolute path, or a string that "
            f"begins with one of {', '.join(_SCHEMES)}."
        )
    return epath.Path(os.path.abspath(os.path.expanduser(path)))
