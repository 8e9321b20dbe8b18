"""What happens when a rank's script ends: by an exception, by `sys.exit`, or at its last line.

Left alone, JAX waits at exit for every peer, while they wait for this rank in a collective.
"""

import atexit
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import Any, ClassVar, NoReturn

from jaxdist._compat import cluster as compat
from jaxdist.cluster.health._faults import Fault
from jaxdist.cluster.health._waiting import Wait
from jaxdist.cluster.health._watchdog import Watchdog

_MAX_QUOTED = 400
_THE_END = "the end of the script (put long work of one rank in `jaxdist.cluster.busy`)"


class _Exit(SystemExit):
    """Notes the exit status, which Python tells neither to `excepthook` nor to `atexit`."""

    uncaught: ClassVar[object] = None

    @property
    def code(self) -> Any:  # type: ignore[override]
        code = self.args[0] if self.args else None
        if sys._getframe().f_back is None:  # The interpreter itself asks, on its way out.
            _Exit.uncaught = code
        return code


def _exit(status: object = None, /) -> NoReturn:
    raise _Exit(status) if status is not None else _Exit


def install(watchdog: Watchdog) -> None:
    """Makes every way out of the script lead through `watchdog`."""
    previous_hook, pid = sys.excepthook, os.getpid()

    def in_the_job() -> bool:
        return watchdog.store.is_open() and os.getpid() == pid  # A forked child is not.

    def on_exception(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if not in_the_job():
            previous_hook(kind, error, trace)
            return
        echo_of = watchdog.find_dead() if compat.is_broken_connection(error) else None
        try:
            if not echo_of:
                previous_hook(kind, error, trace)
        finally:
            watchdog.end(echo_of or _fault_of(error, watchdog))

    def at_exit() -> None:
        if in_the_job():
            _leave(watchdog, _Exit.uncaught)

    sys.excepthook = on_exception
    sys.exit = _exit
    atexit.register(at_exit)  # After JAX's own hook, and so it runs first.


def _fault_of(error: BaseException, watchdog: Watchdog) -> Fault:
    if watchdog.raised and any(link is watchdog.raised[1] for link in _chain(error)):
        return watchdog.raised[0]
    summary = traceback.TracebackException(type(error), error, None)
    message = str(summary).strip()[:_MAX_QUOTED]
    cause = f"raised {type(error).__name__}{': ' if message else ''}{message}"
    return _own(cause, watchdog)


def _own(cause: str, watchdog: Watchdog) -> Fault:
    if watchdog.store.rank:
        time.sleep(watchdog.tick)  # If all ranks fail alike, let rank 0 be the one to say so.
    return Fault((watchdog.store.rank,), cause)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


def _leave(watchdog: Watchdog, code: object) -> None:
    # After SIGTERM all ranks leave together, and none may cut another's last work short.
    if code not in (None, 0, 128 + signal.SIGTERM):
        status = code if isinstance(code, int) else 1
        # The script may have caught a peer's fault and turned it into this status.
        if watchdog.raised:
            watchdog.end(watchdog.raised[0], status)
        dead = watchdog.find_dead() if watchdog.latest.lost_a_peer() else None
        watchdog.end(dead or _own(f"exited with status {status}", watchdog), status)
    try:
        _wait_for_peers(watchdog)
    except KeyboardInterrupt:
        watchdog.end(_own("was interrupted", watchdog))
    watchdog.stop()


def _wait_for_peers(watchdog: Watchdog) -> None:
    watchdog.exited = True
    wait = Wait(_THE_END, watchdog.timeout, watchdog.clock)
    pause = 0.005
    with watchdog.waiting():
        watchdog.publish()
        while True:
            statuses = watchdog.statuses()
            running = [rank for rank, status in statuses.items() if not status.exited]
            if all(launch.finished() for launch in list(watchdog.pending)):
                if not running:
                    return
                if fault := wait.judge(statuses, running, watchdog.clock):
                    watchdog.end(fault)
            time.sleep(pause)
            pause = min(1.5 * pause, watchdog.tick)
