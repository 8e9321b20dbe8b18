"""A place in the batches, with what is needed to check that a resumed run is there."""

import itertools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdist import placement
from jaxdist.data._batch import Batch
from jaxdist.data._shapes import map_rows

END = "end"  # The digest of what follows the last batch.
_HEAD_ROWS = 8


class Fingerprint(NamedTuple):
    """Identifies a few consecutive batches, and still does if their rows are batched anew.

    Attributes:
        sizes: Each batch's number of rows.
        digests: Each batch's checksum.
        head: For each of the first rows, a checksum of each array.
    """

    sizes: list[int]
    digests: list[str]
    head: list[list[int]]

    @classmethod
    def of(cls, batches: Sequence[Batch | None], has_ended: bool = False) -> "Fingerprint":
        head: list[list[int]] = []
        for batch in batches:
            if batch and len(head) < _HEAD_ROWS:
                head += _row_checksums(batch, _HEAD_ROWS - len(head))
        return cls(
            [size_of(batch) for batch in batches] + [0] * has_ended,
            [batch.digest if batch else "" for batch in batches] + [END] * has_ended,
            head,
        )

    def is_batched_as(self, other: "Fingerprint") -> bool:
        return self.sizes[:1] == other.sizes[:1]

    def is_like(self, other: "Fingerprint") -> bool:
        """Whether both begin with the same rows, as far as both reach."""
        if self.is_batched_as(other) or self.digests[:1] == other.digests[:1]:
            return all(a == b for a, b in zip(self.digests, other.digests, strict=False))
        pairs = list(zip(self.head, other.head, strict=False))
        return bool(pairs) and all(a == b for a, b in pairs)

    def arrays_in_common(self, other: "Fingerprint") -> int:
        """Counts the arrays with equal first rows, as labels have if only the images differ."""
        count = min(len(self.head), len(other.head))
        own, theirs = (zip(*head[:count], strict=True) for head in (self.head, other.head))
        return sum(a == b for a, b in zip(own, theirs, strict=False))


def size_of(batch: Batch | None) -> int:
    return batch.size if batch and batch.shapes.form.has_rows else 0


def _row_checksums(batch: Batch, most: int) -> list[list[int]]:
    arrays: list[Any] = []
    map_rows(arrays.append, batch.batch)
    own = [x for x in map(placement.raw, arrays) if getattr(x, "is_fully_addressable", True)]
    heads = [np.asarray(jax.device_get(array))[:most] for array in own]
    return [[zlib.crc32(row.tobytes()) for row in rows] for rows in zip(*heads, strict=True)]


class Mark(NamedTuple):
    """A loader's own account of its position, at or just before a bookmark.

    Attributes:
        position: What `Cursor.position` returned.
        batches: How many batches of the pass came before it.
        rows: How many rows those had.
        following: What the loader gave next. A restored loader must give it again.
    """

    position: Any
    batches: int
    rows: int
    following: Fingerprint


class Bookmark(NamedTuple):
    """Where one process's batches go on.

    Attributes:
        epoch: None in a run without epochs.
        batches: How many batches of this pass were taken.
        rows: How many rows those had.
        has_ended: Whether they were all that the pass had, on every process.
        first: The first batches of this pass.
        opening: Those of the run's first pass.
        are_rows_estimated: Whether `rows` merely assumes that all batches had one size.
    """

    epoch: int | None
    batches: int = 0
    rows: int = 0
    has_ended: bool = False
    first: Fingerprint | None = None
    opening: Fingerprint | None = None
    mark: Mark | None = None
    are_rows_estimated: bool = False

    def to_json(self) -> dict[str, Any]:
        return self._asdict()

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Bookmark":
        ends = {name: Fingerprint(*fields[name]) for name in ("first", "opening") if fields[name]}
        mark = fields["mark"] and Mark(*fields["mark"])
        mark = mark and mark._replace(following=Fingerprint(*mark.following))
        return cls(**{**fields, **ends, "mark": mark})


def dealt_anew(bookmarks: Sequence[Bookmark], rank: int, size: int) -> Bookmark:
    """Returns where one of `size` processes goes on, after others had read the rows.

    It takes each to read `rows[rank::size]`. The fingerprints show whether that holds.
    """
    if live := [bookmark for bookmark in bookmarks if not bookmark.has_ended]:
        # A process that has had no batch of this epoch still points at the end of the last.
        bookmarks = [Bookmark(live[0].epoch) if b.has_ended else b for b in bookmarks]

    def own_rows(prints: Sequence[Fingerprint | None]) -> Fingerprint | None:
        heads = [found.head if found else [] for found in prints]
        in_order = itertools.chain(*itertools.zip_longest(*heads))
        head = list(itertools.takewhile(bool, in_order))[rank::size]
        return Fingerprint([-1], [""], head) if head else None

    total = sum(bookmark.rows for bookmark in bookmarks)
    return bookmarks[0]._replace(
        batches=max(b.batches for b in bookmarks) if bookmarks[0].are_rows_estimated else 0,
        rows=len(range(rank, total, size)),
        first=own_rows([bookmark.first for bookmark in bookmarks]),
        opening=own_rows([bookmark.opening for bookmark in bookmarks]),
        mark=None,
    )
