"""One process's passes over its batches, and the quickest sound way back to a bookmark."""

import copy
import functools
import logging
from typing import Any

from jaxdist.data import _cursors
from jaxdist.data._bookmark import Bookmark, Fingerprint, Mark
from jaxdist.data._reader import BatchReader, Intake

_logger = logging.getLogger("jaxdist")


class Epochs:
    """A reader for each of `count` epochs, or with None for one pass that has no number.

    Attributes:
        epoch: The number of the current pass.
        reader: Reads it.
    """

    def __init__(self, batches: Any, count: int | None, intake: Intake) -> None:
        self._batches, self._count, self._intake = batches, count, intake
        self._opening: Fingerprint | None = None
        self._ended: Bookmark | None = None  # The pass before this one.
        self._begin(None if count is None else 0)

    @property
    def is_over(self) -> bool:
        return self.epoch is not None and self.epoch >= (self._count or 0)

    def next_epoch(self) -> None:
        if self._intake.keeps_places:
            self._ended = self.bookmark()._replace(has_ended=True)
            self._opening = self._ended.opening
        self._begin((self.epoch or 0) + 1)

    def bookmark(self) -> Bookmark:
        """Returns the place of the next batch. It reads nothing."""
        here = self.reader.bookmark(self.epoch)
        if self._ended and here.first is None:
            return self._ended
        return here._replace(opening=self._opening or here.first)

    def snapshot(self) -> "Epochs":
        """Returns a copy whose `bookmark` stays this one."""
        frozen = copy.copy(self)
        frozen.reader = self.reader.snapshot()
        return frozen

    def recognise(self, bookmark: Bookmark) -> bool:
        """Opens the bookmark's pass, and returns whether it has the batches that it had."""
        self._opening = bookmark.opening
        self._begin(None if self._count is None else bookmark.epoch or 0)
        if self._has_nothing_after(bookmark):
            return True
        reader, mark = self.reader, bookmark.mark
        is_sound = not _cursors.draws_outside_its_state(
            _cursors.unwrapped(reader.batches), has_epochs=self._count is not None
        )
        if mark and mark.following.digests and is_sound:
            found = reader.jump(mark, bookmark.first)
            if found and found.digests == mark.following.digests:
                return True
            _logger.warning(
                "The loader's stored state does not lead to the batches that came next, as with a "
                "shuffle buffer or another batch size. Resuming reads up to its place instead."
            )
        reader.rewind(bookmark.first, bookmark.opening)
        is_alike = reader.begins_like(bookmark.first)
        if not is_alike and self.epoch and self._opening and reader.begins_like(self._opening):
            self._repeat_epochs(self.epoch)
            return self.reader.begins_like(bookmark.first)
        return is_alike

    def start_over(self, bookmark: Bookmark) -> None:
        """After `recognise`: takes the batches for new ones, which begin with this pass."""
        self.reader.rewind(bookmark.first)
        self._opening = self._opening if self.epoch else None

    def go_to(self, bookmark: Bookmark, is_alike: bool) -> bool:
        """After `recognise`: goes to the bookmark. Returns False if the batches end before it."""
        is_past_epoch = bookmark.has_ended and self._count is not None
        if not (is_past_epoch or self.is_over):
            return self._go_inside_pass(bookmark, is_alike)
        if is_alike and not self._has_nothing_after(bookmark):
            self.reader.drain()  # The next epoch's order may depend on this one's.
        self._ended = bookmark
        self._begin((self.epoch or 0) + 1)
        return True

    def _has_nothing_after(self, bookmark: Bookmark) -> bool:
        return self._count is not None and (self.epoch or 0) + bookmark.has_ended >= self._count

    def _go_inside_pass(self, bookmark: Bookmark, is_alike: bool) -> bool:
        is_rebatched = False
        if not is_alike and bookmark.first:
            _logger.warning(
                "The batches do not begin as they did before the checkpoint, so this run will "
                "differ from an uninterrupted one. Seed their order. With `local_batches` on "
                "another number of processes, each must read `rows[rank::size]`."
            )
            beginning = self.reader.next_batches(len(bookmark.first.digests))
            is_rebatched = not beginning.is_batched_as(bookmark.first)
            if bookmark.mark and not is_rebatched:
                self._jump_if_closer(bookmark.mark, bookmark.first, beginning)
        if bookmark.are_rows_estimated and not is_rebatched:
            return self.reader.skip(bookmark.batches, None)
        has_enough = self.reader.skip(bookmark.batches, bookmark.rows)
        # A process may have fewer rows than an estimate, or than its share of others' rows.
        return has_enough or bookmark.are_rows_estimated or not bookmark.batches

    def _jump_if_closer(self, mark: Mark, first: Fingerprint, beginning: Fingerprint) -> None:
        """Where reading again cannot give the same batches, the loader's state may come nearer."""
        found, wanted = self.reader.jump(mark, first), mark.following
        if not (
            found
            and found.sizes == wanted.sizes
            and found.arrays_in_common(wanted) >= beginning.arrays_in_common(first)
        ):
            self.reader.rewind(beginning)

    def _repeat_epochs(self, count: int) -> None:
        """Brings a loader that shuffles with one generator for all epochs to the epoch `count`."""
        _logger.warning(
            "Each epoch's order depends on the epochs before it, so resuming reads those again. "
            "To spare that, pass a function that seeds the order with the epoch."
        )
        for epoch in range(1, count + 1):
            self.reader.drain()
            self._begin(epoch)

    def _begin(self, epoch: int | None) -> None:
        self.epoch = epoch
        self.reader = BatchReader(
            functools.partial(_batches_of, self._batches, epoch), self._intake
        )


def _batches_of(batches: Any, epoch: int | None) -> Any:
    if epoch is not None and _cursors.is_function(batches):
        batches = batches(epoch)
        _cursors.require_batches(f"With epochs=, batches({epoch})", batches)
    elif epoch is not None:
        _cursors.set_epoch(_cursors.unwrapped(batches), epoch)
    return batches
