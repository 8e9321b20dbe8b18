"""Records in a checkpoint where the batches stand, and gets a resumed run back there."""

import logging
from typing import Any, NamedTuple

import jax

from jaxdist import cluster
from jaxdist.checkpoints import Start
from jaxdist.loop._batches import Sizes
from jaxdist.loop._feed import Feed, Place

_logger = logging.getLogger("jaxdist")
_WHAT = "finding the place in the batches"


class Position(NamedTuple):
    """One process's place in its batches, as a checkpoint stores it.

    Attributes:
        kind: How the batches were given: as a "function" of the step, an "iterable" or "epochs".
        origin: The step at which they began.
        finished: Whether that call of `fit` came to its end.
    """

    kind: str
    origin: int
    finished: bool
    is_local: bool
    place: Place
    sizes: dict[str, list[list[int]]]

    def to_json(self) -> dict[str, Any]:
        return {"fit": {**self._asdict(), "place": self.place._asdict()}}


def _own_position(positions: list[Any], kind: str) -> Position | None:
    if not positions or not all(isinstance(found, dict) and "fit" in found for found in positions):
        return None
    same_count = len(positions) == jax.process_count()
    fields = positions[jax.process_index() if same_count else 0]["fit"]
    position = Position(**{**fields, "place": Place(**fields["place"])})
    return position if position.kind == kind and (same_count or not position.is_local) else None


def find_place(feed: Feed, kind: str, given: int, start: Start, stop: cluster.Stop) -> int:
    """Moves `feed` to the batch after `start.state`, and returns the step at which it began.

    Args:
        feed: At its beginning.
        kind: As in `Position`.
        given: The step of the state that the caller passed, at which an iterable begins.
        start: Where the run starts.
        stop: Ends a long search after a signal.
    """
    step, position = start.state.step, _own_position(start.positions, kind)

    def on_all(fn: Any) -> list[Any]:
        return cluster.everywhere(_WHAT, lambda: stop.interruptible(fn))

    if position:
        feed.sizes = Sizes(position.sizes)
    if kind == "function" and (position or step == given):
        feed.seek(position.place if position else Place(None, step))
    elif position and step > given and position.origin == given:
        on_all(lambda: _go_to(feed, position.place, step))
    elif step > given:
        _count_to(feed, kind, given, step)
    elif position and (not position.finished or (kind == "epochs" and start.was_restored)):
        # The caller has resumed already. The batches begin here, unless they are that run's again.
        feed.begin(position.place.epoch)
        if all(on_all(lambda: feed.is_over() or feed.first() == position.place.first)):
            on_all(lambda: _seek(feed, position.place, step))
            return position.origin
        if position.place.epoch:
            feed.begin(0)
    return given


def _go_to(feed: Feed, place: Place, step: int) -> None:
    feed.begin(place.epoch)
    if feed.is_over():
        return
    if place.loader is None and not feed.current.can_jump and feed.first() != place.first:
        _logger.warning(
            "The batches do not begin as they did before the checkpoint, so this run will differ "
            "from an uninterrupted one. Seed their order; with epochs, in a function of the epoch."
        )
    _seek(feed, place, step)


def _seek(feed: Feed, place: Place, step: int) -> None:
    if not (feed.is_over() or feed.seek(place)):
        raise _too_few(step, step - place.offset + feed.current.offset)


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
    feed.sizes = Sizes(feed.sizes.records)


def _too_few(step: int, reached: int) -> ValueError:
    return ValueError(
        f"The checkpoint is of step {step}, but the batches end at step {reached}. To resume, pass "
        "the batches of the whole run."
    )
