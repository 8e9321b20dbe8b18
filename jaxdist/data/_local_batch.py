"""Batches of which each process has only its own rows."""

import base64
import dataclasses
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxdist import cluster
from jaxdist.data._batch import Batch
from jaxdist.data._shapes import Unsplit, is_unsplit, map_rows
from jaxdist.placement import raw

_UNSPLIT = "jaxdist.unsplit"  # Stands for that mark in JSON.


def _common_facts(rows: Batch) -> dict[str, str]:
    """Returns what the processes' parts of one batch must agree in."""
    facts = rows.types()
    for name, leaf, (has_rows, _, _) in zip(
        facts, rows.leaves, rows.shapes.form.leaves, strict=True
    ):
        if not has_rows:
            data = np.asarray(raw(leaf))
            facts[name] += (
                f" with checksum {zlib.crc32(data.tobytes()):08x}" if leaf.ndim else f", {data}"
            )
    return facts


class LocalBatch:
    """Rows that only this process has. `DataParallel.local_batch` makes it.

    It is false once every process has run out. Its first use, in a step or as a truth value,
    asks the other processes how many rows they have, so all must use theirs in the same order.
    """

    def __init__(self, batch: Any, mesh: Mesh, spare: list[Batch]) -> None:
        self._mesh = mesh
        self.own = None if batch is None else Batch(batch, mesh)
        if self.own and not self.own.shapes.form.has_rows:
            raise ValueError(
                "This local batch holds no arrays with a leading axis of rows. A batch without "
                "rows is the same on every process: pass it to `step` as it is."
            )
        self._spare = spare  # The latest real rows, which pad a process that has run out.

    def __repr__(self) -> str:
        return f"LocalBatch({self.own.size if self.own else 'no'} rows in this process)"

    def __bool__(self) -> bool:
        return self.rows is not None

    @functools.cached_property
    def rows(self) -> Batch | None:
        size = self.own.size if self.own else 0
        if self.own and size:
            self._spare[:] = [self.own]
        if not self._mesh.is_multi_process:
            return self.own if size else None
        facts = _common_facts(self._spare[0]) if self._spare else {}
        reports = cluster.gather("local_batch", [size, zlib.crc32(repr(facts).encode())])
        sizes = {rank: rows for rank, (rows, _) in enumerate(reports)}
        if not any(sizes.values()):
            return None
        if len({digest for _, digest in reports}) > 1:
            self._borrow_row(max(sizes, key=sizes.__getitem__), has_rows=bool(size))
            cluster.require_same("the local batches", _common_facts(self._spare[0]))
        return Batch(self._spare[0].batch, self._mesh, sizes)

    def _borrow_row(self, lender: int, has_rows: bool) -> None:
        """Gives a real row to processes that have none: zeros can give NaN even if masked."""

        def encode(leaf: Any) -> str:
            row = np.asarray(leaf)
            data = base64.b64encode(row.tobytes()).decode()
            return " ".join([data, row.dtype.name, *map(str, row.shape)])

        def decode(text: str) -> np.ndarray:
            data, dtype, *shape = text.split(" ")
            row = np.frombuffer(base64.b64decode(data), jnp.dtype(dtype))
            return row.reshape([int(size) for size in shape])

        offer = None
        if jax.process_index() == lender:
            offer = jax.tree.map(encode, map_rows(lambda x: x[:1], self._spare[0].batch))
            offer = jax.tree.map(
                lambda x: {_UNSPLIT: x.tree} if is_unsplit(x) else x, offer, is_leaf=is_unsplit
            )
        row = jax.tree.map(
            lambda x: Unsplit(x[_UNSPLIT]) if isinstance(x, dict) else x,
            jax.tree.map(decode, cluster.gather("a row for padding", offer)[lender]),
            is_leaf=lambda x: isinstance(x, dict) and _UNSPLIT in x,
        )
        if not has_rows:
            # This process's batches show their own container types, which JSON has lost.
            known = self.own or next(iter(self._spare), None)
            treedef = known.treedef if known else jax.tree.structure(row)
            self._spare[:] = [Batch(treedef.unflatten(jax.tree.leaves(row)), self._mesh)]


@dataclasses.dataclass(frozen=True)
class LocalBatches:
    """This process's own batches. `DataParallel.local_batches` makes it.

    Iterating goes on until every process has run out, and skips a batch that is empty on all.

    Attributes:
        source: An iterable of this process's rows. `fit` asks it for its position.
        wrap: `DataParallel.local_batch`.
    """

    source: Any
    wrap: Callable[[Any], LocalBatch]

    def __iter__(self) -> Iterator[LocalBatch]:
        for rows in itertools.chain(self.source, itertools.repeat(None)):
            if batch := self.wrap(rows):
                yield batch
            elif all(cluster.gather("the end of the local batches", rows is None)):
                return
