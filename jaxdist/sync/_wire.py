"""The collectives that average one bucket."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.sync._axis import Axis

Send = Callable[[list[jax.Array]], list[jax.Array]]


def in_turn(sends: Sequence[Send], loads: Sequence[list[jax.Array]]) -> list[list[jax.Array]]:
    """Sends each load after the one before it. Else XLA starts them late, and in any order."""
    results: list[list[jax.Array]] = []
    for send, load in zip(sends, loads, strict=True):
        if results and load:
            load, results[-1] = lax.optimization_barrier((load, results[-1]))
        results.append(send(load))
    return results


def flatten(arrays: Sequence[jax.Array]) -> jax.Array:
    return lax.concatenate([array.reshape(-1) for array in arrays], 0)


def unflatten(flat: jax.Array, like: Sequence[Any]) -> list[jax.Array]:
    """Cuts the front of `flat` into arrays with the shapes of `like`."""
    arrays, start = [], 0
    for template in like:
        stop = start + math.prod(template.shape)
        arrays.append(lax.slice(flat, (start,), (stop,)).reshape(template.shape))
        start = stop
    return arrays


def widen(array: jax.Array) -> jax.Array:
    """Returns the array in a type of at least 32 bits, in which sums are safe."""
    return array.astype(jnp.float32) if array.dtype.itemsize < 4 else array


def cast(array: jax.Array, dtype: Any) -> jax.Array:
    """Gives a real floating array that type, if there is one."""
    is_cast = dtype is not None and jnp.issubdtype(array.dtype, jnp.floating)
    return array.astype(dtype) if is_cast else array


def on_flat(
    fn: Callable[[jax.Array], jax.Array], arrays: Sequence[jax.Array], uncopied: float
) -> list[jax.Array]:
    """Applies `fn` to arrays laid end to end, but to each of `uncopied` bytes or more by itself."""
    large = {i for i, array in enumerate(arrays) if array.nbytes >= uncopied}
    small = [i for i in range(len(arrays)) if i not in large]
    results: dict[int, jax.Array] = {}
    for places in filter(None, [small, *([i] for i in sorted(large))]):
        part = [arrays[i] for i in places]
        results.update(zip(places, unflatten(fn(flatten(part)), part), strict=True))
    return [results[i] for i in range(len(arrays))]


def mean(flat: jax.Array, axis: Axis, wide: bool) -> jax.Array:
    """Averages with one `psum`. If `wide`, the sum is divided in 32 bits or more."""
    if flat.dtype == jnp.float16:  # Its sum overflows easily.
        return axis.sum(flat / axis.size)
    total = axis.sum(flat)
    return (widen(total) if wide else total) / axis.size


def scattered(array: jax.Array, axis: Axis) -> jax.Array:
    """Sums an array over the replicas, and returns this one's part of the first axis."""
    return lax.psum_scatter(array, axis.name, tiled=True)


def scattered_by_hand(array: jax.Array, axis: Axis) -> jax.Array:
    """Does the same, with as many bytes: each replica is sent the others' parts, and adds them."""
    parts = widen(axis.all_to_all(array.reshape(axis.size, -1, *array.shape[1:])))
    return functools.reduce(jnp.add, jnp.unstack(parts)).astype(array.dtype)


def narrow_mean(
    parts: Sequence[Sequence[jax.Array]], dtypes: Sequence[Any], axis: Axis
) -> list[jax.Array]:
    """Averages each part, sent in its dtype but summed in 32 bits or more, with two messages.

    Each replica sums one slice and passes the result on. Values travel as raw bits, because
    XLA's CPU compiler would widen a collective of 16-bit floats.
    """
    size = axis.size

    def to_bits(values: jax.Array, dtype: Any) -> jax.Array:
        return values.astype(dtype).view(jnp.uint16)

    slices = []
    for part, dtype in zip(parts, dtypes, strict=True):
        flat = flatten(part)
        slices.append(to_bits(jnp.pad(flat, (0, -flat.size % size)).reshape(size, -1), dtype))
    widths = [piece.shape[1] for piece in slices]

    def from_bits(bits: jax.Array) -> list[jax.Array]:
        return [p.view(d) for p, d in zip(lax.split(bits, widths, 1), dtypes, strict=True)]

    received = from_bits(axis.all_to_all(lax.concatenate(slices, 1)))
    means = [to_bits(widen(piece).mean(axis=0), piece.dtype) for piece in received]
    results = from_bits(axis.gather(lax.concatenate(means, 0)))
    return [
        array
        for part, result in zip(parts, results, strict=True)
        for array in unflatten(result.reshape(-1).astype(part[0].dtype), part)
    ]


def touched_rows(array: jax.Array) -> jax.Array:
    return (array != 0).reshape(len(array), -1).any(axis=1)


def sparse_mean(array: jax.Array, max_rows: int, axis: Axis) -> jax.Array:
    """Averages an array with at most `max_rows` nonzero rows by sending just those rows."""
    table = array.reshape(len(array), -1)
    # Unused slots point past the end, where reads give zeros and writes are dropped.
    (index,) = jnp.nonzero(touched_rows(array), size=max_rows, fill_value=len(table))
    rows = table.at[index].get(mode="fill", fill_value=0)
    pairs = jnp.hstack([index.astype(jnp.int32)[:, None].view(jnp.uint16), rows.view(jnp.uint16)])
    everyone = axis.gather(pairs)
    indices = everyone[..., :2].view(jnp.int32)[..., 0]
    shares = widen(everyone[..., 2:].view(array.dtype)) / len(everyone)

    def add(total: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total.at[pair[0]].add(pair[1], mode="drop"), None

    # One replica at a time: a GPU adds repeated indices in any order, and replicas would drift.
    total, _ = lax.scan(add, jnp.zeros(table.shape, shares.dtype), (indices, shares))
    return total.astype(array.dtype).reshape(array.shape)
