"""Stopping all ranks at one step after SIGTERM, at no cost to the steps before it."""

import contextlib
import json
import signal
import threading
from collections.abc import Callable, Iterator

from jaxdist.cluster import health
from jaxdist.cluster._gather import Round
from jaxdist.cluster.health import Fault, Watchdog


@contextlib.contextmanager
def stop_on_sigterm() -> Iterator[Callable[[int], bool]]:
    """Turns SIGTERM to any process into a request that all stop at the same step.

    Every process enters the block, on its main thread; elsewhere the answer is always False.
    Outside the block SIGTERM does what it did before. So does one that arrives too late to be
    answered, as the block ends.

    Yields:
        `should_stop(step)`, which every process calls at each step with the same rising
        numbers. It does not communicate.

    Examples:
        >>> with stop_on_sigterm() as should_stop:
        ...     for step in range(100):
        ...         if step == 3:
        ...             signal.raise_signal(signal.SIGTERM)
        ...         if should_stop(step):
        ...             break
        >>> step
        3
    """
    if threading.current_thread() is not threading.main_thread():
        yield lambda step: False
        return
    watchdog = health.current()
    stop = _CommonStop(watchdog) if watchdog else _Stop()
    previous = signal.signal(signal.SIGTERM, stop.on_signal)
    try:
        yield stop.should_stop
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)
        stop.close()
    if stop.signalled and not stop.answered:
        signal.raise_signal(signal.SIGTERM)


class _Stop:
    """The answer for a process with no peers."""

    signalled = False
    answered = False

    def on_signal(self, *_: object) -> None:
        self.signalled = True

    def should_stop(self, step: int) -> bool:
        self.answered = self.signalled
        return self.answered

    def close(self) -> None:
        pass


class _CommonStop(_Stop):
    """Agrees on the step after the latest that any rank has passed.

    A thread does the agreeing, because the main thread may be in a collective that needs the
    others to go on. Meanwhile its lock keeps this rank from passing another step.
    """

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._round = Round(watchdog, "sigterm")
        self._passed = -1
        self._last: int | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="jaxdist_sigterm", daemon=True)
        self._thread.start()

    def should_stop(self, step: int) -> bool:
        with self._lock:
            self._passed = int(step)
            self.answered = self._last is not None and self._passed >= self._last
            return self.answered

    def close(self) -> None:
        self._closed.set()
        self._thread.join(2 * self._watchdog.tick)

    def _run(self) -> None:
        with contextlib.suppress(RuntimeError):  # The coordinator is gone; the watchdog says so.
            self._agree()

    def _agree(self) -> None:
        watchdog, store = self._watchdog, self._watchdog.store
        request = f"{self._round.folder}/request"
        while not self._closed.wait(watchdog.tick):
            if self.signalled:
                store.propose(request, str(store.rank))
            if rank := store.get(request):
                break
        else:
            self._round.arrive(json.dumps(self._passed))  # Peers may still be in their block.
            return
        with self._lock:
            self._round.arrive(json.dumps(self._passed))
            try:
                self._last = max(self._round.values("the stop after SIGTERM")) + 1
            except TimeoutError as error:
                watchdog.end(watchdog.raised[0] if watchdog.raised else Fault((), str(error)))
        if watchdog.log:
            cause = f"received SIGTERM, so the job stopped at step {self._last}"
            watchdog.log.add("sigterm", Fault((int(rank),), cause))
