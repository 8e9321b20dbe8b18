"""Replacing a file whole, and locking one."""

import contextlib
import errno
import os
import pathlib
import uuid
from collections.abc import Iterator

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
# How mounts of object stores refuse to rename a folder. gcsfuse says EMFILE.
NO_FOLDER_RENAME = (errno.EMFILE, errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV, errno.EPERM)


@contextlib.contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Adds the path to a system error that has none, as that of a write to a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = os.fspath(path)
        raise


@contextlib.contextmanager
def replacing(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields a path to write, which becomes `path` if the block succeeds. It makes the folders.

    After a failure, a kill or a power cut, `path` is the older file or the whole new one.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex[:8]}.partial")
    try:
        with naming(path):
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Holds a folder's lock until the block or the process ends. Any thread may end the block.

    A forked child, such as a loader's worker, does not hold it. Where the file system has no
    locks, it holds nothing: a mere lock file would outlive a killed job, and bar its restart.

    Raises:
        BlockingIOError: If it is held already.
    """
    import filelock

    path = pathlib.Path(folder, ".lock")
    lock = filelock.FileLock(path, blocking=False, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise BlockingIOError(errno.EAGAIN, "The folder is in use", os.fspath(folder)) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # filelock never takes a file that has been removed.
            path.unlink()
        lock.release()
