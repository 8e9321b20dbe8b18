"""What `fit` remembers of the sizes that steps were compiled for."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdist import placement
from jaxdist.placement import Rows


class Sizes:
    """The batch sizes that the trainer may pad later batches to, for each kind of batch.

    Padding decides the rounding and the random draws, so a resumed run shows the trainer these
    sizes again. They are those larger than all before them, and those that split evenly, which a
    loss that returns its mean needs.

    Attributes:
        records: For each kind, pairs of the rows on a device and the rows of this process.
    """

    def __init__(self, records: dict[str, list[list[int]]] | None = None) -> None:
        self.records = dict(records or {})
        self._unshown = set(self.records)

    def note(self, rows: Rows, own: int) -> None:
        kind, share = _kind(rows), rows.least_share()
        known = self.records.get(kind, [])
        shares = [share for share, _ in known]
        is_even = rows.size == share * rows.mesh.size
        if share not in shares and (is_even or share > max(shares, default=0)):
            self.records = {**self.records, kind: [*known, [share, own]]}

    def stand_ins(self, rows: Rows) -> Iterator[Any]:
        """Yields, once for each kind, repeats of `rows` in the sizes that an earlier run saw."""
        if self._unshown and (kind := _kind(rows)) in self._unshown:
            self._unshown.remove(kind)
            for _, own in self.records[kind]:
                index = np.arange(own) % placement.count_rows(rows.batch)
                yield placement.map_rows(operator.itemgetter(index), rows.batch)


def _kind(rows: Rows) -> str:
    return str([leaf.shape[1:] for leaf in rows.leaves])
