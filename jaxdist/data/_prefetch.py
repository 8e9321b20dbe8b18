"""Moves batches to the devices ahead of their steps."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

from jax.sharding import Mesh

from jaxdist.data._batch import Batch
from jaxdist.data._local_batch import LocalBatch


def prefetch(batches: Iterable[Any], mesh: Mesh, micro_batches: int) -> Iterator[Any]:
    ahead: collections.deque[Any] = collections.deque()
    largest = 0
    for batch in batches:
        if not isinstance(batch, LocalBatch):
            rows = Batch(batch, mesh)
            # One that is to be padded must stay on the host, and the first is compared there.
            is_full = rows.size == largest and rows.size % (mesh.size * micro_batches) == 0
            batch = rows.place(rows.shapes.split(rows.size // mesh.size)) if is_full else rows.batch
            largest = max(largest, rows.size)
        ahead.append(batch)
        if len(ahead) > 1:
            yield ahead.popleft()
    yield from ahead
