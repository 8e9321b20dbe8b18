"""Where the named arrays of a training state lie in its device buffers.

A call costs microseconds for each array that it passes, and a kernel for each that it updates, so
small weights and their optimizer state lie side by side in a few flat buffers.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdist import _names
from jaxdist.placement import WHOLE, is_key, raw
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.steps._setup import SHARD_AXIS

# The prefixes of a state's names. Checkpoints store these names.
MODEL = "model/"
OPTIMIZER = "optimizer/"
STRATEGY = "strategy/"
LOSS_SCALE = "loss_scale"  # With float16: the scale, and the steps since it last changed.
LOSS_WEIGHT = "loss_weight"  # Under a local strategy: see `per_replica/_local.py`.
OWN_FIRST = {LOSS_SCALE: (2**15, 0), LOSS_WEIGHT: (0, 0, 0)}  # The first values of these two.

LEAST_MOVED = 2**16  # An array of fewer numbers is never split just for speed.
_MANY = 16  # Weights in one buffer, from which on their kernels take long to compile.


def under(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values whose names start with `prefix`, named without it."""
    return {name.removeprefix(prefix): v for name, v in values.items() if name.startswith(prefix)}


class Placement(enum.Enum):
    SHARED = enum.auto()  # Every replica holds the same.
    PER_REPLICA = enum.auto()  # Each holds its own; the buffer has a leading replica axis.
    SHARDED = enum.auto()  # Each holds a slice; the buffer is flat and padded to split evenly.
    PARTITIONED = enum.auto()  # One array, split by a `PartitionSpec` and padded to fit it.


@dataclasses.dataclass(frozen=True)
class Entry:
    """One named array, as it is stored: a random key as its integers."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    key_dtype: Any = None

    @classmethod
    def of(cls, name: str, spec: Any) -> "Entry":
        if is_key(spec):
            data = jax.eval_shape(raw, spec)
            return cls(name, data.shape, data.dtype, spec.dtype)
        return cls(name, tuple(spec.shape), jax.dtypes.canonicalize_dtype(spec.dtype))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def typed(self, data: Any) -> Any:
        """Undoes `raw`."""
        return jax.random.wrap_key_data(data, dtype=self.key_dtype) if self.key_dtype else data


@dataclasses.dataclass(frozen=True)
class Buffer:
    """One device array: a single entry in its own shape, or several, flat."""

    entries: tuple[Entry, ...]
    placement: Placement
    partition: PartitionSpec = WHOLE
    padding: tuple[int, ...] = ()  # At the end of each axis, if any needs it.

    @property
    def is_flat(self) -> bool:
        return len(self.entries) > 1 or self.placement is Placement.SHARDED

    @property
    def is_evenly_split(self) -> bool:
        return self.placement is Placement.PARTITIONED and not self.padding

    @property
    def spec(self) -> PartitionSpec:
        is_split = self.placement in (Placement.PER_REPLICA, Placement.SHARDED)
        return PartitionSpec(REPLICA_AXIS, *self.partition) if is_split else self.partition

    def split(self, stored: Any) -> dict[str, Any]:
        """Cuts a NumPy or JAX array into its entries. They keep any leading axis."""
        if self.padding:
            stored = stored[(..., *map(slice, self.entries[0].shape))]
        if not self.is_flat:
            return {self.entries[0].name: stored}
        arrays, start = {}, 0
        for entry in self.entries:
            stop, shape = start + entry.size, (*stored.shape[:-1], *entry.shape)
            if isinstance(stored, jax.Array):  # Indexing takes several times as long to trace.
                arrays[entry.name] = lax.reshape(
                    lax.slice_in_dim(stored, start, stop, 1, -1), shape
                )
            else:
                arrays[entry.name] = stored[..., start:stop].reshape(shape)
            start = stop
        return arrays

    def join(self, arrays: Mapping[str, Any], replicas: int, xp: Any = jnp) -> Any:
        """Undoes `split`, with `xp` either NumPy or `jax.numpy`."""
        first = self.entries[0]
        if self.padding:
            sizes = (0,) * (arrays[first.name].ndim - len(first.shape)) + self.padding
            return xp.pad(arrays[first.name], [(0, size) for size in sizes])
        if not self.is_flat:
            return arrays[first.name]
        lead = arrays[first.name].shape[: arrays[first.name].ndim - len(first.shape)]
        pieces = [arrays[entry.name].reshape(*lead, entry.size) for entry in self.entries]
        # jnp.concatenate would nest, and hide from XLA that adjacent slices need no copy.
        flat = lax.concatenate(pieces, len(lead)) if xp is jnp else np.concatenate(pieces, -1)
        if self.placement is Placement.SHARDED:
            return xp.pad(flat, (0, -flat.size % replicas))
        return flat


@dataclasses.dataclass(frozen=True)
class Group:
    """Weights that lie in one buffer, with each kind of their optimizer state in another."""

    params: Buffer
    slots: tuple[tuple[str, Buffer], ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Layout:
    """Everything about a training state but its numbers."""

    skeleton: _names.Skeleton
    trained: tuple[str, ...]  # In the order of their buffers.
    buffers: tuple[Buffer, ...]  # The first holds the step count.
    groups: tuple[Group, ...]
    mesh: Mesh
    non_finite: frozenset[str] = frozenset()  # The arrays that were not finite at `init`.

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Layout({len(self.entries)} arrays in {len(self.buffers)} buffers)"

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.buffers)

    @functools.cached_property
    def entries(self) -> dict[str, Entry]:
        return {entry.name: entry for buffer in self.buffers for entry in buffer.entries}

    @property
    def specs(self) -> tuple[PartitionSpec, ...]:
        return tuple(buffer.spec for buffer in self.buffers)

    @property
    def shardings(self) -> tuple[NamedSharding, ...]:
        return tuple(map(self.sharding, self.specs))

    @functools.cached_property
    def partitions(self) -> dict[str, PartitionSpec]:
        """The specs of the arrays that are partitioned."""
        return {b.entries[0].name: b.partition for b in self.buffers if b.partition}

    @property
    def has_wide_replicas(self) -> bool:
        """As for `Setup`. A per-replica buffer may then also have a partition."""
        return self.mesh.axis_names == (REPLICA_AXIS, SHARD_AXIS)

    @property
    def replicas(self) -> int:
        return self.mesh.shape[REPLICA_AXIS] if self.has_wide_replicas else self.mesh.size

    @functools.cached_property
    def _movable(self) -> dict[int, NamedSharding]:
        places = (i for i, b in enumerate(self.buffers) if b.entries[0].size >= LEAST_MOVED)
        return {i: self.sharding(self.buffers[i].spec) for i in places}

    def placed(self, buffers: Sequence[jax.Array], donate: bool = False) -> tuple[jax.Array, ...]:
        """Returns the buffers as this layout has them. A step may have left large ones split."""
        moved = list(buffers)
        for i, sharding in self._movable.items():
            if moved[i].is_fully_replicated != sharding.is_fully_replicated:
                moved[i] = jax.device_put(moved[i], sharding, donate=donate)
        return tuple(moved)

    def sharding(self, spec: PartitionSpec) -> NamedSharding:
        return NamedSharding(self.mesh, spec)

    def names(self, placement: Placement) -> list[str]:
        return [e.name for b in self.buffers if b.placement is placement for e in b.entries]

    def abstract(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the shape and type of each array as one replica sees it."""
        specs = {n: jax.ShapeDtypeStruct(e.shape, e.dtype) for n, e in self.entries.items()}
        return {
            name: jax.eval_shape(entry.typed, specs[name]) if entry.key_dtype else specs[name]
            for name, entry in self.entries.items()
        }


