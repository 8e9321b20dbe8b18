"""Keeps two jobs from saving in one directory."""

import contextlib
import dataclasses
import errno
import fcntl
import os
import threading
from collections.abc import Callable, Iterator

from etils import epath

from jaxdist.checkpoints._chunks import is_remote

_FILE = ".lock"


@dataclasses.dataclass
class _Hold:
    thread: int
    user: object
    handle: int | None
    count: int = 0


# A POSIX lock belongs to a process, so the threads of this one are told apart here.
_holds: dict[str, _Hold] = {}
_changing = threading.Lock()


def in_use(directory: epath.Path) -> BlockingIOError:
    return BlockingIOError(
        f"Another job is saving checkpoints in {directory}. Wait for it to end, or give each job "
        "a directory of its own."
    )


@contextlib.contextmanager
def held(directory: epath.Path, user: object, on_taking: Callable[[], None]) -> Iterator[None]:
    """Holds a directory. Blocks of one thread or one `user` nest, and any thread may end them.

    Args:
        directory: It must exist.
        user: Who asks.
        on_taking: Called unless this process held the directory already.

    Raises:
        BlockingIOError: If another process or thread holds it.
    """
    key = str(directory) if is_remote(directory) else os.path.realpath(directory)
    with _changing:
        if (hold := _holds.get(key)) is None:
            hold = _holds[key] = _Hold(threading.get_ident(), user, _lock(directory))
        elif hold.thread != threading.get_ident() and hold.user is not user:
            raise in_use(directory)
        hold.count += 1
        is_first = hold.count == 1
    try:
        if is_first:
            on_taking()
        yield
    finally:
        with _changing:
            hold.count -= 1
            if not hold.count and _holds.pop(key).handle is not None:
                with contextlib.suppress(OSError):
                    os.unlink(directory / _FILE)
                os.close(hold.handle or 0)


def _lock(directory: epath.Path) -> int | None:
    """Uses `lockf`: unlike `flock`, a data loader's forked workers do not keep it past our end."""
    if is_remote(directory):
        return None
    while True:
        handle = os.open(directory / _FILE, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                return handle  # Some network file systems have no locks.
            os.close(handle)
            raise in_use(directory) from None
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(handle), os.stat(directory / _FILE)):
                return handle
        os.close(handle)  # Its last holder has removed this file.
