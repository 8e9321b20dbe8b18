"""The threads that publish this rank's status, watch its waits, and end the job on a fault.

A collective cannot time out or be interrupted, so a fault ends the process from another thread.
"""

import collections
import contextlib
import dataclasses
import json
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

from jaxdist._compat import cluster as compat
from jaxdist.cluster.health._faults import Fault, FaultLog
from jaxdist.cluster.health._waiting import Status, Wait

_T = TypeVar("_T")
_U = TypeVar("_U")
_STATUS = "jaxdist/status"
_FAULT = "jaxdist/fault"
_LEFT = "jaxdist/left"
LOST_COORDINATOR = Fault((0,), "died or stopped responding, and the coordinator with it")


@dataclasses.dataclass(slots=True)
class Launch:
    """A compiled call that may not have finished."""

    number: int
    what: str
    output: Any = None  # An array of its result, once it has been dispatched.
    returned: bool = False
    broken: bool = False  # Dispatching it met a broken connection.

    def finished(self) -> bool:
        try:
            return self.returned and (self.output is None or self.output.is_ready())
        except RuntimeError:  # It failed, which its reader will see, or the array was deleted.
            return True

    def lost_a_peer(self) -> bool:
        try:
            if self.output is not None and self.finished():
                self.output.block_until_ready()
        except (RuntimeError, ValueError) as error:
            return compat.is_broken_connection(error)
        return self.broken


