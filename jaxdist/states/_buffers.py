"""Where the named arrays of a training state lie in one device array, which is called a buffer.

A call costs microseconds for each array that it passes, and a kernel for each that it updates, so
small weights and their optimizer state lie side by side in a few flat buffers.
"""

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxdist.placement import WHOLE, is_key, raw
from jaxdist.replicas import REPLICA_AXIS

Box = tuple[slice, ...]  # A slice with a start and a stop for each axis.


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(s.stop - s.start for s in box)


class Key(NamedTuple):
    """Names an array of a state: a field of `Tree`, and its name in there if that has several."""

    field: str
    name: str = ""

    @property
    def label(self) -> str:
        """The name that checkpoints and messages use, such as "model/head.kernel"."""
        return f"{self.field}/{self.name}" if self.name else self.field


Values = dict[Key, Any]


def keyed(field: str, arrays: Mapping[str, Any]) -> Values:
    return {Key(field, name): array for name, array in arrays.items()}


def in_field(field: str, values: Mapping[Key, Any]) -> dict[str, Any]:
    """Undoes `keyed`, and leaves out the other fields."""
    return {key.name: value for key, value in values.items() if key.field == field}


class Placement(enum.Enum):
    SHARED = enum.auto()  # Every replica holds the same.
    PER_REPLICA = enum.auto()  # Each holds its own; the buffer has a leading replica axis.
    SLICED = enum.auto()  # Each holds a slice; the buffer is flat and padded, or has an `axis`.
    PARTITIONED = enum.auto()  # One array, split by a `PartitionSpec` and padded to fit it.


@dataclasses.dataclass(frozen=True)
class Entry:
    """One named array, as it is stored: a random key as its integers."""

    key: Key
    shape: tuple[int, ...]
    dtype: np.dtype
    key_dtype: Any = None

    @classmethod
    def of(cls, key: Key, spec: Any) -> "Entry":
        if is_key(spec):
            data = jax.eval_shape(raw, spec)
            return cls(key, data.shape, data.dtype, spec.dtype)
        return cls(key, tuple(spec.shape), jax.dtypes.canonicalize_dtype(spec.dtype))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def abstract(self) -> jax.ShapeDtypeStruct:
        spec = jax.ShapeDtypeStruct(self.shape, self.dtype)
        return jax.eval_shape(self.typed, spec) if self.key_dtype else spec

    def typed(self, data: Any) -> Any:
        """Undoes `raw`."""
        return jax.random.wrap_key_data(data, dtype=self.key_dtype) if self.key_dtype else data


class ShardPiece(NamedTuple):
    """A box of one entry, with any replica axis first, and where it lies in a shard."""

    entry: Entry
    box: Box
    index: Any

    def of(self, shard: np.ndarray) -> np.ndarray:
        """Returns it as a view of the shard: to split an axis needs no copy."""
        return shard[self.index].reshape(box_shape(self.box))


