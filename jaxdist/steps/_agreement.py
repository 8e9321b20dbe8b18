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
from jaxdist.steps._state import TrainState, placed_buffers
from jaxdist.steps.packing import MODEL, Layout, Packer
from jaxdist.sync import Exchange


def _fingerprint(array: jax.Array) -> jax.Array:
    data = raw(array).reshape(-1)
    words = data.view(jnp.uint32 if data.dtype.itemsize >= 4 else jnp.uint8).astype(jnp.uint32)
    # Mixing in the position keeps changes at two places from cancelling.
    words = (words ^ (words >> 15)) * (2 * jnp.arange(words.size, dtype=jnp.uint32) + 1)
    words = (words ^ (words >> 13)) * np.uint32(0x85EBCA6B)
    return (words ^ (words >> 16)).sum(dtype=jnp.uint32)


def _model_names(layout: Layout) -> list[str]:
    """Returns the model's arrays of which every device has a copy."""
    return [n for n in layout.entries if n.startswith(MODEL) and n not in layout.partitions]


@functools.lru_cache(maxsize=8)
def _fingerprinter(layout: Layout) -> placement.Call:
    def fingerprints(buffers: Sequence[jax.Array]) -> jax.Array:
        values = Packer(layout).unpack_all(buffers)
        own = jnp.array([_fingerprint(values[name]) for name in _model_names(layout)])
        return lax.all_gather(own, layout.mesh.axis_names)

    spmd = placement.on_replicas(fingerprints, layout.mesh, (layout.specs,), WHOLE)
    return placement.Call("comparing replicas", layout.mesh, spmd)


def differing(state: TrainState) -> dict[str, list[int]]:
    """Returns, for each array of the model, the replicas whose copy differs from the first's."""
    names = _model_names(state._layout)
    if not names or state._layout.mesh.size == 1:
        return {}
    prints = np.array(_fingerprinter(state._layout)(placed_buffers(state)))
    others = (np.flatnonzero(column != column[0]).tolist() for column in prints.T)
    return {name: replicas for name, replicas in zip(names, others, strict=True) if replicas}


@functools.lru_cache(maxsize=8)
def _averager(layout: Layout, names: tuple[str, ...]) -> tuple[placement.Call, list[int]]:
    chosen = set(names)
    touched = [i for i, b in enumerate(layout.buffers) if any(e.name in chosen for e in b.entries)]

    def average(buffers: Sequence[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
        packer = Packer(layout)
        values = packer.unpack_all(buffers)
        floating = {n: values[n] for n in names if jnp.issubdtype(values[n].dtype, jnp.inexact)}
        means, _ = Exchange(axis_name=REPLICA_AXIS, step=values["step"]).mean(floating)
        firsts = {n: first(values[n]) for n in names if n not in means}
        packed = packer.pack_all({**values, **means, **firsts})
        return jnp.zeros(()), [packed[i] for i in touched]

    out_specs = (WHOLE, [layout.specs[i] for i in touched])
    spmd = placement.on_replicas(average, layout.mesh, (layout.specs,), out_specs)
    return placement.Call("synchronize", layout.mesh, spmd), touched


def averaged(state: TrainState) -> TrainState:
    """Gives every replica the mean model. What is already equal is neither sent nor rounded."""
    layout, buffers = state._layout, list(placed_buffers(state))
    names = set(differing(state))
    if not names:
        return state
    if names & (trained := {MODEL + name for name in layout.trained}):
        names |= trained  # The same set every time, and so one compilation.
    call, touched = _averager(layout, tuple(name for name in layout.entries if name in names))
    for i, buffer in zip(touched, call(tuple(buffers))[1], strict=True):
        buffers[i] = buffer
    return TrainState(layout, buffers, state._step, state._checksum)
