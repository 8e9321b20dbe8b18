"""Builds the first training state, from rank 0's weights."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxdist import _names, cluster, placement
from jaxdist.placement import SPLIT, WHOLE, narrowed, raw
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.steps._setup import Setup
from jaxdist.steps._state import TrainState
from jaxdist.steps.packing import (
    MODEL,
    OPTIMIZER,
    Layout,
    Packer,
    plan_layout,
    seed_key,
    strategy_leaves,
    under,
)
from jaxdist.sync import assign_group_by_size


def initial_state(setup: Setup, model: Any, seed: int) -> TrainState:
    if all(hasattr(model, name) for name in ("params", "tx", "opt_state")):
        raise TypeError(
            "The model is a flax TrainState, whose optimizer state would be trained as weights. "
            "Pass {'params': state.params} here, and state.tx as the trainer's optimizer."
        )
    skeleton, arrays = _names.split(model)
    if skeleton.constants and not arrays:
        raise TypeError(
            f"The model, a {type(model).__name__}, holds no arrays. Pass an NNX module, the "
            "variables that a linen module's `init` returns, or a pytree of arrays."
        )
    for name, array in arrays.items():
        if isinstance(array, jax.ShapeDtypeStruct):
            raise TypeError(f"The weight {name!r} has a shape but no values. Initialize it first.")
        if not isinstance(array, jax.Array):
            arrays[name] = narrowed(f"The weight {name!r}", array)
    mesh = setup.replicas.mesh
    with placement.tracing_on(mesh, "planning the state"):
        specs = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in arrays.items()}
        layout = plan_layout(setup, skeleton, specs)

    given = {MODEL + name: raw(array) for name, array in arrays.items()}
    given["seed"] = raw(seed_key(seed))
    whole = layout.sharding(WHOLE)
    if mesh.is_multi_process:
        cluster.require_same("the trainer and model", _facts(setup, layout))
        first = _from_rank_zero({name: placement.fetch(a, mesh) for name, a in given.items()}, mesh)
        given = {name: placement.place(array, whole) for name, array in first.items()}
    else:
        given = jax.device_put(given, whole)

    def build(given: Mapping[str, jax.Array]) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        values = {name: layout.entries[name].typed(jnp.copy(a)) for name, a in given.items()}
        weights = under(MODEL, values)
        params = {name: weights[name] for name in layout.trained}
        values["step"] = jnp.zeros((), jnp.int32)
        optimizer_state = setup.optimizer.init(skeleton.param_tree(params))
        values.update(_names.named_leaves(optimizer_state, OPTIMIZER))
        values.update(strategy_leaves(setup.strategy.init(params)))
        return jnp.zeros(()), Packer(layout).pack_all(values)

    spmd = placement.on_replicas(build, mesh, WHOLE, (WHOLE, layout.specs))
    # The caller may change a NumPy weight as soon as this returns.
    _, buffers = jax.block_until_ready(placement.Call("init", mesh, spmd)(given))
    return TrainState(layout, buffers, 0)


def _facts(setup: Setup, layout: Layout) -> dict[str, str]:
    trained = {MODEL + name for name in layout.trained}
    return {
        "strategy": re.sub(" at 0x[0-9a-f]+", "", repr(setup.strategy)),  # Addresses differ.
        "micro_batches": str(setup.micro_batches),
        "shard_optimizer": str(setup.shard_optimizer),
        "replicas": str([device.id for device in setup.replicas.devices]),
        **{
            name: f"{entry.dtype}{list(entry.shape)}{', trained' * (name in trained)}"
            for name, entry in layout.entries.items()
        },
    }


def _from_rank_zero(arrays: Mapping[str, np.ndarray], mesh: Mesh) -> dict[str, np.ndarray]:
    """Sends the first replica's arrays to all, bit for bit, a bucket at a time."""
    names = list(arrays)
    data = [array.reshape(-1).view(np.uint8) for array in arrays.values()]

    def first(own: jax.Array) -> tuple[jax.Array, jax.Array]:
        is_first = jax.lax.axis_index(REPLICA_AXIS) == 0
        return jnp.zeros(()), jax.lax.psum(jnp.where(is_first, own[0], 0), REPLICA_AXIS)

    received = {}
    for bucket in assign_group_by_size(data, [False] * len(data)):
        flat = np.concatenate([data[i] for i in bucket])
        own = placement.place(
            np.broadcast_to(flat, (mesh.size, flat.size)), NamedSharding(mesh, SPLIT)
        )
        _, result = placement.Call("init", mesh, placement.on_replicas(first, mesh, SPLIT, WHOLE))(
            own
        )
        ends = np.cumsum([data[i].size for i in bucket])
        for i, piece in zip(bucket, np.split(np.array(result), ends), strict=False):
            received[names[i]] = piece.view(arrays[names[i]].dtype).reshape(arrays[names[i]].shape)
    return received
