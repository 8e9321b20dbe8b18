"""One process's batches of one pass: checked, counted in rows, and read a little ahead."""

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from jaxdist.data._batch import Batch
from jaxdist.data._bookmark import Bookmark, Fingerprint, Mark, size_of
from jaxdist.data._cursors import Cursor, IndexedCursor, is_function, open_cursor, unwrapped
from jaxdist.data._local_batch import LocalBatch, LocalBatches
from jaxdist.data._shapes import count_rows, map_rows

# So many batches must come back as they were. One may by chance, as from a small shuffle buffer.
_CHECKED = 3


class Intake(NamedTuple):
    """How a run takes in batches.

    Attributes:
        check: Checks and copies a global batch. A loader may reuse its memory.
        local: Makes a `LocalBatch` of this process's rows.
        interruptible: Calls a function, and abandons it after a signal.
        keeps_places: Whether bookmarks will be asked for.
    """

    check: Callable[[Any], Batch]
    local: Callable[[Any], LocalBatch]
    interruptible: Callable[[Callable[[], Any]], Any]
    keeps_places: bool


@dataclasses.dataclass(frozen=True)
class Reading:
    """One answer of a loader, with the batches, rows and cursor position before it.

    Attributes:
        whole: This process's rows, as the loader gave them.
        value: The batch for the trainer, or the error.
        cut: How many rows `value` lacks, because an earlier run has trained on them.
    """

    kind: Literal["global", "local", "end", "error"]
    batches: int
    rows: int
    position: Any = None
    whole: Batch | None = None
    value: Any = None
    cut: int = 0

    @property
    def is_batch(self) -> bool:
        return self.kind in ("global", "local")

    @property
    def own(self) -> Batch | None:
        return self.value.own if self.kind == "local" else self.value if self.is_batch else None


