"""Records in a checkpoint where the batches stand, and gets a resumed run back there."""

import logging
import sys
from typing import Any, NamedTuple

import jax

from jaxdist import cluster
from jaxdist.checkpoints import Start
from jaxdist.loop._feed import Feed, Place

_logger = logging.getLogger("jaxdist")
_WHAT = "finding the place in the batches"


class Position(NamedTuple):
    """One process's place in its batches, as a checkpoint stores it.

    Attributes:
        kind: How the batches were given: as a "function" of the step, an "iterable" or "epochs".
        origin: The step at which they began.
        finished: Whether that call of `fit` came to its end.
        opening: As in `Feed`.
    """

    kind: str
    origin: int
    finished: bool
    is_local: bool
    place: Place
    sizes: dict[str, list[list[int]]]
    opening: str | None

    def to_json(self) -> dict[str, Any]:
        return {"fit": {**self._asdict(), "place": self.place._asdict()}}


def _stored(positions: list[Any], kind: str) -> list[Position]:
    """Returns each process's position, if `fit` stored them for batches of this kind."""
    if not all(isinstance(found, dict) and "fit" in found for found in positions):
        return []
    fields = [found["fit"] for found in positions if found["fit"]["kind"] == kind]
    return [Position(**{**own, "place": Place(**own["place"])}) for own in fields]


def _own_position(stored: list[Position]) -> Position | None:
    if len(stored) == jax.process_count():
        return stored[jax.process_index()]
    return stored[0] if stored and not stored[0].is_local else None


def find_place(feed: Feed, kind: str, given: int, start: Start, stop: cluster.Stop) -> int:
    """Moves `feed` to the batch after `start.state`, and returns the step at which it began.

    Args:
        feed: At its beginning.
        kind: As in `Position`.
        given: The step of the state that the caller passed, at which an iterable begins.
        start: Where the run starts.
        stop: Ends a long search after a signal.
    """
    step, stored = start.state.step, _stored(start.positions, kind)
    position = _own_position(stored)

    def on_all(fn: Any) -> list[Any]:
        return cluster.everywhere(_WHAT, lambda: stop.interruptible(fn))

    if position:
        feed.opening = position.opening
    if kind == "function" and (position or step == given):
        feed.seek(position.place if position else Place(None, step))
    elif position and step > given and position.origin == given:
        feed.begin(position.place.epoch)
        on_all(lambda: _go_to(feed, position, step))
    elif stored and not position and kind == "epochs" and (step > given or not stored[0].finished):
        # Other processes read these rows, so only the epoch and the number of batches still apply.
        feed.begin(stored[0].place.epoch)
        _skip(feed, max(own.place.offset for own in stored))
        return stored[0].origin
    elif step > given:
        _count_to(feed, kind, given, step)
    elif position and (not position.finished or (kind == "epochs" and start.was_restored)):
        # The caller has resumed already. The batches begin here, unless they are that run's again.
        feed.begin(position.place.epoch)
        if all(on_all(lambda: _is_the_same_run(feed, position))):
            on_all(lambda: _go_to(feed, position, step))
            return position.origin
        feed.opening = None if position.place.epoch else feed.first()
        if position.place.epoch:
            feed.begin(0)
    return given


def _is_the_same_run(feed: Feed, position: Position) -> bool:
    if feed.is_over() or (first := feed.first()) in (position.place.first, position.opening):
        return True
    # Epochs that were cut short go on, even if they are shuffled without a seed.
    is_as_long = str(first).split()[0] == str(position.place.first).split()[0]
    return position.kind == "epochs" and not position.finished and is_as_long


def _go_to(feed: Feed, position: Position, step: int) -> None:
    """Goes to the place in the pass that `feed` has begun."""
    place = position.place
    if feed.is_over():
        return
    if place.loader is None and (feed.current.is_in_memory or not feed.current.can_jump):
        if place.epoch and place.first != feed.first() == position.opening:
            _repeat_epochs(feed, place.epoch)
        if place.first != feed.first():
            _logger.warning(
                "The batches do not begin as they did before the checkpoint, so this run will "
                "differ from an uninterrupted one. Seed their order."
            )
    _seek(feed, place, step)


def _repeat_epochs(feed: Feed, count: int) -> None:
    """Brings a loader that shuffles with one generator for all epochs to the epoch `count`."""
    if not feed.current.can_jump:
        _logger.warning(
            "Each epoch's order depends on the epochs before it, so resuming reads those again. "
            "To spare that, pass a function that seeds the order with the epoch."
        )
    for epoch in range(1, count + 1):
        feed.current.seek(sys.maxsize)
        feed.begin(epoch)


def _seek(feed: Feed, place: Place, step: int) -> None:
    if not (feed.is_over() or feed.seek(place)):
        raise _too_few(step, step - place.offset + feed.current.offset)


def _skip(feed: Feed, count: int) -> None:
    with cluster.busy(_WHAT):
        while count and feed.has_more(1):
            feed.take()
            count -= 1


def _count_to(feed: Feed, kind: str, given: int, step: int) -> None:
    """Finds the place without a position, by counting one batch for each step."""
    first = given if kind == "function" else 0
    feed.seek(Place(feed.place.epoch, first))
    with cluster.busy(_WHAT):
        for reached in range(given, step):
            if not feed.has_more(1):
                raise _too_few(step, reached)
            feed.take()
            if kind != "epochs" and feed.current.can_jump:
                _seek(feed, feed.place._replace(offset=first + step - given), step)
                break


def _too_few(step: int, reached: int) -> ValueError:
    return ValueError(
        f"The checkpoint is of step {step}, but the batches end at step {reached}. To resume, pass "
        "the batches of the whole run."
    )
