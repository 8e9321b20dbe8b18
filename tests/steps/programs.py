"""Seeded random array programs that run under NumPy and under JAX."""

import random

import jax.numpy as jnp
import numpy as np
from jax import lax


def along(x, axis, index):
    return x[(slice(None),) * axis + (index,)]


def positions(xp, x, axis):
    return xp.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1))


def running(xp, x, axis):
    def step(carry, row):
        return (carry / 2 + row,) * 2

    x = xp.moveaxis(x, axis, 0)
    if xp is jnp:
        return jnp.moveaxis(lax.scan(step, jnp.zeros_like(x[0]), x)[1], 0, axis)
    rows = [x[0]]
    for row in x[1:]:
        rows.append(step(rows[-1], row)[0])
    return np.stack(rows, axis)


def window(xp, x, axis):
    if xp is np:
        return np.maximum(along(x, axis, slice(1, None)), along(x, axis, slice(-1)))
    sizes = [1 + (i == axis) for i in range(x.ndim)]
    return lax.reduce_window(x, -np.inf, lax.max, sizes, [1] * x.ndim, "VALID")


def written(xp, x, axis, index):
    where = (slice(None),) * axis + (index,)
    if xp is jnp:
        return x.at[where].add(1.0)
    x = x.copy()
    np.add.at(x, where, 1.0)
    return x


def branch(xp, x):
    if xp is jnp:
        return lax.cond(x.ravel()[0] > 0, jnp.sin, jnp.cos, x)
    return np.sin(x) if x.ravel()[0] > 0 else np.cos(x)


def picks(x):
    return (x > 0).astype(np.int32)


# Each takes the array library, the array and two of its axes.
OPERATIONS = (
    lambda xp, x, a, b: xp.swapaxes(x, a, b),
    lambda xp, x, a, b: x.reshape(*x.shape[:a], -1, *x.shape[a + 2 :]),
    lambda xp, x, a, b: x.reshape(*x.shape[:a], 2, -1, *x.shape[a + 1 :]),
    lambda xp, x, a, b: x.reshape(*x.shape[:a], -1, 2, *x.shape[a + 1 :]),
    lambda xp, x, a, b: xp.sin(x.reshape(-1)).reshape(x.shape[::-1]),
    lambda xp, x, a, b: x.sum(a),
    lambda xp, x, a, b: x * x.mean(a, keepdims=True),
    lambda xp, x, a, b: x - x.max(a, keepdims=True),
    lambda xp, x, a, b: x + x.argmin(a, keepdims=True),
    lambda xp, x, a, b: xp.cumsum(x, a),
    lambda xp, x, a, b: xp.roll(x, 1, a),
    lambda xp, x, a, b: xp.flip(x, a),
    lambda xp, x, a, b: xp.sort(x, a),
    lambda xp, x, a, b: xp.concatenate([x, xp.sin(x)], a),
    lambda xp, x, a, b: xp.stack([x, xp.cos(x)], a),
    lambda xp, x, a, b: xp.subtract(*xp.split(x, 2, a)),
    lambda xp, x, a, b: xp.tile(x, [1 + (i == a) for i in range(x.ndim)]),
    lambda xp, x, a, b: xp.repeat(x, 2, a),
    lambda xp, x, a, b: along(x, a, slice(None, None, 2)),
    lambda xp, x, a, b: along(x, a, slice(x.shape[a] // 2, None)),
    lambda xp, x, a, b: x + along(x, a, slice(-1, None)),
    lambda xp, x, a, b: along(xp.pad(x, [(int(i == a), 0) for i in range(x.ndim)]), a, slice(-1)),
    lambda xp, x, a, b: xp.take_along_axis(x, picks(x), a),
    lambda xp, x, a, b: xp.take(x, xp.arange(x.shape[a]) // 2, a),
    lambda xp, x, a, b: x[xp.arange(len(x)), picks(x).reshape(len(x), -1)[:, 0]],
    lambda xp, x, a, b: x[picks(x).reshape(len(x), -1)[:, 0], xp.arange(len(x)) % x.shape[1]],
    lambda xp, x, a, b: xp.asarray([0.5, 2.0])[picks(x)] * x,
    lambda xp, x, a, b: x @ xp.swapaxes(x, -1, -2),
    lambda xp, x, a, b: xp.swapaxes(x, -1, -2) @ x @ xp.swapaxes(x, -1, -2),
    lambda xp, x, a, b: x + xp.swapaxes(x, a, b),
    lambda xp, x, a, b: x + positions(xp, x, a),
    lambda xp, x, a, b: x + positions(np, x, a) % 3,
    lambda xp, x, a, b: x / x.shape[a],
    lambda xp, x, a, b: x + xp.ones_like(x).sum(a, keepdims=True),
    lambda xp, x, a, b: x * 2 if x.shape[a] > 8 else x,
    lambda xp, x, a, b: xp.tril(x),
    lambda xp, x, a, b: xp.fft.fft(x, axis=a).real,
    lambda xp, x, a, b: running(xp, x, a),
    lambda xp, x, a, b: window(xp, x, a),
    lambda xp, x, a, b: written(xp, x, a, 1),
    lambda xp, x, a, b: written(xp, x, a, picks(x).ravel()[:1]),
    lambda xp, x, a, b: branch(xp, x),
)


def program(seed):
    """Returns `f(xp, x)`, which gives values for each row of `x`, or their mean, or raises."""

    def run(xp, x):
        rng, rows = random.Random(seed), len(x)
        for _ in range(rng.randint(1, 4)):
            x = rng.choice(OPERATIONS)(xp, x, rng.randrange(x.ndim), rng.randrange(x.ndim))
        return x.reshape(rows, -1) if seed % 3 else (x.mean() if seed % 2 else x.sum() / rows)

    return run
