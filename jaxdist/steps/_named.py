"""A training state as global arrays by name."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist import placement
from jaxdist.placement import SPLIT, WHOLE
from jaxdist.steps._from_parts import Request, from_parts
from jaxdist.steps._state import TrainState, placed_buffers
from jaxdist.steps.packing import Layout, Placement


def per_replica_names(state: TrainState) -> list[str]:
    """Returns the names in `to_named` that have a leading replica axis."""
    return state._layout.names(Placement.PER_REPLICA)


def split_buffers(layout: Layout, buffers: Sequence[jax.Array]) -> dict[str, jax.Array]:
    pairs = zip(layout.buffers, buffers, strict=True)
    return {name: array for buffer, stored in pairs for name, array in buffer.split(stored).items()}


@functools.lru_cache(maxsize=8)
def _copier(layout: Layout) -> Any:
    specs = dict.fromkeys(layout.entries, WHOLE)
    specs.update(dict.fromkeys(layout.names(Placement.PER_REPLICA), SPLIT))
    specs.update({b.entries[0].name: b.partition for b in layout.buffers if b.is_evenly_split})
    for name in layout.names(Placement.SHARDED):
        shape = layout.entries[name].shape
        specs[name] = SPLIT if shape and shape[0] % layout.mesh.size == 0 else WHOLE

    def copy(buffers: Sequence[jax.Array]) -> dict[str, jax.Array]:
        return jax.tree.map(jnp.copy, split_buffers(layout, buffers))

    shardings = {name: layout.sharding(spec) for name, spec in specs.items()}
    return placement.Call("copying the state", layout.mesh, copy, out_shardings=shardings)


def to_named(state: TrainState) -> dict[str, jax.Array]:
    """Returns a copy of every array by name, with keys as integers. Every process calls it."""
    return _copier(state._layout)(placed_buffers(state))


def from_named(template: TrainState, arrays: Mapping[str, np.ndarray]) -> TrainState:
    """Undoes `to_named`, for a state like `template`. Every process passes the whole arrays."""
    whole = {name: np.asarray(array) for name, array in arrays.items()}

    def read(requests: Sequence[Request]) -> None:
        for name, box, out in requests:
            out[...] = whole[name][box]

    return from_parts(template, whole, read).place()
