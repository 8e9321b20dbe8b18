"""Hands `fit` its batches, such that all processes take the same steps on the right data.

A process takes a step only once all have reported that they hold its batch. So a loader that ends,
fails or yields other values on one process stops every process at the same step, with a state that
they can save. When steps are quick, each reads several batches ahead and reports them at once.

Loaders run on the caller's thread, while the devices work on the step that was just queued.
"""

import collections
import time
from typing import Any, NamedTuple, NoReturn

import jax

from jaxdist import cluster
from jaxdist.data._epochs import Epochs
from jaxdist.data._reader import Intake, Reading

PATIENCE = 30.0  # Seconds for which a process that has failed waits to tell the others.
_MOST_AHEAD, _MOST_BYTES_AHEAD = 32, 2**27
_SECONDS_BETWEEN_REPORTS = 0.1


class _Holding(NamedTuple):
    """What a process reports of one reading."""

    kind: str
    rows: int  # -1 after its last batch, and for `local_batch(None)`.
    checksum: str = ""


class Feed:
    """The batches of a run. Every process makes the same calls.

    Attributes:
        epochs: This process's passes.
        is_local: Whether the latest batch was one of `local_batch`.
        clock: Seconds since the start, as all processes last agreed on it.
    """

    def __init__(self, batches: Any, epochs: int | None, intake: Intake) -> None:
        self.epochs, self.intake = Epochs(batches, epochs, intake), intake
        self.is_local, self.clock = False, 0.0
        self._started, self._depth = time.monotonic(), 1
        self._reports: collections.deque[list[_Holding]] = collections.deque()

    def has_more(self, most: int | None) -> bool:
        """Reads ahead, by at most `most` batches. Failures count as more: `peek` raises them."""
        while most != 0 and not self.epochs.is_over:
            if not self._reports:
                self._exchange_reports(min(self._depth, most or self._depth))
            self.epochs.reader.look_ahead(most)
            reports = self._reports[0]
            if any(report.kind in ("error", "global") or report.rows > 0 for report in reports):
                return True
            if all(report.rows < 0 for report in reports):
                self._reports.clear()
                self.epochs.next_epoch()
            else:  # A local batch without a row on any process is no step.
                self.advance()
        return False

    def peek(self) -> tuple[Any, int]:
        """Returns the batch that `has_more` found, and its number of rows on all processes."""
        reading, reports = self.epochs.reader.peek(), self._reports[0]
        kinds = {report.kind for report in reports}
        if "error" in kinds:
            _raise_failure(reading)
        if "global" in kinds and len(set(reports)) > 1:
            _raise_difference(reading, self.epochs.epoch)
        self.is_local = "global" not in kinds
        if not self.is_local:
            return reading.value, reports[0].rows
        batch = reading.value if reading.is_batch else self.intake.local(None)
        return batch, sum(max(report.rows, 0) for report in reports)

    def advance(self) -> None:
        """Moves past that batch, once a step has been taken on it."""
        self._reports.popleft()
        self.epochs.reader.advance()

    def _exchange_reports(self, count: int) -> None:
        readings = [self.epochs.reader.peek(index) for index in range(count)]
        reports = [_Holding(r.kind, r.own.size if r.own else -1) for r in readings]
        now = time.monotonic() - self._started
        if jax.process_count() == 1:
            self._reports.extend([report] for report in reports)
            self.clock = now
            return
        for index, reading in enumerate(readings):
            if reading.kind == "global":
                reports[index] = reports[index]._replace(checksum=reading.value.digest)
        size = max(sum(leaf.nbytes for leaf in r.own.leaves) if r.own else 0 for r in readings)
        # All read equally far ahead, because a loader may itself wait for the other processes.
        room = _MOST_BYTES_AHEAD // max(size, 1)
        everyone, clocks, rooms = zip(*cluster.gather("batches", (reports, now, room)), strict=True)
        self._reports.extend([_Holding(*r) for r in same] for same in zip(*everyone, strict=True))
        pace = (max(clocks) - self.clock) / count
        wanted = int(_SECONDS_BETWEEN_REPORTS / max(pace, 1e-6))
        self._depth = max(1, min(wanted, *rooms, 2 * self._depth, _MOST_AHEAD))
        self.clock = max(clocks)


def _raise_failure(reading: Reading) -> None:
    def fail() -> None:
        if reading.kind == "error":
            raise reading.value

    cluster.everywhere("reading a batch", fail, PATIENCE)


def _raise_difference(reading: Reading, epoch: int | None) -> NoReturn:
    found = "a local batch" if reading.is_batch else "missing (the batches have ended)"
    if reading.kind == "global":
        found = f"{reading.value.size} rows with checksum {reading.value.digest}"
    label = f"batch {reading.batches}" + ("" if epoch is None else f" of epoch {epoch}")
    try:
        cluster.require_same("the batches of fit", {label: found})
    except ValueError as error:
        advice = "Seed the shuffling, or pass rows of one process through `trainer.local_batches`."
        error.args = (f"{error}\n{advice}",)
        raise
    raise AssertionError("The processes' reports differed, and their batches do not.")
