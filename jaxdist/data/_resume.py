"""Where the batches stand, as a checkpoint stores it, and which of that applies to a new call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxdist import cluster
from jaxdist.data._bookmark import Bookmark, Fingerprint, Mark, dealt_anew
from jaxdist.data._feed import Feed

_WHAT = "finding the place in the batches"
_VERSION = 2


class DataPosition(NamedTuple):
    """One process's place in its batches.

    Attributes:
        kind: How the batches were given: as a "function" of the step, an "iterable" or "epochs".
        origin: The step at which they began.
        ending: Whether that call of `fit` had "finished" its steps or its batches, was "stopped"
            by a hook, or was still "running".
        is_local: Whether each process had its own rows.
    """

    kind: str
    origin: int
    ending: str
    is_local: bool
    bookmark: Bookmark

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "version": _VERSION, "bookmark": self.bookmark.to_json()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "DataPosition":
        if (version := fields.get("version", 1)) > _VERSION:
            raise ValueError(
                f"The checkpoint's place in the data has version {version}, and this jaxdist reads "
                f"versions up to {_VERSION}. Upgrade jaxdist."
            )
        bookmark = Bookmark.from_json(fields["bookmark"]) if version > 1 else _of_version_1(fields)
        ending = fields.get("ending", "finished" if fields.get("finished") else "running")
        return cls(fields["kind"], fields["origin"], ending, fields["is_local"], bookmark)


def _of_version_1(fields: dict[str, Any]) -> Bookmark:
    """It counted batches, and of their sizes it shows only that of the run's first."""
    place = fields["place"]
    size = next((sizes[0][1] for sizes in fields["sizes"].values()), 0)
    batches, rows = place["offset"], place["offset"] * size

    def beginning(text: str | None) -> Fingerprint | None:
        return Fingerprint([size], [text.split(" ")[1]], []) if text else None

    unchecked = Mark(place["loader"], batches, rows, Fingerprint([], [], []))
    return Bookmark(
        place["epoch"],
        batches,
        rows,
        first=beginning(place["first"]),
        opening=beginning(fields["opening"]),
        mark=None if place["loader"] is None else unchecked,
        are_rows_estimated=True,
    )


def stored_positions(positions: Sequence[Any]) -> list[DataPosition]:
    """Returns each process's position from what a checkpoint holds, if `fit` saved it."""
    if not all(isinstance(found, dict) and "fit" in found for found in positions):
        return []
    return [DataPosition.from_json(found["fit"]) for found in positions]


def find_place(feed: Feed, kind: str, stored: Sequence[DataPosition], given: int, step: int) -> int:
    """Moves `feed` to the batch for `step`, and returns the step at which its batches began.

    Args:
        feed: At its beginning.
        kind: As in `DataPosition`.
        stored: What the checkpoint of `step` holds.
        given: The step of the state that the caller passed.
        step: The step of the state that the run starts from.
    """
    if kind == "function":
        index = stored[0].bookmark.batches if stored and stored[0].kind == kind else step
        feed.epochs.reader.jump(Mark(index, index, 0, Fingerprint([], [], [])), None)
        return given
    if not (stored and _applies(stored[0], kind, given, step)):
        _count_batches(feed, given, step)
        return given

    def on_all(fn: Callable[[], Any]) -> list[Any]:
        return cluster.everywhere(_WHAT, lambda: feed.intake.interruptible(fn))

    position, epochs, rank = stored[0], feed.epochs, jax.process_index()
    feed.is_local = position.is_local
    bookmark = _own_bookmark(stored)
    alike = on_all(lambda: epochs.recognise(bookmark))
    # A caller who has resumed already may pass the batches that are left, or the next stage's.
    is_between_epochs = all(own.bookmark.has_ended for own in stored)
    may_be_new = kind == "iterable" or not (position.ending == "running" or is_between_epochs)
    if step == given and may_be_new and not all(alike):
        on_all(lambda: epochs.start_over(bookmark))
        return given

    def go_to() -> None:
        if not epochs.go_to(bookmark, alike[rank]):
            raise _too_few(step, step - bookmark.batches + epochs.bookmark().batches)

    on_all(go_to)
    return position.origin


def _applies(position: DataPosition, kind: str, given: int, step: int) -> bool:
    """Epochs belong to the run. An iterable belongs to one call, which begins at its state."""
    if position.kind == kind == "epochs":
        return True
    if step == given:
        return position.kind == kind and position.ending != "finished"
    is_first_pass = position.kind != "function" and not position.bookmark.epoch
    return is_first_pass and position.origin == given


def _own_bookmark(stored: Sequence[DataPosition]) -> Bookmark:
    rank, size = jax.process_index(), jax.process_count()
    bookmarks = [position.bookmark for position in stored]
    if not stored[0].is_local:
        return bookmarks[0]
    return bookmarks[rank] if len(stored) == size else dealt_anew(bookmarks, rank, size)


def _count_batches(feed: Feed, given: int, step: int) -> None:
    """Finds the place without a position, by counting one batch for each step."""
    with cluster.busy(_WHAT):
        for reached in range(given, step):
            if not feed.has_more(1):
                raise _too_few(step, reached)
            feed.peek()
            feed.advance()


def _too_few(step: int, reached: int) -> ValueError:
    return ValueError(
        f"The checkpoint is of step {step}, but the batches end at step {reached}. To resume, pass "
        "the batches of the whole run."
    )
