"""A training state as global arrays by name, which is how checkpoints see it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist import placement
from jaxdist.placement import SPLIT, WHOLE
from jaxdist.steps._state import TrainState, live_buffers, mean_of_replicas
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
    for name in layout.names(Placement.SHARDED):
        shape = layout.entries[name].shape
        specs[name] = SPLIT if shape and shape[0] % layout.mesh.size == 0 else WHOLE

    def copy(buffers: Sequence[jax.Array]) -> dict[str, jax.Array]:
        return jax.tree.map(jnp.copy, split_buffers(layout, buffers))

    shardings = {name: layout.sharding(spec) for name, spec in specs.items()}
    return placement.Call("copying the state", layout.mesh, copy, out_shardings=shardings)


def to_named(state: TrainState) -> dict[str, jax.Array]:
    """Returns a copy of every array by name, with keys as integers. Every process calls it."""
    return _copier(state._layout)(live_buffers(state))


def from_named(template: TrainState, arrays: Mapping[str, np.ndarray]) -> TrainState:
    """Undoes `to_named`, for a state like `template`. Every process passes the whole arrays.

    If the number of replicas differs, each replica starts from the mean of the stored ones.
    """
    layout, size = template._layout, template._layout.mesh.size
    own = set(per_replica_names(template))
    problems = [f"{name!r} is not in this state" for name in arrays if name not in layout.entries]
    fitted = {}
    for name, entry in layout.entries.items():
        if name not in arrays:
            problems.append(f"{name!r} is missing")
            continue
        array = np.asarray(arrays[name])
        lead = (array.shape[:1] or (size,)) if name in own else ()
        if (array.shape, array.dtype) != ((*lead, *entry.shape), entry.dtype):
            problems.append(
                f"{name!r} is {array.dtype}{list(array.shape)}, not "
                f"{entry.dtype}{list(entry.shape)}{' for each replica' if lead else ''}"
            )
        elif lead and lead != (size,):
            array = np.broadcast_to(mean_of_replicas(array), (size, *entry.shape))
        fitted[name] = array
    if problems:
        more = f" (and {len(problems) - 5} more)" if len(problems) > 5 else ""
        raise ValueError(
            f"The stored arrays do not fit this state: {'; '.join(problems[:5])}{more}. Use the "
            "model, optimizer and strategy that they were saved with."
        )
    buffers = [
        placement.place(buffer.join(fitted, size, np), layout.sharding(buffer.spec))
        for buffer in layout.buffers
    ]
    return TrainState(layout, buffers, int(fitted["step"]))