class BatchReader:
    """Reads the batches that `get_batches` returns. Their errors become readings too."""

    def __init__(self, get_batches: Callable[[], Any], intake: Intake) -> None:
        self._get_batches, self._intake = get_batches, intake
        self._ahead: collections.deque[Reading] = collections.deque()
        self._behind: collections.deque[Reading] = collections.deque(maxlen=_CHECKED)
        self._count = (0, 0)  # The batches and rows that the cursor has passed.
        self._first: list[Batch | None] = []
        self._known_first: Fingerprint | None = None
        self._has_jumped = False
        self._start: Any = None  # The cursor's position before it has read.

    @functools.cached_property
    def batches(self) -> Any:
        return self._get_batches()

    @functools.cached_property
    def _cursor(self) -> Cursor:
        cursor = open_cursor(unwrapped(self.batches))
        self._start = cursor.position() if self._intake.keeps_places else None
        return cursor

    @property
    def first(self) -> Fingerprint | None:
        """The first batches of the pass, as far as they are known."""
        return self._known_first or (Fingerprint.of(self._first) if self._first else None)

    def peek(self, index: int = 0) -> Reading:
        """Returns a reading that has not been taken. The end, or an error, repeats for ever."""
        while len(self._ahead) <= index and (not self._ahead or self._ahead[-1].is_batch):
            self._ahead.append(self._read())
        return self._ahead[min(index, len(self._ahead) - 1)]

    def look_ahead(self, most: int | None) -> None:
        """Reads what a mark is checked by; of the caller's own iterator, at most `most` batches."""
        if self.peek().position is not None:
            is_borrowed = isinstance(unwrapped(self.batches), Iterator)
            # One more than is checked, since the next batch is about to be taken.
            self.peek(min(_CHECKED, most - 1) if most and is_borrowed else _CHECKED)

    def advance(self) -> None:
        """Takes the next reading, if it is a batch."""
        if self.peek().is_batch and (taken := self._ahead.popleft()).position is not None:
            self._behind.append(taken)

    def bookmark(self, epoch: int | None) -> Bookmark:
        """Returns the place before the next reading. It reads nothing."""
        batches, rows = self._count
        if self._ahead:
            batches, rows = self._ahead[0].batches, self._ahead[0].rows + self._ahead[0].cut
        return Bookmark(epoch, batches, rows, first=self.first, mark=self._mark())

    def snapshot(self) -> "BatchReader":
        """Returns a reader whose `bookmark` stays this one. It is cheaper than the bookmark."""
        frozen = copy.copy(self)
        frozen._ahead = collections.deque(itertools.islice(self._ahead, _CHECKED))
        frozen._behind, frozen._first = self._behind.copy(), self._first.copy()
        return frozen

    def begins_like(self, first: Fingerprint | None) -> bool:
        """Compares the next batches with `first`, and reads no further than a difference."""
        counts = range(1, len(first.digests) + 1) if first and first.sizes[0] >= 0 else [_CHECKED]
        return first is None or all(self.next_batches(n).is_like(first) for n in counts)

    def next_batches(self, count: int) -> Fingerprint:
        if count and (last := self.peek(count - 1)).kind == "error":
            raise last.value
        return _fingerprint(list(itertools.islice(self._ahead, count)))

    def jump(self, mark: Mark, first: Fingerprint | None) -> Fingerprint | None:
        """Restores the loader's position. Returns what follows, or None if the loader refuses."""
        self._has_jumped = True
        with _unless_refused():
            self._move(mark.position, mark.batches, mark.rows)
            self._known_first = first
            return self.next_batches(len(mark.following.digests))
        return None

    def rewind(self, *beginnings: Fingerprint | None) -> None:
        """Undoes `jump`. The pass is expected to have one of these beginnings."""
        if not self._has_jumped:
            return
        self._has_jumped = False
        # A new iterator may draw a new order, and a used loader's `_start` may be where it ended.
        for position in (None, self._start):
            with _unless_refused():
                self._move(position, 0, 0)
                if any(self.begins_like(first) for first in beginnings):
                    return
        if self._count[0] > len(self._ahead):
            raise ValueError(
                "The loader's stored state does not lead to the batches that came next, and it "
                "cannot be started again. Pass a function that makes it anew, or a plain generator."
            )

    def skip(self, batches: int, rows: int | None) -> bool:
        """Goes forward to a row, or with None to a batch. Returns False if the pass ends first.

        A batch that straddles the row is cut. Batches without rows are passed by their number.
        """

        def is_before(index: int, start: int, size: int) -> bool:
            if rows is None:
                return index < batches
            return start + size <= rows and (start < rows or index < batches)

        while (reading := self.peek()).is_batch and (reading.whole or reading.batches < batches):
            if not is_before(reading.batches, reading.rows, size_of(reading.whole)):
                self._cut(0 if rows is None else rows - reading.rows)
                return True
            self.advance()
            if not self._ahead and reading.position is None:
                self._ahead.append(self._read(is_before))
        if reading.kind == "error":
            raise reading.value
        return reading.batches >= batches if rows is None else reading.rows >= rows

    def drain(self) -> None:
        """Has the loader draw all that it draws in a pass."""
        if not isinstance(self._cursor, IndexedCursor):
            self.skip(0, sys.maxsize)

    def _cut(self, count: int) -> None:
        if count > 0 and (reading := self._ahead[0]).whole:
            rest = map_rows(lambda array: array[count:], reading.whole.batch)
            take_in = self._intake.local if reading.kind == "local" else self._intake.check
            self._ahead[0] = dataclasses.replace(reading, value=take_in(rest), cut=count)

    def _move(self, position: Any, batches: int, rows: int) -> None:
        self._cursor.seek(position)
        self._count, self._known_first = (batches, rows), None
        for readings in (self._ahead, self._behind, self._first):
            readings.clear()

    def _read(self, is_unwanted: Callable[[int, int, int], bool] | None = None) -> Reading:
        try:
            return self._intake.interruptible(functools.partial(self._read_batch, is_unwanted))
        except Exception as error:
            return Reading("error", *self._count, value=error)

    def _read_batch(self, is_unwanted: Callable[[int, int, int], bool] | None) -> Reading:
        position = None
        if self._intake.keeps_places and not is_function(unwrapped(self.batches)):
            position = self._cursor.position()
        while True:
            batches, rows = self._count
            try:
                batch = next(self._cursor)
            except StopIteration:
                return Reading("end", batches, rows, position)
            is_none = isinstance(batch, LocalBatch) and batch.own is None  # These may never end.
            if not is_unwanted or batches < _CHECKED or is_none:
                break
            # Checking and copying what is only passed over would take longer than reading it.
            size = size_of(batch.own) if isinstance(batch, LocalBatch) else count_rows(batch)
            if not is_unwanted(batches, rows, size):
                break
            self._count = (batches + 1, rows + size)
        reading = self._take_in(batch, position)
        if self._intake.keeps_places and batches == len(self._first) < _CHECKED:
            self._first.append(reading.whole)
            if len(self._first) == _CHECKED:  # They may be large, and on the devices.
                self._known_first, self._first = self.first, []
        self._count = (batches + 1, rows + size_of(reading.whole))
        return reading

    def _take_in(self, batch: Any, position: Any) -> Reading:
        if isinstance(self.batches, LocalBatches):
            batch = self.batches.wrap(batch)
        if isinstance(batch, LocalBatch):
            return Reading("local", *self._count, position, batch.own, batch)
        checked = self._intake.check(batch)
        return Reading("global", *self._count, position, checked, checked)

    def _mark(self) -> Mark | None:
        """Goes back over the latest batches if too little of what comes next is known."""
        ahead = [r for r in itertools.islice(self._ahead, _CHECKED) if r.kind != "error"]
        back = _CHECKED - len(ahead)
        if ahead and ahead[-1].kind == "end":
            back = int(len(ahead) == 1)
        window = [*(list(self._behind)[-back:] if back else ()), *ahead]
        if not window or (start := window[0]).position is None:
            return None
        return Mark(start.position, start.batches, start.rows, _fingerprint(window))


def _fingerprint(readings: list[Reading]) -> Fingerprint:
    batches = [reading.whole for reading in readings if reading.is_batch]
    return Fingerprint.of(batches, has_ended=len(batches) < len(readings))


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    """Loaders refuse a state with errors of all kinds. One that recurs is met again in reading."""
    try:
        yield
    except InterruptedError:
        raise
    except Exception:
        pass
