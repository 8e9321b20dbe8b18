"""This process's watchdog, and the two calls through which training keeps it informed."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from jaxdist._compat import cluster as compat
from jaxdist.cluster.health import _exit
from jaxdist.cluster.health._watchdog import Launch, Watchdog

_T = TypeVar("_T")
DEFAULT_TIMEOUT = 600.0

_watchdog: Watchdog | None = None
_starting = threading.Lock()


def checked_timeout(timeout: float | None) -> float:
    """Returns `timeout`, or else `JAXDIST_TIMEOUT` or the default, in seconds."""
    name = "JAXDIST_TIMEOUT" if timeout is None else "timeout"
    value = (os.environ.get(name) or DEFAULT_TIMEOUT) if timeout is None else timeout
    with contextlib.suppress(TypeError, ValueError):
        if (seconds := float(value)) > 0:
            return min(seconds, 1e6)  # What JAX can hold, as milliseconds in 32 bits.
    raise ValueError(f"{name} must be a positive number of seconds, not {value!r}.")


def current(timeout: float | None = None) -> Watchdog | None:
    """Returns the watchdog, or None if this process has no peers.

    The first call starts it, so that it also serves those who call `jax.distributed` themselves.
    """
    global _watchdog
    if _watchdog is not None and _watchdog.store.is_open():
        return _watchdog
    if (store := compat.open_store()) is None:
        return None
    with _starting:
        if _watchdog is None or not _watchdog.store.is_open():
            watchdog = Watchdog(store, checked_timeout(timeout))
            watchdog.start()
            _exit.install(watchdog)
            _drop_source_lines()
            _watchdog = watchdog
    return _watchdog


def _drop_source_lines() -> None:
    """After JAX 0.10, ranks hang in a collective if they reached it from different lines.

    This keeps the lines out of compiled programs only. A jaxpr still has them.
    """
    import jax

    if jax.__version_info__ >= (0, 11) and "JAX_TRACEBACK_IN_LOCATIONS_LIMIT" not in os.environ:
        jax.config.update("jax_traceback_in_locations_limit", 0)


@contextlib.contextmanager
def busy(what: str) -> Iterator[None]:
    """Marks long work of this process, so that waiting peers do not take it for a stall.

    Blocks may nest, and may run on any thread. Peers wait for an hour or ten times `timeout`,
    whichever is longer.

    Args:
        what: The work, such as `"exporting the model"`, for the message if it never ends.

    Examples:
        >>> with busy("building the vocabulary"):
        ...     vocabulary = sorted(set("a long text"))
    """
    watchdog = current()
    with watchdog.busy(what) if watchdog else contextlib.nullcontext():
        yield


def launch_collective(what: str, fn: Callable[..., _T], *args: Any) -> _T:
    """Calls a compiled function that communicates, and ends the job if it never finishes.

    Every process makes the same such calls in the same order. This does not wait for the
    result: if that stays pending for `timeout`, the watchdog names the ranks that have not
    reached the call.

    Args:
        what: The call, such as `"the training step"`, for that message.
        fn: The first leaf of its result must be a small array that is never donated.
        *args: The arguments of `fn`.

    Returns:
        `fn(*args)`.
    """
    watchdog = current()
    if watchdog is None:
        return fn(*args)
    watchdog.raised = None
    launch = watchdog.latest = Launch(watchdog.latest.number + 1, what)
    watchdog.pending.append(launch)
    try:
        result = fn(*args)
        launch.output = _first_array(result)
    except Exception as error:
        launch.broken = compat.is_broken_connection(error)
        raise
    finally:
        launch.returned = True
    return result


def _first_array(tree: Any) -> Any:
    import jax

    # Flattening a whole training state would cost more than everything else here.
    for part in tree if isinstance(tree, tuple) else (tree,):
        for leaf in jax.tree.leaves(part):
            return leaf if hasattr(leaf, "is_ready") else None
    return None