def own_slice(flat: jax.Array) -> jax.Array:
    """Returns this replica's share of a flat array."""
    size = lax.axis_size(REPLICA_AXIS)
    slices = jnp.pad(flat, (0, -flat.size % size)).reshape(size, -1)
    return lax.dynamic_index_in_dim(slices, lax.axis_index(REPLICA_AXIS), keepdims=False)


def _split_alike(buffer: Buffer, whole: jax.Array, step: jax.Array) -> dict[str, jax.Array]:
    """Does what `Buffer.split` does, with offsets that XLA cannot see to be constants.

    XLA compiles equal kernels once. A constant offset would make each weight's kernels unique.
    """
    starts = np.cumsum([0, *(entry.size for entry in buffer.entries[:-1])]).astype(np.uint32)
    hidden = lax.cond(step != -1, lambda: list(starts), lambda: list(0 * starts))
    return {
        entry.name: lax.reshape(lax.dynamic_slice(whole, [start], [entry.size]), entry.shape)
        for entry, start in zip(buffer.entries, hidden, strict=True)
    }


class Packer:
    """Converts between one replica's buffers and whole named arrays, inside `shard_map`.

    Shared and partitioned buffers can also be converted outside it, as global arrays.

    It remembers which arrays came from which buffer, so that packing them again costs nothing.
    Whatever is unpacked and never read, such as a gathered shard, is dead code.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._origins: dict[Buffer, tuple[dict[str, jax.Array], jax.Array]] = {}

    def unpack(self, buffer: Buffer, stored: jax.Array, step: Any = None) -> dict[str, jax.Array]:
        sharded = buffer.placement is Placement.SHARDED
        whole = lax.all_gather(stored, REPLICA_AXIS, tiled=True) if sharded else stored
        is_model = buffer.entries[0].name.startswith(MODEL)
        alike = step is not None and is_model and len(buffer.entries) >= _MANY and whole.ndim == 1
        data = _split_alike(buffer, whole, step) if alike else buffer.split(whole)
        values = {entry.name: entry.typed(data[entry.name]) for entry in buffer.entries}
        self._origins[buffer] = (values, stored)
        return values

    def pack(self, buffer: Buffer, values: Mapping[str, Any]) -> jax.Array:
        known, stored = self._origins.get(buffer, ({}, None))
        if stored is not None and all(values[name] is known[name] for name in known):
            return stored
        data = {}
        for entry in buffer.entries:
            data[entry.name] = raw(jnp.asarray(values[entry.name])).astype(entry.dtype)
            if data[entry.name].shape != entry.shape:
                raise ValueError(
                    f"A step changes the shape of {entry.name!r} from {entry.shape} to "
                    f"{data[entry.name].shape}. State must keep its shape."
                )
        whole = buffer.join(data, self._layout.mesh.size)
        return own_slice(whole) if buffer.placement is Placement.SHARDED else whole

    def unpack_all(self, buffers: Sequence[jax.Array]) -> dict[str, jax.Array]:
        own = [
            (buffer, stored.squeeze(0) if buffer.placement is Placement.PER_REPLICA else stored)
            for buffer, stored in zip(self._layout.buffers, buffers, strict=True)
        ]
        step = None
        if self._layout.mesh.devices.flat[0].platform == "cpu":  # Elsewhere a branch is costly.
            step = next(
                b.split(x)["step"] for b, x in own if any(e.name == "step" for e in b.entries)
            )
        return {name: x for pair in own for name, x in self.unpack(*pair, step).items()}

    def pack_all(self, values: Mapping[str, Any]) -> tuple[jax.Array, ...]:
        packed = [(b.placement, self.pack(b, values)) for b in self._layout.buffers]
        return tuple(x[None] if place is Placement.PER_REPLICA else x for place, x in packed)
