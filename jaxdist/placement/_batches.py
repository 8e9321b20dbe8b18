"""Checks a batch, pads it to a compiled size, and puts each replica's rows on its device."""

import copy
import dataclasses
import functools
import reprlib
import zlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxdist import _names
from jaxdist.placement import _calls
from jaxdist.placement._arrays import SPLIT, WHOLE, is_key, raw

_MOST_SUMMED = 2**18  # Elements of one array in a checksum. A larger one is sampled, in all rows.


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


def _as_pytree(batch: Any) -> Any:
    """Makes a dict of each `Mapping` that JAX does not know, such as a tokenizer's result."""

    def convert(leaf: Any) -> Any:
        return _as_pytree(dict(leaf)) if isinstance(leaf, Mapping) else leaf

    return jax.tree.map(convert, batch)


def count_rows(batch: Any) -> int:
    """Returns the leading size of a batch, without checking or copying it."""
    shapes = (np.shape(leaf) for leaf in jax.tree.leaves(_as_pytree(batch)))
    return next((shape[0] for shape in shapes if shape), 0)


def map_rows(fn: Callable[[Any], Any], batch: Any) -> Any:
    """Applies `fn` to the leaves that have rows, and keeps the scalars."""
    return jax.tree.map(lambda leaf: fn(leaf) if leaf.ndim else leaf, batch)


def batch_specs(batch: Any) -> Any:
    return jax.tree.map(lambda leaf: SPLIT if leaf.ndim else WHOLE, batch)


@dataclasses.dataclass(frozen=True)
class Deal:
    """Which rows each device gets.

    Attributes:
        share: The rows that each holds, padding included.
        counts: How many of those are real. They come first.
        starts: The first one's place among the rows that its process was given.
        order: The devices, in the order of their rows in the whole batch.
    """

    share: int
    counts: tuple[int, ...]
    starts: tuple[int, ...]
    order: tuple[int, ...]

    def real_rows(self) -> np.ndarray | None:
        """Returns where the batch's rows lie in the padded array, or None if they come first."""
        runs = [device * self.share + np.arange(self.counts[device]) for device in self.order]
        places = np.concatenate(runs).astype(np.int32)
        return None if (places == np.arange(len(places))).all() else places


