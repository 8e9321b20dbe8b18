"""Finds where replicas hold different weights, and makes them equal."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdist import placement
from jaxdist.placement import WHOLE, raw
from jaxdist.replicas import REPLICA_AXIS, first
from jaxdist.states._buffers import Key, Placement
from jaxdist.states._layout import Layout
from jaxdist.states._state import TrainState, placed_buffers
from jaxdist.sync import SENT, Exchange


def _fingerprint(array: jax.Array) -> jax.Array:
    data = raw(array).reshape(-1)
    words = data.view(jnp.uint32 if data.dtype.itemsize >= 4 else jnp.uint8).astype(jnp.uint32)
    # Mixing in the position keeps changes at two places from cancelling.
    words = (words ^ (words >> 15)) * (2 * jnp.arange(words.size, dtype=jnp.uint32) + 1)
    words = (words ^ (words >> 13)) * np.uint32(0x85EBCA6B)
    return (words ^ (words >> 16)).sum(dtype=jnp.uint32)


def _model_names(layout: Layout) -> list[str]:
    """Returns the model's arrays of which every replica has a copy."""
    split = set(layout.keys(Placement.PARTITIONED))
    return [name for name in layout.abstract.model if Key("model", name) not in split]


@functools.lru_cache(maxsize=8)
def _fingerprinter(layout: Layout) -> placement.Call:
    def fingerprints(buffers: Sequence[jax.Array]) -> jax.Array:
        values = layout.unpack(buffers).model
        own = jnp.array([_fingerprint(values[name]) for name in _model_names(layout)])
        return lax.all_gather(own, layout.mesh.axis_names)

    spmd = placement.on_replicas(fingerprints, layout.mesh, (layout.specs,), WHOLE)
    return placement.Call("comparing replicas", layout.mesh, spmd)


def differing(state: TrainState) -> dict[str, list[int]]:
    """Returns, for each array of the model, the replicas whose copy differs from the first's."""
    layout, names = state._layout, _model_names(state._layout)
    if not names or layout.replicas == 1:
        return {}
    prints = np.array(_fingerprinter(layout)(placed_buffers(state)))
    prints = prints.reshape(layout.replicas, -1, len(names))  # A replica may have several devices.
    others = (np.flatnonzero(column).tolist() for column in (prints != prints[0]).any(axis=1).T)
    return {name: replicas for name, replicas in zip(names, others, strict=True) if replicas}


@functools.lru_cache(maxsize=8)
def _averager(layout: Layout, touched: tuple[int, ...]) -> placement.Call:
    def average(buffers: Sequence[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
        named = {str(i): x for i, x in enumerate(buffers)}
        floating = {i: x for i, x in named.items() if jnp.issubdtype(x.dtype, jnp.inexact)}
        means, _ = Exchange(axis_name=REPLICA_AXIS, step=jnp.int32(0)).mean(floating)
        return jnp.zeros(()), [means[i] if i in means else first(x) for i, x in named.items()]

    specs = [layout.specs[i] for i in touched]
    spmd = placement.on_replicas(average, layout.mesh, (specs,), (WHOLE, specs))
    return placement.Call("synchronize", layout.mesh, spmd)


def averaged(state: TrainState, for_training: bool = False) -> TrainState:
    """Gives every replica the mean model. What is already equal is neither sent nor rounded.

    With `for_training` it also averages the weights that a delayed sync has noted. Its arrival
    would otherwise drive the replicas apart again by their differences.
    """
    layout, buffers = state._layout, list(placed_buffers(state))
    names = set(differing(state))
    if not names:
        return state
    keys = {Key("model", name) for name in names}
    if names & set(layout.trained):  # The same set every time, and so one compilation.
        keys |= {Key("model", name) for name in layout.trained}
        keys |= {Key("strategy", f"per_replica.{SENT}.{n}") for n in layout.trained if for_training}
    touched = [i for i, b in enumerate(layout.buffers) if any(e.key in keys for e in b.entries)]
    _, means = _averager(layout, tuple(touched))([buffers[i] for i in touched])
    for i, buffer in zip(touched, means, strict=True):
        buffers[i] = buffer
    return state._holding(buffers)
