"""Work that may fail on some processes, after which all must go the same way."""

import builtins
import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from jaxdist.cluster import health
from jaxdist.cluster._gather import Round, gather
from jaxdist.cluster.health import Fault, name_ranks

# The errors that another process raises as the same type. The rest become a RuntimeError.
_KINDS = (
    BlockingIOError,
    FileNotFoundError,
    PermissionError,
    OSError,
    FloatingPointError,
    TypeError,
    ValueError,
    Exception,
)
_MAX_QUOTED = 4000


def everywhere(what: str, fn: Callable[[], Any], patience: float | None = None) -> list[Any]:
    """Runs `fn` on every process, and raises on all of them if it raised on any.

    Args:
        what: The work, such as `"reading a checkpoint"`. Every process passes the same.
        fn: Returns something small that `json.dumps` takes. It may take long.
        patience: The seconds that a process on which `fn` failed waits for the others, before it
            raises alone. Give it where the others may be waiting for that process inside `fn`.

    Returns:
        The results, by `jax.process_index()`.

    Examples:
        >>> everywhere("counting files", lambda: 3)
        [3]
    """
    import jax

    watchdog = health.current()
    if watchdog is None:
        return gather(what, fn())
    result = error = failure = None
    try:
        with health.busy(what):
            result = fn()
    except Exception as caught:
        kind = next(kind for kind in _KINDS if isinstance(caught, kind))
        error, failure = caught, [kind.__name__, type(caught).__name__, str(caught)[:_MAX_QUOTED]]
    meeting = Round(watchdog, f"everywhere {what}")
    meeting.arrive(json.dumps([jax.process_index(), result, failure]))
    try:
        outcomes = meeting.values(what, patience if error else None)
    except TimeoutError:
        if error is None:
            raise
        outcomes = []
        watchdog.raised = None
    failures = {rank: failure for rank, (*_, failure) in enumerate(outcomes) if failure}
    if failures:
        rank, (name, shown, text) = min(failures.items())
        if error is None:
            kind = RuntimeError if name == "Exception" else getattr(builtins, name)
            error = kind(f"On {name_ranks([rank])}: {text or shown}")
        if len(failures) < len(outcomes):
            watchdog.raised = Fault((rank,), f"raised {shown}: {text[:400]}"), error
    if error is not None:
        raise error
    return [result for _, result, _ in sorted(outcomes, key=lambda outcome: outcome[0])]


def all_arrive(what: str, value: Any, timeout: float) -> bool:
    """Whether every process calls this with the same `value` within `timeout` seconds."""
    watchdog = health.current()
    if watchdog is None:
        return True
    try:
        meeting = Round(watchdog, f"arrive {what}")
        meeting.arrive(json.dumps(value))
        return all(theirs == value for theirs in meeting.values(what, timeout))
    except (TimeoutError, RuntimeError):  # The latter if the coordinator is gone.
        return False


@contextlib.contextmanager
def keeping_the_blame() -> Iterator[None]:
    """Lets processes meet while they handle an error, and still name the rank that caused it."""
    watchdog = health.current()
    raised = watchdog.raised if watchdog else None
    try:
        yield
    finally:
        if watchdog:
            watchdog.raised = raised