@functools.lru_cache(maxsize=1024)
def _deal(groups: tuple[tuple[int, tuple[int, ...]], ...], share: int, spread: bool) -> Deal:
    counts, starts = {}, {}
    for rows, devices in groups:
        start = 0
        for i, device in enumerate(devices):
            even = -(-(rows - start) // (len(devices) - i))
            starts[device], counts[device] = start, even if spread else min(rows - start, share)
            start += counts[device]
    by_device = (tuple(table[i] for i in sorted(table)) for table in (counts, starts))
    return Deal(share, next(by_device), next(by_device), tuple(counts))


class Rows:
    """A checked batch.

    Args:
        batch: A pytree of arrays with one leading size, and scalars.
        mesh: The devices, on the one axis `REPLICA_AXIS`.
        sizes: If each process has its own rows, how many. Else every process holds them all.

    Attributes:
        leaves: Its arrays. Those from the host are copies, since steps run asynchronously.
        size: The number of rows, over all processes.
        signature: Its structure and types, and its shapes but for the number of rows.
        groups: For each set of rows, their number and the devices that share them.
    """

    def __init__(self, batch: Any, mesh: Mesh, sizes: Mapping[int, int] | None = None) -> None:
        self.mesh, self._is_local = mesh, sizes is not None
        self.treedef: Any
        pairs, self.treedef = jax.tree.flatten_with_path(_as_pytree(batch))
        labels = [f"batch{jax.tree_util.keystr(path)}" for path, _ in pairs]
        self.leaves = [
            leaf if isinstance(leaf, jax.Array) else narrowed(label, leaf)
            for label, (_, leaf) in zip(labels, pairs, strict=True)
        ]
        lengths = {n: len(leaf) for n, leaf in zip(labels, self.leaves, strict=True) if leaf.ndim}
        if not lengths:
            raise ValueError(
                f"The batch {reprlib.repr(batch)} holds no arrays with a leading axis of rows. "
                "Stack lists into arrays."
            )
        first, size = next(iter(lengths.items()))
        for label, length in lengths.items():
            if length != size:
                raise ValueError(
                    f"{label} has {length} rows, but {first} has {size}. Give all arrays of a "
                    "batch one leading size."
                )
        types = ((x.ndim, x.shape[1:], x.dtype) for x in self.leaves)
        self.signature: Hashable = (self.treedef, *types)
        self.size = size if sizes is None else sum(sizes.values())
        self.groups: tuple[tuple[int, tuple[int, ...]], ...] = ((size, tuple(range(mesh.size))),)
        if sizes is not None:
            owners = [device.process_index for device in mesh.devices.flat]
            self.groups = tuple(
                (sizes[rank], tuple(i for i, owner in enumerate(owners) if owner == rank))
                for rank in sorted(set(owners))
            )

    @property
    def batch(self) -> Any:
        return self.treedef.unflatten(self.leaves)

    def by_process(self) -> "Rows":
        """Returns these rows as they are dealt if each process is one replica."""
        owners = [device.process_index for device in self.mesh.devices.flat]
        ranks, rows = list(dict.fromkeys(owners)), copy.copy(self)
        rows.groups = tuple(
            (size, tuple(dict.fromkeys(ranks.index(owners[i]) for i in devices)))
            for size, devices in self.groups
        )
        return rows

    def least_share(self) -> int:
        """Returns the fewest rows for each device that leave room for all."""
        return max(-(-rows // len(devices)) for rows, devices in self.groups)

    def deal(self, share: int, spread: bool = False) -> Deal:
        """Fills one device after the other or, with `spread`, all as evenly as can be."""
        return _deal(self.groups, share, spread)

    def place(self, deal: Deal) -> Any:
        """Returns the batch on the devices, padded with repeats of real rows."""

        def place(leaf: Any) -> jax.Array:
            if is_key(leaf):
                return jax.random.wrap_key_data(
                    self._place(raw(leaf), leaf.ndim, deal), dtype=leaf.dtype
                )
            return self._place(leaf, leaf.ndim, deal)

        return self.treedef.unflatten(map(place, self.leaves))

    def _place(self, leaf: Any, rank: int, deal: Deal) -> jax.Array:
        sharding = NamedSharding(self.mesh, SPLIT if rank else WHOLE)
        if isinstance(leaf, jax.Array):
            spans_mesh = leaf.sharding.device_set == sharding.device_set and not self._is_local
            is_full = self.size == deal.share * self.mesh.size
            if is_full and (spans_mesh or not self.mesh.is_multi_process):
                return jax.device_put(leaf, sharding)
            leaf = _calls.fetch(leaf, self.mesh)
        if not rank:
            return _calls.place(leaf, sharding)

        def rows(index: Any) -> np.ndarray:
            start = deal.starts[(index[0].start or 0) // deal.share]
            stop = start + deal.share
            return (
                leaf[start:stop] if stop <= len(leaf) else leaf[np.arange(start, stop) % len(leaf)]
            )

        return _calls.from_parts((deal.share * self.mesh.size, *leaf.shape[1:]), sharding, rows)

    def abstract(self, rows: int, placed: bool = False) -> Any:
        """Returns the shapes and types of a batch like this one, or of what `place` returns."""

        def like(leaf: Any) -> jax.ShapeDtypeStruct:
            shape = (rows, *leaf.shape[1:]) if leaf.ndim else ()
            sharding = NamedSharding(self.mesh, batch_specs(leaf)) if placed else None
            return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding)

        return self.treedef.unflatten(map(like, self.leaves))

    def facts(self) -> dict[str, str]:
        """Returns what must be equal on all processes."""
        facts = {
            name: f"rows of {x.dtype}{list(x.shape[1:])}" if x.ndim else f"a {x.dtype} scalar"
            for name, x in _names.named_leaves(self.batch, "batch/").items()
        }
        if self._is_local:
            return facts
        return {**facts, "global batch size": str(self.size), **checksum_fact(self.checksum())}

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


def checksum_fact(checksum: int) -> dict[str, str]:
    """Returns the checksum of one or more batches as a fact for `cluster.require_same`."""
    return {"checksum of the batches (rows of one process go in `local_batch`)": f"{checksum:08x}"}


@functools.lru_cache(maxsize=256)
def placed_counts(deal: Deal, mesh: Mesh) -> jax.Array:
    return _calls.place(count_table(deal), NamedSharding(mesh, SPLIT))


def count_table(deal: Deal) -> np.ndarray:
    """Returns, for each replica, its number of real rows and that of the whole batch."""
    return np.array([(count, sum(deal.counts)) for count in deal.counts], np.int32)
