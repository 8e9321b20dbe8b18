"""Checks a batch, and puts each device's rows on it."""

import functools
import reprlib
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxdist import _names, placement
from jaxdist.data._shapes import (
    BatchShapes,
    Form,
    Groups,
    RowSplit,
    as_pytree,
    is_unsplit,
    row_marks,
)
from jaxdist.placement import SPLIT, WHOLE, is_key, narrowed, raw

_MOST_SUMMED = 2**18  # Elements of one array in a checksum. A larger one is sampled, in all rows.


class Batch:
    """A checked batch.

    Args:
        batch: A pytree of arrays with one leading size, of scalars, and of `unsplit` parts.
        mesh: The devices, on the one axis `REPLICA_AXIS`.
        sizes: If each process has its own rows, how many. Else every process holds them all.

    Attributes:
        leaves: Its arrays. Those from the host are copies, since steps run asynchronously.
    """

    def __init__(self, batch: Any, mesh: Mesh, sizes: Mapping[int, int] | None = None) -> None:
        self.mesh, self._is_local = mesh, sizes is not None
        self.treedef: Any
        pairs, self.treedef = jax.tree.flatten_with_path(as_pytree(batch))
        labels = [f"batch{jax.tree_util.keystr(path)}" for path, _ in pairs]
        self.leaves = [
            leaf if isinstance(leaf, jax.Array) else narrowed(label, leaf)
            for label, (_, leaf) in zip(labels, pairs, strict=True)
        ]
        marked = list(zip(row_marks(self.batch), self.leaves, strict=True))
        lengths = {n: x.shape[0] for n, (rows, x) in zip(labels, marked, strict=True) if rows}
        if not lengths and _lists_numbers(batch):
            raise ValueError(
                f"The batch {reprlib.repr(batch)} holds no arrays with a leading axis of rows. "
                "Stack lists into arrays, or wrap what is not rows in jaxdist.unsplit."
            )
        groups: Groups = ((_common_size(lengths), tuple(range(mesh.size))),)
        if sizes is not None:
            owners = [device.process_index for device in mesh.devices.flat]
            groups = tuple(
                (sizes[rank], tuple(i for i, owner in enumerate(owners) if owner == rank))
                for rank in sorted(set(owners))
            )
        form = Form(self.treedef, tuple((rows, x.shape[rows:], x.dtype) for rows, x in marked))
        self.shapes = BatchShapes(form, groups)

    @property
    def batch(self) -> Any:
        return self.treedef.unflatten(self.leaves)

    @property
    def size(self) -> int:
        """The number of rows, over all processes. A batch without rows counts as one."""
        return self.shapes.size

    def place(self, split: RowSplit) -> Any:
        """Returns the batch on the devices, padded with repeats of real rows."""

        def place(leaf: Any, has_rows: bool) -> jax.Array:
            data = self._place(raw(leaf), split if has_rows else None)
            return jax.random.wrap_key_data(data, dtype=leaf.dtype) if is_key(leaf) else data

        marks = (has_rows for has_rows, _, _ in self.shapes.form.leaves)
        return self.treedef.unflatten(map(place, self.leaves, marks))

    def on_host(self) -> Any:
        """Returns this process's batch with no array on a device, but for random keys."""
        leaves = (x if is_key(x) else placement.fetch(x, self.mesh) for x in self.leaves)
        return self.treedef.unflatten(leaves)

    def _place(self, leaf: Any, split: RowSplit | None) -> jax.Array:
        sharding = NamedSharding(self.mesh, SPLIT if split else WHOLE)
        if isinstance(leaf, jax.Array):
            spans_mesh = leaf.sharding.device_set == sharding.device_set and not self._is_local
            is_full = not split or self.size == split.share * self.mesh.size
            if is_full and (spans_mesh or not self.mesh.is_multi_process):
                return jax.device_put(leaf, sharding)
            leaf = placement.fetch(leaf, self.mesh)
        if not split:
            return placement.place(leaf, sharding)

        def rows(index: Any) -> np.ndarray:
            start = split.starts[(index[0].start or 0) // split.share]
            stop = start + split.share
            return (
                leaf[start:stop] if stop <= len(leaf) else leaf[np.arange(start, stop) % len(leaf)]
            )

        return placement.from_parts((split.share * self.mesh.size, *leaf.shape[1:]), sharding, rows)

    def types(self) -> dict[str, str]:
        """Describes each leaf, but for the number of rows."""
        names = _names.named_leaves(self.batch, "batch/")
        return {
            name: f"{'rows of ' * has_rows}{dtype}{list(shape)}"
            if has_rows or shape
            else f"a {dtype} scalar"
            for name, (has_rows, shape, dtype) in zip(names, self.shapes.form.leaves, strict=True)
        }

    def facts(self) -> dict[str, str]:
        """Returns what must be equal on all processes."""
        if self._is_local:
            return self.types()
        size = {"global batch size": str(self.size)}
        return self.types() | size | checksum_fact(self.checksum())

    def checksum(self, earlier: int = 0) -> int:
        """Extends a running checksum by the batch's shapes and values, unless it is a local one."""
        return earlier if self._is_local else zlib.crc32(self.digest.encode(), earlier)

    @functools.cached_property
    def digest(self) -> str:
        """A short text that differs between batches of other shapes or values."""
        total = 0
        for leaf in map(raw, self.leaves):
            total = zlib.crc32(f"{leaf.dtype}{leaf.shape}".encode(), total)
            if isinstance(leaf, np.ndarray) or leaf.is_fully_addressable:  # Else it is global.
                if leaf.size > _MOST_SUMMED:
                    leaf = leaf.reshape(-1)[:: leaf.size // _MOST_SUMMED | 1]
                total = zlib.crc32(jax.device_get(leaf).tobytes(), total)
        return f"{total:08x}"


def shapes_of(batch: Any, mesh: Mesh) -> BatchShapes:
    """Checks a global batch in which any array may be a `ShapeDtypeStruct`."""
    treedef: Any
    leaves, treedef = jax.tree.flatten(as_pytree(batch))
    abstract = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)}
    found = []

    def check(traced: Mapping[int, Any]) -> None:
        filled = treedef.unflatten(traced.get(i, leaf) for i, leaf in enumerate(leaves))
        found.append(Batch(filled, mesh).shapes)

    jax.eval_shape(check, {i: jax.ShapeDtypeStruct(x.shape, x.dtype) for i, x in abstract.items()})
    return found[0]


def checksum_fact(checksum: int) -> dict[str, str]:
    """Returns the checksum of one or more batches as a fact for `cluster.require_same`."""
    return {"checksum of the batches (rows of one process go in `local_batch`)": f"{checksum:08x}"}


def _common_size(lengths: Mapping[str, int]) -> int:
    first, size = next(iter(lengths.items()), ("", 1))
    for label, length in lengths.items():
        if length != size:
            raise ValueError(
                f"{label} has {length} rows, but {first} has {size}. Give all arrays of a batch "
                "one leading size, and wrap what is not rows in jaxdist.unsplit."
            )
    return size


def _lists_numbers(batch: Any) -> bool:
    """Whether the batch has a list of Python numbers, which is most likely meant as rows."""
    nodes = jax.tree.leaves(as_pytree(batch), lambda x: isinstance(x, list) or is_unsplit(x))
    items = jax.tree.leaves([node for node in nodes if isinstance(node, list)], is_unsplit)
    return any(isinstance(item, int | float) for item in items)