@dataclasses.dataclass(frozen=True)
class Buffer:
    """One device array: a single entry in its own shape, or several, flat.

    Attributes:
        lead: The size of the replica axis, if it has one.
        padding: What is added at the end of each other axis, if any needs it.
        axis: Along which a sliced array is cut, if it keeps its shape. The replicas divide it.
    """

    entries: tuple[Entry, ...]
    placement: Placement
    lead: tuple[int, ...] = ()
    partition: PartitionSpec = WHOLE
    padding: tuple[int, ...] = ()
    axis: int | None = None

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def key(self) -> Key:
        """That of the first entry. All are of one field."""
        return self.entries[0].key

    @property
    def dtype(self) -> np.dtype:
        return self.entries[0].dtype

    @property
    def is_flat(self) -> bool:
        return len(self.entries) > 1 or (self.placement is Placement.SLICED and self.axis is None)

    @property
    def is_evenly_split(self) -> bool:
        return self.placement is Placement.PARTITIONED and not self.padding

    @property
    def spec(self) -> PartitionSpec:
        if self.axis:
            return PartitionSpec(*[None] * self.axis, REPLICA_AXIS)
        is_split = self.placement in (Placement.PER_REPLICA, Placement.SLICED)
        return PartitionSpec(REPLICA_AXIS, *self.partition) if is_split else self.partition

    @functools.cached_property
    def offsets(self) -> tuple[int, ...]:
        """Where each entry of a flat buffer starts, and then where the last one ends."""
        return (0, *itertools.accumulate(entry.size for entry in self.entries))

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the global array."""
        true = (self.offsets[-1],) if self.is_flat else self.entries[0].shape
        return (*self.lead, *map(sum, itertools.zip_longest(true, self.padding, fillvalue=0)))

    def split(self, stored: Any, starts: Sequence[jax.Array] | None = None) -> Values:
        """Cuts a NumPy or JAX array into its entries. They keep any leading axis.

        `starts` stands for the offsets of an array without such an axis.
        """
        if not self.is_flat:
            unpadded = (..., *whole_box(self.entries[0].shape))
            return {self.key: stored[unpadded] if self.padding else stored}

        def cut(i: int, entry: Entry) -> Any:
            start, stop = self.offsets[i : i + 2]
            if starts is not None:
                return lax.dynamic_slice(stored, [starts[i]], [entry.size])
            if isinstance(stored, jax.Array):  # Indexing takes several times as long to trace.
                return lax.slice_in_dim(stored, start, stop, 1, -1)
            return stored[..., start:stop]

        reshape: Any = lax.reshape if isinstance(stored, jax.Array) else np.reshape
        lead = stored.shape[:-1]
        return {e.key: reshape(cut(i, e), (*lead, *e.shape)) for i, e in enumerate(self.entries)}

    def join(self, values: Mapping[Key, Any], xp: Any = jnp) -> Any:
        """Undoes `split` for one replica, with `xp` either NumPy or `jax.numpy`."""
        parts = []
        for entry in self.entries:
            part = raw(xp.asarray(values[entry.key]))
            if part.shape != entry.shape:
                raise ValueError(
                    f"A step changes the shape of {entry.key.label!r} from {entry.shape} to "
                    f"{part.shape}. State must keep its shape."
                )
            part = part if part.dtype == entry.dtype and xp is np else part.astype(entry.dtype)
            parts.append(part.reshape(entry.size) if self.is_flat else part)
        # jnp.concatenate would nest, and hide from XLA that adjacent slices need no copy.
        concatenate: Any = lax.concatenate if xp is jnp else np.concatenate
        joined = concatenate(parts, 0) if self.is_flat else parts[0]
        return xp.pad(joined, [(0, size) for size in self.padding]) if self.padding else joined

    def join_global(self, values: Mapping[Key, Any], xp: Any = jnp) -> Any:
        """Returns the global array in which all replicas are equal."""
        return xp.broadcast_to(self.join(values, xp), self.shape)

    def gathered(self, own: jax.Array) -> jax.Array:
        """Returns the whole buffer, given what one replica holds."""
        if self.placement is not Placement.SLICED:
            return own
        return lax.all_gather(own, REPLICA_AXIS, axis=self.axis or 0, tiled=True)

    def own(self, whole: jax.Array) -> jax.Array:
        """Returns this replica's slice of a sliced buffer, or of an array of as many numbers."""
        size, index = lax.axis_size(REPLICA_AXIS), lax.axis_index(REPLICA_AXIS)
        if self.axis is None:
            slices = sliceable(whole, size).reshape(size, -1)
            return lax.dynamic_index_in_dim(slices, index, keepdims=False)
        length = whole.shape[self.axis] // size
        return lax.dynamic_slice_in_dim(whole, index * length, length, self.axis)

    def unpack(self, own: jax.Array, starts: Sequence[jax.Array] | None = None) -> Values:
        """Returns the whole entries, given what one replica holds. Unread ones are dead code."""
        data = self.split(self.gathered(own), starts)
        return {entry.key: entry.typed(data[entry.key]) for entry in self.entries}

    def pack(self, values: Mapping[Key, Any]) -> jax.Array:
        """Undoes `unpack`."""
        whole = self.join(values)
        return self.own(whole) if self.placement is Placement.SLICED else whole

    def pieces(self, shard: Box) -> Iterator[ShardPiece]:
        """Yields what a box of the global array holds, but for padding."""
        lead, rest = shard[: len(self.lead)], shard[len(self.lead) :]
        if not self.is_flat:
            bounds = zip(rest, self.entries[0].shape, strict=True)
            real = (*lead, *(slice(min(s.start, n), min(s.stop, n)) for s, n in bounds))
            # The ellipsis keeps a scalar an array.
            yield ShardPiece(self.entries[0], real, (*whole_box(box_shape(real)), ...))
            return
        filled = 0
        for entry, offset in zip(self.entries, self.offsets, strict=False):
            start, stop = max(rest[0].start - offset, 0), min(rest[0].stop - offset, entry.size)
            for box in _boxes_of_range(entry.shape, start, stop):
                count = math.prod(box_shape(box))
                yield ShardPiece(entry, lead + box, (..., slice(filled, filled + count)))
                filled += count


@dataclasses.dataclass(frozen=True)
class WeightGroup:
    """Weights that lie in one buffer, with each kind of their optimizer state in another."""

    params: Buffer
    slots: tuple[tuple[str, Buffer], ...]

    @property
    def names(self) -> list[str]:
        return [entry.key.name for entry in self.params.entries]

    @property
    def sliced(self) -> Buffer | None:
        """A buffer of its optimizer state, if those are sliced. All are cut alike."""
        return next((b for _, b in self.slots if b.placement is Placement.SLICED), None)


def sliceable(array: jax.Array, replicas: int) -> jax.Array:
    """Returns the array flat, and padded so that the replicas divide it."""
    return jnp.pad(array.reshape(-1), (0, -array.size % replicas))


def _boxes_of_range(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """Yields the boxes that make up `array.ravel()[start:stop]`, in order."""
    if not shape:
        yield from [()] * (start < stop)
        return
    width = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, width)
        if not column and (rows := (stop - start) // width):
            yield (slice(row, row + rows), *whole_box(shape[1:]))
            start += rows * width
        else:
            end = min(width, stop - row * width)
            yield from ((slice(row, row + 1), *b) for b in _boxes_of_range(shape[1:], column, end))
            start = row * width + end
