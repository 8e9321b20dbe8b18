"""What `fit` remembers of batches: their checksums, and the sizes that steps were compiled for."""

import operator
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxdist import placement
from jaxdist.placement import Rows

_MOST_SUMMED = 2**18  # Elements of one array. A larger one is sampled, across all its rows.


def checksum(rows: Rows | None) -> str:
    """Returns a short text that differs between batches of other shapes or values."""
    total = 0
    for leaf in map(placement.raw, rows.leaves if rows else ()):
        total = zlib.crc32(f"{leaf.dtype}{leaf.shape}".encode(), total)
        if isinstance(leaf, np.ndarray) or leaf.is_fully_addressable:  # Else it is global already.
            if leaf.size > _MOST_SUMMED:
                leaf = leaf.reshape(-1)[:: leaf.size // _MOST_SUMMED | 1]
            total = zlib.crc32(jax.device_get(leaf).tobytes(), total)
    return f"{total:08x}"


class Sizes:
    """The batch sizes that were larger than all before them, for each kind of batch.

    The trainer pads a short batch to a size that it has seen, and padding decides the rounding and
    the random draws. So a resumed run shows it these sizes again.

    Attributes:
        records: For each kind, pairs of the batch's number of rows and this process's.
    """

    def __init__(self, records: dict[str, list[list[int]]] | None = None) -> None:
        self.records = dict(records or {})
        self._unshown = set(self.records)

    def note(self, rows: Rows, total: int, own: int) -> None:
        kind = _kind(rows)
        known = self.records.get(kind, [])
        if not known or total > known[-1][0]:
            self.records = {**self.records, kind: [*known, [total, own]]}

    def stand_ins(self, rows: Rows) -> Iterator[Any]:
        """Yields, once for each kind, repeats of `rows` in the sizes that an earlier run saw."""
        if self._unshown and (kind := _kind(rows)) in self._unshown:
            self._unshown.remove(kind)
            for _, own in self.records[kind]:
                index = np.arange(own) % placement.count_rows(rows.batch)
                yield placement.map_rows(operator.itemgetter(index), rows.batch)


def _kind(rows: Rows) -> str:
    return str([leaf.shape[1:] for leaf in rows.leaves])
