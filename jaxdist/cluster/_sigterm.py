"""Stopping all ranks at one step after a signal, at no cost to the steps before it."""

import contextlib
import functools
import json
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from jaxdist.cluster import health
from jaxdist.cluster._gather import Round, gather
from jaxdist.cluster.health import Fault, Watchdog

_T = TypeVar("_T")
_GRACE = 3.0  # Seconds for which an `interruptible` call may go on after a signal.

_replaced: list[dict[signal.Signals, Any]] = []  # The earlier handlers, for each open block.


class SecondKeyboardInterrupt(KeyboardInterrupt):
    """Ctrl-C was pressed again: end without waiting for anything."""


class _Abandon(BaseException):
    """Leaves an `interruptible` call, past any `except Exception` in it."""


@contextlib.contextmanager
def stop_on_sigterm() -> Iterator[Callable[[int], bool]]:
    """Turns SIGTERM to any process into a request that all stop at the same step.

    Every process enters the block, on its main thread; elsewhere the answer is always False.
    Outside the block, and in processes forked inside it, SIGTERM does what it did before. So does
    one that arrives too late to be answered, as the block ends.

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
    with stop_on_signals() as stop:
        yield stop.should_stop


@contextlib.contextmanager
def stop_on_signals(*others: signal.Signals) -> Iterator["Stop"]:
    """Like `stop_on_sigterm`, and also for those of `others` that the process does not ignore."""
    if threading.current_thread() is not threading.main_thread():
        yield Stop()
        return
    watchdog = health.current()
    stop = _CommonStop(watchdog) if watchdog else Stop()
    heeded = [signal.SIGTERM, *(n for n in others if signal.getsignal(n) != signal.SIG_IGN)]
    _spare_forked_children()
    _replaced.append({n: signal.signal(n, stop.on_signal) or signal.SIG_DFL for n in heeded})
    try:
        stop.start()
        yield stop
    finally:
        stop.close()
        if _replaced:  # Empty in a forked child.
            _install(_replaced.pop())
    if stop.received and not stop.answered:
        signal.raise_signal(stop.received)


def _install(handlers: dict[signal.Signals, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


@functools.cache
def _spare_forked_children() -> None:
    """Gives a child the earlier handlers. `Pool.terminate` waits until SIGTERM has ended it."""
    if not hasattr(os, "register_at_fork"):  # Windows does not fork.
        return
    masks: dict[int, set[Any]] = {}

    def block() -> None:  # Python drops a signal that reaches a child before its hooks have run.
        if _replaced:
            masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, _replaced[0])

    def unblock() -> None:
        if (mask := masks.pop(threading.get_ident(), None)) is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def restore() -> None:
        while _replaced:
            _install(_replaced.pop())
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)


class Stop:
    """Whether a signal has asked this process to stop.

    Attributes:
        received: The first signal that this process got, if any.
        answered: Whether the caller has been told to stop.
    """

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self.answered = False
        self._pressed = False  # Ctrl-C.
        self._call: object = None  # Stands for the `interruptible` call that is running.
        self._overdue: object = None
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="jaxdist_signals", daemon=True)

    def should_stop(self, step: int) -> bool:
        """Every process calls it at each step, and all get True at the same one."""
        self.answered = self.received is not None
        return self.answered

    def answer(self) -> signal.Signals | None:
        """Returns a signal that any process got, for the caller to act on. All must call it."""
        number = next(filter(None, gather("the signals", self.received)), None)
        self.answered = number is not None
        return signal.Signals(number) if number else None

    def interruptible(self, fn: Callable[[], _T]) -> _T:
        """Returns `fn()`, or raises InterruptedError if it goes on for long after a signal.

        A signal to a process group kills a loader's workers, and the loader may wait for ever.
        """
        outer = self._call
        try:
            try:
                self._call = outer or object()
                return fn()
            finally:
                self._call = outer
        except _Abandon:
            self._call = outer
            raise InterruptedError(f"No answer came within {_GRACE:g} s of a signal.") from None

    def on_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            if self._pressed:
                raise SecondKeyboardInterrupt
            self._pressed = True
            with contextlib.suppress(OSError):  # `print` may be what this handler interrupts.
                os.write(2, b"\nStopping after this step. Press Ctrl-C again to end at once.\n")
        self.received = self.received or signal.Signals(number)
        if self._call is not None and self._call is self._overdue:
            self._overdue = None
            raise _Abandon

    def start(self) -> None:
        self._watcher.start()

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()

    def _watch(self) -> None:
        call, since = None, 0.0
        while not self._closed.wait(0.2):
            if not self.received or self._call is None or self._call is not call:
                call, since = self._call, time.monotonic()
            elif time.monotonic() - since > _GRACE:
                self._overdue = call
                if hasattr(signal, "pthread_kill"):  # Without it, the call goes on waiting.
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


class _CommonStop(Stop):
    """Agrees on the step after the latest that any rank has passed.

    A thread does the agreeing, because the main thread may be in a collective that needs the
    others to go on. Meanwhile its lock keeps this rank from passing another step.
    """

    def __init__(self, watchdog: Watchdog) -> None:
        super().__init__()
        self._watchdog = watchdog
        self._round = Round(watchdog, "sigterm")
        self._passed = -1
        self._last: int | None = None
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="jaxdist_sigterm", daemon=True)

    def should_stop(self, step: int) -> bool:
        with self._lock:
            self._passed = int(step)
            self.answered = self._last is not None and self._passed >= self._last
            return self.answered

    def start(self) -> None:
        super().start()
        self._thread.start()

    def close(self) -> None:
        super().close()
        self._thread.join(2 * self._watchdog.tick)

    def _run(self) -> None:
        with contextlib.suppress(RuntimeError):  # The coordinator is gone; the watchdog says so.
            self._agree()

    def _agree(self) -> None:
        watchdog, store = self._watchdog, self._watchdog.store
        key = f"{self._round.folder}/request"
        while not self._closed.wait(watchdog.tick):
            if self.received:
                store.propose(key, f"{store.rank} {self.received.name}")
            if request := store.get(key):
                break
        else:
            self._round.arrive(json.dumps(self._passed))  # Peers may still be in their block.
            return
        rank, name = request.split()
        with self._lock:
            self._round.arrive(json.dumps(self._passed))
            try:
                self._last = max(self._round.values(f"the stop after {name}")) + 1
            except TimeoutError as error:
                watchdog.end(watchdog.raised[0] if watchdog.raised else Fault((), str(error)))
        if watchdog.log:
            cause = f"received {name}, so the job stopped at step {self._last}"
            watchdog.log.add("sigterm", Fault((int(rank),), cause))