class Watchdog:
    """Watches one rank of a job, from `start` until `stop`."""

    def __init__(self, store: compat.Store, timeout: float) -> None:
        self.store = store
        self.timeout = timeout
        self.tick = 0.2 * math.ceil(store.size / 256)  # Bounds the load on the coordinator.
        self.log = FaultLog.of_launcher()
        # Seconds for which this process has run, so that a suspended job does not time out.
        self.clock = 0.0
        self.exited = False
        self.latest = Launch(0, "nothing", returned=True)
        self.pending: collections.deque[Launch] = collections.deque()
        self.rounds: collections.Counter[str] = collections.Counter()
        # A fault that was raised to the script as this exception, and that it may yet survive.
        self.raised: tuple[Fault, BaseException] | None = None
        self._busy: list[tuple[int, str]] = []  # A thread and its work, for each open block.
        self._waiting: list[int] = []
        self._beat = 0
        self._answered = 0.0
        self._watched: tuple[int, Wait] | None = None
        self._publishing = threading.Lock()
        self._ending = threading.Lock()
        self._stopped = threading.Event()
        self._threads = [
            threading.Thread(target=target, name=f"jaxdist{target.__name__}", daemon=True)
            for target in (self._watch, self._guard)
        ]

    def start(self) -> None:
        self.publish()
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(self.timeout)

    def busy(self, what: str) -> contextlib.AbstractContextManager[None]:
        return _listed(self._busy, (threading.get_ident(), what or "its work"))

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        return _listed(self._waiting, threading.get_ident())

    def publish(self) -> None:
        with self._publishing:
            self._beat += 1
            status = Status(
                beat=self._beat,
                launched=self.latest.number,
                waiting=bool(self._waiting or self._watched),
                # Ranks that are busy waiting for each other must not excuse each other.
                busy=next((w for t, w in self._busy.copy() if t not in self._waiting), ""),
                exited=self.exited,
            )
            self.store.put(f"{_STATUS}/{self.store.rank}", json.dumps(status))

    def statuses(self) -> dict[int, Status]:
        entries = self.store.by_rank(_STATUS)
        return {rank: Status(*json.loads(text)) for rank, text in entries.items()}

    def find_dead(self) -> Fault | None:
        """Returns a fault that explains a broken connection, within a second or two."""

        def call_roll() -> Fault | None:
            silent = self.statuses()
            for _ in range(12):
                time.sleep(self.tick / 2)
                if known := self._known_fault():
                    return known
                statuses = self.statuses()
                silent = {r: s for r, s in silent.items() if statuses[r].beat <= s.beat + 1}
                if not silent:
                    return None
            return Fault(tuple(silent), "died, or lost its connection")

        return _within(2 + 6 * self.tick, call_roll, otherwise=LOST_COORDINATOR)

    def end(self, fault: Fault, status: int = 1) -> NoReturn:
        """Ends this process and its peers. All report the first fault that any of them found."""
        self._ending.acquire()
        try:
            proposal = fault.to_json()
            agreed = _within(1, lambda: self.store.propose(_FAULT, proposal), otherwise=proposal)
            fault = Fault.from_json(agreed)
            if self.log:
                self.log.add("verdict", fault)
            _within(1, lambda: self._explain(fault), otherwise=None)
            _within(7 * self.tick, lambda: self._take_leave(fault), otherwise=None)
        finally:
            os._exit(status)

    def _take_leave(self, fault: Fault) -> None:
        """Rank 0 goes last, because without the coordinator the others abort unexplained."""
        if self.store.rank:
            self.store.put(f"{_LEFT}/{self.store.rank}", "")
            return
        for turn in range(24):
            staying = set(range(1, self.store.size)) - set(self.store.by_rank(_LEFT))
            time.sleep(self.tick / 4)
            if not staying or (turn >= 8 and staying <= set(fault.ranks)):  # Those may be dead.
                return

    def _explain(self, fault: Fault) -> None:
        main = threading.main_thread()
        if self.store.rank in fault.ranks and main.is_alive() and fault.cause.startswith("did not"):
            stack = traceback.format_stack(sys._current_frames()[main.ident or 0])
            sys.stderr.write(f"jaxdist: this process was at:\n{''.join(stack)}")
        if not self.log:
            sys.stderr.write(f"jaxdist: ending the job: {fault}\n")
        sys.stderr.flush()
        sys.stdout.flush()

    def _known_fault(self) -> Fault | None:
        if text := self.store.get(_FAULT):
            return Fault.from_json(text)
        return self.log.first("notice") if self.log else None

    def _running(self) -> bool:
        return not self._stopped.wait(self.tick) and self.store.is_open()

    def _watch(self) -> None:
        while self._running():
            try:
                fault = self._known_fault() or self._check_launches()
                self.publish()
            except RuntimeError:  # The store is gone; `_guard` decides whether for good.
                continue
            if fault:
                self.end(fault)
            self._answered = self.clock

    def _guard(self) -> None:
        """Keeps the clock, and notices if `_watch` itself hangs in a call to rank 0."""
        before = time.monotonic()
        while self._running():
            now = time.monotonic()
            self.clock += min(now - before, 5 * self.tick)
            before = now
            if self.clock - self._answered > self.timeout + 10 * self.tick:
                self.end(LOST_COORDINATOR)

    def _check_launches(self) -> Fault | None:
        while self.pending and self.pending[0].finished():
            self.pending.popleft()
        if not self.pending:
            self._watched = None
            return None
        oldest = self.pending[0]
        if not self._watched or self._watched[0] != oldest.number:
            self._watched = oldest.number, Wait(oldest.what, self.timeout, self.clock)
            return None  # Most calls finish within a tick, and cost the coordinator nothing.
        statuses = self.statuses()
        behind = [
            rank
            for rank in range(self.store.size)
            if rank != self.store.rank and statuses.get(rank, Status()).launched < oldest.number
        ]
        return self._watched[1].judge(statuses, behind, self.clock)


@contextlib.contextmanager
def _listed(entries: list[_T], entry: _T) -> Iterator[None]:
    entries.append(entry)
    try:
        yield
    finally:
        entries.remove(entry)


def _within(seconds: float, fn: Callable[[], _T], *, otherwise: _U) -> _T | _U:
    """Returns `fn()`, or `otherwise` if that fails or hangs."""
    results: list[_T | _U] = [otherwise]

    def call() -> None:
        with contextlib.suppress(Exception):
            results.append(fn())

    thread = threading.Thread(target=call, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread once the script has ended.
        call()
    else:
        thread.join(seconds)
    return results[-1]
