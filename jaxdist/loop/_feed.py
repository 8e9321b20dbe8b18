"""Hands `fit` its batches, such that all processes take the same steps on the right data.

A process takes a step only once all have reported that they hold its batch. So a loader that ends,
fails or yields other values on one process stops every process at the same step, with a state that
they can save. When steps are quick, each reads several batches ahead and reports them at once.

Loaders run on the caller's thread, while the devices work on the step that was just queued.
"""

import collections
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxdist import cluster
from jaxdist.data import Batch as Rows
from jaxdist.data import LocalBatch
from jaxdist.loop._passes import Pass, open_pass
from jaxdist.training import DataParallel

PATIENCE = 30.0  # Seconds for which a process that has failed waits to tell the others.
_MOST_AHEAD, _MOST_BYTES_AHEAD = 32, 2**27
_SECONDS_BETWEEN_REPORTS = 0.1


class Place(NamedTuple):
    """Where this process's batches go on.

    Attributes:
        first: Identifies the pass: its length, and the checksum of its first batch.
        loader: What `Pass.state` returned.
    """

    epoch: int | None
    offset: int
    first: str | None = None
    loader: Any = None


class Batch(NamedTuple):
    value: Any  # For the trainer.
    rows: Rows


class _Report(NamedTuple):
    kind: str  # "global", "local", "end" or "error".
    rows: int = -1  # This stays for `local_batch(None)`.
    checksum: str = ""


@dataclasses.dataclass(frozen=True)
class _Item:
    report: _Report
    place: Place  # After it.
    rows: Rows | None = None  # A copy, since a loader may reuse its memory.
    local: LocalBatch | None = None
    error: Exception | None = None


