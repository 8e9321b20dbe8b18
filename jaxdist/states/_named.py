"""A training state as global arrays by name."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist import placement
from jaxdist.placement import SPLIT, WHOLE
from jaxdist.states._buffers import Placement, Values
from jaxdist.states._from_parts import Request, from_parts
from jaxdist.states._layout import Layout
from jaxdist.states._state import TrainState, placed_buffers


def per_replica_names(state: TrainState) -> list[str]:
    """Returns the names in `to_named` that have a leading replica axis."""
    return [key.label for key in state._layout.keys(Placement.PER_REPLICA)]


def split_buffers(layout: Layout, buffers: Sequence[jax.Array]) -> Values:
    pairs = zip(layout.buffers, buffers, strict=True)
    return {key: array for buffer, stored in pairs for key, array in buffer.split(stored).items()}


@functools.lru_cache(maxsize=8)
def _copier(layout: Layout) -> Any:
    specs = dict.fromkeys(layout.entries, WHOLE)
    specs.update(dict.fromkeys(layout.keys(Placement.PER_REPLICA), SPLIT))
    specs.update({b.key: b.partition for b in layout.buffers if b.is_evenly_split})
    for key in layout.keys(Placement.SLICED):
        shape = layout.entries[key].shape
        specs[key] = SPLIT if shape and shape[0] % layout.mesh.size == 0 else WHOLE

    def copy(buffers: Sequence[jax.Array]) -> dict[str, jax.Array]:
        return {key.label: jnp.copy(x) for key, x in split_buffers(layout, buffers).items()}

    shardings = {key.label: layout.topology.sharding(spec) for key, spec in specs.items()}
    return placement.Call("copying the state", layout.mesh, copy, out_shardings=shardings)


def to_named(state: TrainState) -> dict[str, jax.Array]:
    """Returns a copy of every array by name, with keys as integers. Every process calls it."""
    return _copier(state._layout)(placed_buffers(state))


def from_named(template: TrainState, arrays: Mapping[str, np.ndarray]) -> TrainState:
    """Undoes `to_named`, for a state like `template`. Every process passes the whole arrays."""
    whole = {name: np.asarray(array) for name, array in arrays.items()}

    def read(requests: Sequence[Request]) -> None:
        for request in requests:
            request.out[...] = whole[request.name][request.box]

    return from_parts(template, whole, read, template._sizes).place()
