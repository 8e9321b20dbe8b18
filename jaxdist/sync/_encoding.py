"""Averages arrays in two rounds of bytes, whatever carries those from replica to replica.

A replica packs its arrays into one row of bytes for each replica. In the first round each gets its
row from all, and averages those. In the second round all get all the averaged rows.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# So many numbers of one array share a scale, which is a bfloat16.
BLOCK = 64
_LEVELS = {jnp.dtype(jnp.int8): 127, jnp.dtype(jnp.int4): 7}


def has_scales(wire_dtype: Any) -> bool:
    return wire_dtype is not None and wire_dtype in _LEVELS


class Received(NamedTuple):
    """What a replica has after the two rounds.

    Attributes:
        sent: Its own rows.
        means: The averaged rows of all replicas.
        lost: For each section with scales, what rounding took from the row that it averaged.
    """

    sent: Any
    means: Any
    lost: list[Any]


@dataclasses.dataclass(frozen=True)
class _Section:
    """The columns of the arrays that have one type and travel in one type.

    `encode` and `decode` take NumPy or JAX arrays, and work on the last axis.
    """

    members: tuple[int, ...]
    dtype: np.dtype
    wire: np.dtype
    width: int  # The numbers in a row.

    @property
    def nbytes(self) -> int:
        if has_scales(self.wire):
            return self.width * jnp.iinfo(self.wire).bits // 8 + 2 * self.width // BLOCK
        return self.width * self.wire.itemsize

    def encode(self, values: Any) -> Any:
        if not has_scales(self.wire):
            return values.astype(self.wire).view(np.uint8)
        xp, lead, top = values.__array_namespace__(), values.shape[:-1], _LEVELS[self.wire]
        blocks = values.astype(np.float32).reshape(*lead, -1, BLOCK)
        scales = (abs(blocks).max(axis=-1) / top).astype(jnp.bfloat16)
        divisors = xp.where(scales.astype(np.float32) > 0, scales.astype(np.float32), 1)
        levels = (xp.clip(xp.round(blocks / divisors[..., None]), -top, top) + top).astype(np.uint8)
        if self.wire == jnp.int4:
            levels = levels[..., : BLOCK // 2] | levels[..., BLOCK // 2 :] << 4
        return xp.concatenate([scales.view(np.uint8), levels.reshape(*lead, -1)], axis=-1)

    def decode(self, data: Any) -> Any:
        if not has_scales(self.wire):
            return data.view(self.wire).astype(self.dtype)
        xp, lead, count = data.__array_namespace__(), data.shape[:-1], self.width // BLOCK
        scales = data[..., : 2 * count].view(jnp.bfloat16).astype(np.float32)
        levels = data[..., 2 * count :].reshape(*lead, count, -1)
        if self.wire == jnp.int4:
            levels = xp.concatenate([levels & 15, levels >> 4], axis=-1)
        values = (levels.astype(np.float32) - _LEVELS[self.wire]) * scales[..., None]
        return values.reshape(*lead, -1).astype(self.dtype)


def _room(shape: tuple[int, ...], wire: np.dtype) -> int:
    """Each array fills whole blocks, so that small numbers share no scale with another's large."""
    size = math.prod(shape)
    return size + -size % BLOCK if has_scales(wire) else size


@dataclasses.dataclass(frozen=True)
class Encoding:
    """Where each of some arrays lies in the rows of bytes."""

    shapes: tuple[tuple[int, ...], ...]
    sections: tuple[_Section, ...]
    replicas: int

    @classmethod
    def of(cls, arrays: Sequence[Any], wire_dtypes: Sequence[Any], replicas: int) -> "Encoding":
        """Takes arrays of 32 bits or more that are not empty, each with a wire type or None."""
        alike: dict[tuple[np.dtype, np.dtype], list[int]] = {}
        for i, (array, wire) in enumerate(zip(arrays, wire_dtypes, strict=True)):
            narrows = wire is not None and jnp.issubdtype(array.dtype, jnp.floating)
            alike.setdefault((array.dtype, wire if narrows else array.dtype), []).append(i)
        sections = []
        for (dtype, wire), members in alike.items():
            total = sum(_room(arrays[i].shape, wire) for i in members)
            width = _room((-(-total // replicas),), wire)
            sections.append(_Section(tuple(members), dtype, wire, width))
        return cls(tuple(array.shape for array in arrays), tuple(sections), replicas)

    def pack(self, arrays: Sequence[jax.Array]) -> jax.Array:
        """Returns a row of bytes for each replica."""

        def rows(section: _Section) -> jax.Array:
            flat = [arrays[i].reshape(-1) for i in section.members]
            flat = [jnp.pad(x, (0, _room(x.shape, section.wire) - x.size)) for x in flat]
            joined = jax.lax.concatenate(flat, 0)
            padded = jnp.pad(joined, (0, self.replicas * section.width - joined.size))
            return section.encode(padded.reshape(self.replicas, -1))

        return jnp.concatenate([rows(section) for section in self.sections], axis=1)

    def average(self, received: Any) -> tuple[Any, list[Any]]:
        """Returns the mean of the rows as a row, and `Received.lost`. NumPy arrays work too."""
        row, lost = [], []
        for section, data in self._cut(received):
            mean = section.decode(data).mean(axis=0)
            row.append(section.encode(mean))
            if has_scales(section.wire):
                lost.append(mean - section.decode(row[-1]))
        return received.__array_namespace__().concatenate(row), lost

    def means(self, got: Received) -> list[jax.Array]:
        found = self._arrays([(s, s.decode(data)) for s, data in self._cut(got.means)])
        return [found[i] for i in range(len(self.shapes))]

    def counted(self, got: Received, replica: jax.Array) -> dict[int, jax.Array]:
        """Returns, by place, this replica's arrays with scales as they entered the means."""
        scaled = [pair for pair in self._cut(got.sent) if has_scales(pair[0].wire)]
        is_own = (jnp.arange(self.replicas) == replica)[:, None]
        return self._arrays(
            [
                (section, section.decode(data) - jnp.where(is_own, self.replicas * lost[None], 0))
                for (section, data), lost in zip(scaled, got.lost, strict=True)
            ]
        )

    @functools.cached_property
    def _starts(self) -> list[int]:
        return np.cumsum([0, *(section.nbytes for section in self.sections)]).tolist()

    def _cut(self, rows: Any) -> list[tuple[_Section, Any]]:
        pairs = zip(self.sections, self._starts, strict=False)
        return [(section, rows[:, start : start + section.nbytes]) for section, start in pairs]

    def _arrays(self, sections: Sequence[tuple[_Section, jax.Array]]) -> dict[int, jax.Array]:
        arrays = {}
        for section, rows in sections:
            flat, start = rows.reshape(-1), 0
            for i in section.members:
                arrays[i] = flat[start : start + math.prod(self.shapes[i])].reshape(self.shapes[i])
                start += _room(self.shapes[i], section.wire)
        return arrays