class Feed:
    """The batches of a run. Every process makes the same calls.

    Attributes:
        place: Where the batches go on after the latest `take`.
        is_local: Whether the latest batch was one of `local_batch`.
        opening: `Place.first` of the run's first pass.
        clock: Seconds since the start, as all processes last agreed on it.
    """

    def __init__(
        self,
        trainer: DataParallel,
        batches: Any,
        epochs: int | None,
        stop: cluster.Stop,
        keeps_places: bool,
    ) -> None:
        self._trainer, self._batches, self._epochs = trainer, batches, epochs
        self._stop, self._keeps_places = stop, keeps_places
        self._alone = jax.process_count() == 1
        self.is_local, self.clock = False, 0.0
        self.opening: str | None = None
        self._started, self._depth = time.monotonic(), 1
        self._ahead: collections.deque[_Item] = collections.deque()
        self._reports: collections.deque[list[_Report]] = collections.deque()
        self._next: Callable[[], Batch] | None = None
        self.begin(None if epochs is None else 0)
        self.place = self._latest.place

    def begin(self, epoch: int | None) -> None:
        """Starts a pass, and forgets what was read ahead."""
        self._epoch = epoch
        self._latest = _Item(_Report("global"), Place(epoch, 0))
        self._ahead.clear()
        self._reports.clear()
        self._next = None
        vars(self).pop("current", None)

    @functools.cached_property
    def current(self) -> Pass:
        return open_pass(self._batches, self._epoch)

    def first(self) -> str | None:
        """Returns `Place.first` of this pass. If need be it reads a batch, which stays next."""
        if self._latest.place.first is None and not self._ahead:
            self._ahead.append(self._read())
        if self._latest.error:
            raise self._latest.error
        return self._latest.place.first

    def seek(self, place: Place) -> bool:
        """Goes forward in this pass. Returns False if it ends before `place`."""
        if place.offset:
            self._ahead.clear()
            self._latest = _Item(_Report("global"), place)
        self.place = place
        return not place.offset or self.current.seek(place.offset, place.loader)

    def has_more(self, most: int | None) -> bool:
        """Reads ahead, by at most `most` batches. Failures count as more: `take` raises them."""
        while self._next is None and most != 0 and not self.is_over():
            while len(self._ahead) < min(self._depth, most or self._depth):
                self._ahead.append(self._read())
            if not self._reports:
                self._exchange_reports()
            self._judge(self._ahead.popleft(), self._reports.popleft())
        return self._next is not None

    def take(self) -> Batch:
        """Returns the batch that `has_more` found."""
        hand_over, self._next = self._next, None
        assert hand_over is not None
        return hand_over()

    def is_over(self) -> bool:
        return self._epoch is not None and self._epoch >= (self._epochs or 0)

    def _read(self) -> _Item:
        if self._latest.report.kind in ("global", "local"):
            try:
                self._latest = self._stop.interruptible(self._read_batch)
            except StopIteration:
                self._latest = _Item(_Report("end"), self._latest.place)
            except Exception as error:
                self._latest = _Item(_Report("error"), self._latest.place, error=error)
        return self._latest

    def _read_batch(self) -> _Item:
        batch = next(self.current)
        local = batch if isinstance(batch, LocalBatch) else None
        rows = self._trainer.checked(batch) if local is None else local.own
        report = _Report("global" if local is None else "local", rows.size if rows else -1)
        place = Place(self._epoch, self.current.offset)
        if self._keeps_places:
            first = self._latest.place.first or f"{self.current.length} {_digest(rows)}"
            place = place._replace(first=first, loader=self.current.state())
            self.opening = self.opening or first
        return _Item(report, place, rows, local)

    def _exchange_reports(self) -> None:
        now = time.monotonic() - self._started
        if self._alone:
            self._reports.extend([item.report] for item in self._ahead)
            self.clock = now
            return
        reports, size = [], 1
        for item in self._ahead:
            is_global = item.report.kind == "global"
            reports.append((*item.report[:2], _digest(item.rows) if is_global else ""))
            size = max(size, sum(leaf.nbytes for leaf in item.rows.leaves) if item.rows else 0)
        # All read equally far ahead, because a loader may itself wait for the other processes.
        room = _MOST_BYTES_AHEAD // size
        everyone, clocks, rooms = zip(*cluster.gather("batches", (reports, now, room)), strict=True)
        self._reports.extend([_Report(*r) for r in same] for same in zip(*everyone, strict=True))
        pace = (max(clocks) - self.clock) / len(reports)
        wanted = int(_SECONDS_BETWEEN_REPORTS / max(pace, 1e-6))
        self._depth = max(1, min(wanted, *rooms, 2 * self._depth, _MOST_AHEAD))
        self.clock = max(clocks)

    def _judge(self, item: _Item, reports: list[_Report]) -> None:
        """Decides from every process's report whether this is a batch, the end or a failure."""
        kinds, most = {report.kind for report in reports}, max(report.rows for report in reports)
        if "error" in kinds:
            self._next = functools.partial(_raise_failure, item)
        elif "global" in kinds and len(set(reports)) > 1:
            self._next = functools.partial(_raise_difference, item)
        elif most < 0:
            self.begin((self._epoch or 0) + 1)
        elif most or "global" in kinds:  # A local batch without a row on any process is no step.
            self._next = functools.partial(self._hand_over, item)

    def _hand_over(self, item: _Item) -> Batch:
        self.place, self.is_local = item.place, item.report.kind != "global"
        batch: Any
        rows: Any
        if not self.is_local and item.rows:
            batch = rows = item.rows
        else:
            batch = self._trainer.local_batch(None) if item.local is None else item.local
            rows = batch.rows
        return Batch(batch, rows)


def _digest(rows: Rows | None) -> str:
    return rows.digest if rows else ""


def _raise_failure(item: _Item) -> Any:
    def fail() -> None:
        if item.error:
            raise item.error

    cluster.everywhere("reading a batch", fail, PATIENCE)


def _raise_difference(item: _Item) -> Any:
    kind, rows, _ = item.report
    found = {
        "global": f"{rows} rows with checksum {_digest(item.rows)}",
        "local": "a local batch",
        "end": "missing (the batches have ended)",
    }
    epoch = "" if item.place.epoch is None else f" of epoch {item.place.epoch}"
    label = f"batch {item.place.offset - (kind != 'end')}{epoch}"
    try:
        cluster.require_same("the batches of fit", {label: found[kind]})
    except ValueError as error:
        advice = "Seed the shuffling, or pass rows of one process through `trainer.local_batches`."
        error.args = (f"{error}\n{advice}",)
        raise
