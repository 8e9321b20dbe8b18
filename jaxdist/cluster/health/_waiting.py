"""Deciding when a wait for peers has failed, and who is at fault. No clocks and no I/O."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from jaxdist.cluster.health._faults import Fault


class Status(NamedTuple):
    """What a rank publishes about itself several times a second."""

    beat: int = 0  # Rises for as long as the process runs.
    launched: int = 0  # Compiled calls that it has reached.
    waiting: bool = False  # It waits for a peer, and so is no first cause.
    busy: str = ""  # The long work of its own that it is doing.
    exited: bool = False  # Its script has ended.


def patience(timeout: float) -> float:
    """Returns the seconds for which a busy rank is excused. A hung disk would keep it for ever."""
    return max(3600, 10 * timeout)


class Wait:
    """One wait for peers, judged from their statuses as time passes.

    The wait fails once the missing ranks have made no progress for `timeout` seconds during
    which no rank was busy, or a rank has been silent for so long, or a missing rank has exited.

    Args:
        what: What the ranks must reach, such as `barrier 'ready'`.
        timeout: In seconds.
        now: When the wait began.
        patient: If False, neither progress nor busy ranks extend the wait.
    """

    def __init__(self, what: str, timeout: float, now: float, *, patient: bool = True) -> None:
        self._what = what
        self._timeout = timeout
        self._patient = patient
        self._start = self._idle_since = now
        self._heard: dict[int, tuple[int, float]] = {}
        self._launched: dict[int, int] = {}

    def judge(
        self, statuses: Mapping[int, Status], missing: Iterable[int], now: float
    ) -> Fault | None:
        """Returns the fault, or None while it is right to go on waiting."""
        absent = {rank: statuses.get(rank, Status()) for rank in missing}
        self._listen(statuses, absent, now)

        def those(test: Callable[[Status], bool]) -> tuple[int, ...]:
            return tuple(rank for rank, status in absent.items() if test(status))

        if exited := those(lambda status: status.exited):
            return Fault(exited, f"exited early, without reaching {self._what}")
        expired = now - self._idle_since >= self._timeout
        # Half, because a rank may fall silent some time into the wait.
        silence = max(self._timeout / 2, 2.0) if expired else max(self._timeout, 2.0)
        if silent := tuple(r for r, (_, at) in self._heard.items() if now - at >= silence):
            return Fault(silent, f"stopped responding while the others waited at {self._what}")
        if not expired:
            return None
        if self._patient and (busy := {r: s.busy for r, s in statuses.items() if s.busy}):
            work = next(iter(busy.values()))
            return Fault(tuple(busy), f"did not finish {work} within {now - self._start:.0f} s")
        if stuck := those(lambda status: not status.waiting) or tuple(absent):
            return Fault(stuck, f"did not reach {self._what} within {self._timeout:g} s")
        return Fault(
            (),
            f"all ranks reached {self._what}, but it did not finish within {self._timeout:g} s: "
            "check the network and that they run the same program, or raise `timeout`",
        )

    def _listen(
        self, statuses: Mapping[int, Status], absent: Mapping[int, Status], now: float
    ) -> None:
        for rank, status in statuses.items():
            if rank not in self._heard or self._heard[rank][0] != status.beat:
                self._heard[rank] = status.beat, now
        excused = now - self._start < patience(self._timeout)
        busy = excused and any(status.busy for status in statuses.values())
        launched = {rank: status.launched for rank, status in absent.items()}
        advanced = any(count > self._launched.get(rank, count) for rank, count in launched.items())
        self._launched = launched
        if self._patient and (busy or advanced):
            self._idle_since = now
