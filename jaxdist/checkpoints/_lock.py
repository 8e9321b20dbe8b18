"""Keeps two jobs from saving in one directory."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator

from etils import epath

from jaxdist.checkpoints._stores import store_of


@dataclasses.dataclass
class _Hold:
    thread: int
    user: object
    lock: contextlib.ExitStack
    count: int = 0


_holds: dict[str, _Hold] = {}  # This process's, by directory.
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
        directory: It is made if need be.
        user: Who asks.
        on_taking: Called unless this process held the directory already.

    Raises:
        BlockingIOError: If another process or thread holds it.
    """
    store = store_of(directory)
    store.make_folder(directory)
    key = store.identity(directory)
    with _changing:
        if (hold := _holds.get(key)) is None:
            hold = _Hold(threading.get_ident(), user, contextlib.ExitStack())
            try:
                hold.lock.enter_context(store.locked(directory))
            except BlockingIOError:
                raise in_use(directory) from None
            _holds[key] = hold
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
            if not hold.count:
                _holds.pop(key).lock.close()
