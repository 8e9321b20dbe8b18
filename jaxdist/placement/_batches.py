"""Checks a batch, pads it to a compiled size, and puts each replica's rows on its device."""

import abc
import base64
import collections
import functools
import zlib
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxdist import _names, cluster
from jaxdist.placement import _calls
from jaxdist.placement._arrays import SPLIT, is_key


def narrowed(label: str, leaf: Any) -> np.ndarray:
    """Returns a copy of a host array in the type that JAX computes with."""
    array = np.asarray(leaf)
    if not (array.dtype.kind in "biufc" or jnp.issubdtype(array.dtype, jnp.number)):
        raise TypeError(f"{label} holds {array.dtype}, not numbers. Encode it, or leave it out.")
    result = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), order="C")
    if array.dtype.kind in "iu" and result.dtype != array.dtype and (result != array).any():
        raise ValueError(
            f"{label} holds {array[result != array].flat[0]}, which does not fit {result.dtype}. "
            "Map it to a smaller range, or enable jax_enable_x64."
        )
    return result


class Rows(abc.ABC):
    """A checked batch. A *share* is the number of rows that each replica gets, padding included.

    Attributes:
        leaves: Its arrays. Those from the host are copies, since steps run asynchronously.
        size: Their leading size.
        signature: All that a compiled step depends on, but the share.
    """

    def __init__(self, batch: Any, mesh: Mesh) -> None:
        self.mesh = mesh
        self.treedef: Any
        pairs, self.treedef = jax.tree.flatten_with_path(batch)
        labels = [f"batch{jax.tree_util.keystr(path)}" for path, _ in pairs]
        self.leaves = [
            leaf if isinstance(leaf, jax.Array) else narrowed(label, leaf)
            for label, (_, leaf) in zip(labels, pairs, strict=True)
        ]
        if not self.leaves:
            raise ValueError(f"The batch {batch!r} holds no arrays. Pass a pytree of arrays.")
        for label, leaf in zip(labels, self.leaves, strict=True):
            if not leaf.ndim:
                raise ValueError(
                    f"{label} is a scalar, but each leaf of a batch needs a leading axis of rows. "
                    "Stack lists into arrays, and repeat a constant for each row or close over it."
                )
            if len(leaf) != len(self.leaves[0]):
                raise ValueError(
                    f"{label} has {len(leaf)} rows, but {labels[0]} has {len(self.leaves[0])}. "
                    "Give all arrays of a batch one leading size."
                )
        self.size = len(self.leaves[0])
        self.signature: Hashable = (self.treedef, *((x.shape[1:], x.dtype) for x in self.leaves))

    @abc.abstractmethod
    def least_share(self) -> int:
        """Returns the smallest share that has room for all rows."""

    @abc.abstractmethod
    def counts(self, share: int) -> tuple[int, ...]:
        """Returns how many real rows each replica gets."""

    @abc.abstractmethod
    def is_even(self, share: int) -> bool:
        """Returns whether a loss that is a mean over its rows would see no padding."""

    @abc.abstractmethod
    def _place(self, leaf: Any, share: int) -> jax.Array: ...

    def place(self, share: int) -> Any:
        """Returns the batch on the devices, padded with repeats of real rows."""

        def place(leaf: Any) -> jax.Array:
            if is_key(leaf):
                data = self._place(jax.random.key_data(leaf), share)
                return jax.random.wrap_key_data(data, dtype=leaf.dtype)
            return self._place(leaf, share)

        return self.treedef.unflatten(map(place, self.leaves))

    def abstract(self, share: int) -> Any:
        """Returns the shapes, types and shardings of what `place` returns."""
        rows, sharding = share * self.mesh.size, NamedSharding(self.mesh, SPLIT)
        return self.treedef.unflatten(
            jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype, sharding=sharding)
            for x in self.leaves
        )

    def facts(self) -> dict[str, str]:
        """Returns what must be equal on all processes."""
        named = _names.named_leaves(self.treedef.unflatten(self.leaves), "batch/")
        return {name: f"rows of {x.dtype}{list(x.shape[1:])}" for name, x in named.items()}


def _fill(rows: int, replicas: int, share: int) -> list[int]:
    return [min(max(rows - i * share, 0), share) for i in range(replicas)]


def _repeat(array: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Returns rows of the array as if it went on in cycles."""
    return array[start:stop] if stop <= len(array) else array[np.arange(start, stop) % len(array)]


def _assemble(array: np.ndarray, mesh: Mesh, share: int, first: int) -> jax.Array:
    """Deals rows to this process's replicas; replica `first` would get row 0."""

    def rows(index: Any) -> np.ndarray:
        start = (index[0].start or 0) - first * share
        return _repeat(array, start, start + share)

    shape = (share * mesh.size, *array.shape[1:])
    return _calls.from_parts(shape, NamedSharding(mesh, SPLIT), rows)


class GlobalRows(Rows):
    """A batch that every process holds whole."""

    def least_share(self) -> int:
        return -(-self.size // self.mesh.size)

    def counts(self, share: int) -> tuple[int, ...]:
        return tuple(_fill(self.size, self.mesh.size, share))

    def is_even(self, share: int) -> bool:
        return self.size == share * self.mesh.size

    def facts(self) -> dict[str, str]:
        checksum = 0
        for leaf in self.leaves:
            if isinstance(leaf, np.ndarray):
                checksum = zlib.crc32(leaf.tobytes(), checksum)
        return {
            **super().facts(),
            "global batch size": str(self.size),
            "checksum of the batch (rows of one process go in `local_batch`)": f"{checksum:08x}",
        }

    def _place(self, leaf: Any, share: int) -> jax.Array:
        if isinstance(leaf, jax.Array):
            spans_mesh = leaf.sharding.device_set == set(self.mesh.devices.flat)
            if self.is_even(share) and (spans_mesh or not self.mesh.is_multi_process):
                return jax.device_put(leaf, NamedSharding(self.mesh, SPLIT))
            leaf = _calls.fetch(leaf, self.mesh)
        return _assemble(leaf, self.mesh, share, first=0)


class LocalRows(Rows):
    """This process's part of a batch, with the number of rows that each process has."""

    def __init__(self, batch: Any, mesh: Mesh, sizes: dict[int, int]) -> None:
        super().__init__(batch, mesh)
        replicas = collections.Counter(device.process_index for device in mesh.devices.flat)
        self._parts = [(sizes[rank], count) for rank, count in replicas.items()]
        self._first = sum(n for rank, n in replicas.items() if rank < jax.process_index())

    def least_share(self) -> int:
        return max(-(-rows // replicas) for rows, replicas in self._parts)

    def counts(self, share: int) -> tuple[int, ...]:
        return tuple(n for rows, replicas in self._parts for n in _fill(rows, replicas, share))

    def is_even(self, share: int) -> bool:
        return all(rows in (0, share * replicas) for rows, replicas in self._parts)

    def _place(self, leaf: Any, share: int) -> jax.Array:
        return _assemble(np.asarray(leaf), self.mesh, share, self._first)


class LocalBatch:
    """Rows that only this process has. `DataParallel.local_batch` makes it.

    It is false once every process has run out. Its first use, in a step or as a truth value,
    asks the other processes how many rows they have, so all must use theirs in the same order.
    """

    def __init__(self, batch: Any, mesh: Mesh, spare: list[Any]) -> None:
        self._mesh = mesh
        self._own = None if batch is None else GlobalRows(batch, mesh)
        self._spare = spare  # The latest real rows, which pad a process that has run out.

    def __repr__(self) -> str:
        return f"LocalBatch({self._own.size if self._own else 'no'} rows in this process)"

    def __bool__(self) -> bool:
        return self.rows is not None

    @functools.cached_property
    def rows(self) -> LocalRows | None:
        size = self._own.size if self._own else 0
        if self._own and size:
            self._spare[:] = [self._own.treedef.unflatten(self._own.leaves)]
        reports = {jax.process_index(): [size, bool(self._spare)]}
        if self._mesh.is_multi_process:
            reports = dict(enumerate(cluster.gather("local_batch", [size, bool(self._spare)])))
        sizes = {rank: rows for rank, (rows, _) in reports.items()}
        if not any(sizes.values()):
            return None
        if not all(has_spare for _, has_spare in reports.values()):
            self._borrow_row(max(sizes, key=sizes.__getitem__))
        return LocalRows(self._spare[0], self._mesh, sizes)

    def _borrow_row(self, lender: int) -> None:
        """Gives a real row to processes that never had one: zeros can give NaN even if masked."""

        def encode(leaf: Any) -> str:
            row = np.asarray(leaf[:1])
            data = base64.b64encode(row.tobytes()).decode()
            return " ".join([data, row.dtype.name, *map(str, row.shape)])

        def decode(text: str) -> np.ndarray:
            data, dtype, *shape = text.split(" ")
            row = np.frombuffer(base64.b64decode(data), jnp.dtype(dtype))
            return row.reshape([int(size) for size in shape])

        offer = jax.tree.map(encode, self._spare[0]) if jax.process_index() == lender else None
        row = jax.tree.map(decode, cluster.gather("a row for padding", offer)[lender])
        if not self._spare:
            # Empty arrays show the batch's own container types, which JSON has lost.
            own = self._own.treedef if self._own else jax.tree.structure(row)
            self._spare.append(jax.tree.unflatten(own, jax.tree.leaves(row)))


def count_table(counts: tuple[int, ...]) -> np.ndarray:
    """Returns, for each replica, its number of real rows and that of the whole batch."""
    return np.array([(count, sum(counts)) for count in counts], np.int32)


@functools.lru_cache(maxsize=256)
def placed_counts(counts: tuple[int, ...], mesh: Mesh) -> jax.Array:
    return _calls.place(count_table(counts), NamedSharding(mesh, SPLIT))
