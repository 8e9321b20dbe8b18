"""Builds the first training state, and gives a state other weights."""

import dataclasses
import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist import _names, cluster, jaxprs, placement
from jaxdist.placement import WHOLE, raw
from jaxdist.steps._setup import Setup
from jaxdist.steps._sources import Source, given_buffers, on_host, source_of, without_addresses
from jaxdist.steps._state import TrainState, copied, live_buffers, one_copy
from jaxdist.steps.packing import (
    MODEL,
    OPTIMIZER,
    Buffer,
    Layout,
    Packer,
    Placement,
    carried_partitions,
    own_leaves,
    plan_layout,
    seed_key,
    strategy_leaves,
    under,
    weight_partition,
)


def initial_state(setup: Setup, model: Any, seed: int) -> TrainState:
    source = source_of(setup, model)
    with placement.tracing_on(None, "planning the state"):
        layout = plan_layout(setup, source.skeleton, source.specs, _partitions(setup, source))
    if setup.mesh.is_multi_process:
        cluster.require_same("the trainer and model", _facts(setup, layout, source))
    known = {
        MODEL + n: a for n, a in source.arrays.items() if not isinstance(a, jax.ShapeDtypeStruct)
    }
    known |= {"step": np.int32(0), "seed": seed_key(seed), **own_leaves(setup)}
    given = given_buffers(layout, known)
    built = [buffer for buffer in layout.buffers if buffer not in given]
    # Arrays that share a buffer with those that a function computes.
    loose = {
        e.name: on_host(layout, e.name, known[e.name])
        for b in built
        for e in b.entries
        if e.name in known
    }
    loose = dict(placement.broadcast(loose)) if loose and setup.mesh.is_multi_process else loose

    def state_of(params: dict[str, Any]) -> dict[str, Any]:
        ordered = {name: params[name] for name in layout.trained}
        optimizer_state = setup.optimizer.init(layout.skeleton.param_tree(ordered))
        named = _names.named_leaves(optimizer_state, OPTIMIZER)
        return named | strategy_leaves(setup.strategy.init(ordered))

    def build(stored: list[jax.Array], loose: Mapping[str, Any]) -> tuple[jax.Array, list[Any]]:
        packer = Packer(layout)
        values = {MODEL + name: array for name, array in source.make().items()}
        values |= {name: layout.entries[name].typed(array) for name, array in loose.items()}
        for buffer, array in zip(given, stored, strict=True):
            values |= packer.unpack(buffer, one_copy(layout, buffer, array))
        params = {name: jnp.copy(values[MODEL + name]) for name in layout.trained}
        jaxpr, shapes = jax.make_jaxpr(state_of, return_shape=True)(params)
        arrays = jaxprs.evaluate(jaxpr, jax.tree.leaves(params), jaxpr.jaxpr.outvars)
        values |= zip(sorted(shapes), arrays, strict=True)
        # To join hundreds of arrays of zeros takes long to compile.
        zeros = set(itertools.compress(sorted(shapes), jaxprs.zero_outputs(jaxpr)))
        blank = {b for b in built if b.is_flat and all(e.name in zeros for e in b.entries)}
        new = [_stored(layout, buffer, values) for buffer in built]
        new = [jnp.zeros_like(x) if b in blank else x for b, x in zip(built, new, strict=True)]
        checked = (*stored, *(None if b in blank else x for b, x in zip(built, new, strict=True)))
        return jnp.array([_has_finite_sum(array) for array in checked]), new

    shardings = (layout.sharding(WHOLE), [layout.sharding(buffer.spec) for buffer in built])
    call = placement.Call("init", setup.mesh, build, "sharded", out_shardings=shardings)
    is_finite, new = call(list(given.values()), loose)
    arrays = given | dict(zip(built, new, strict=True))
    suspects = [b for b, ok in zip(arrays, jax.device_get(is_finite), strict=True) if not ok]
    non_finite = frozenset(
        name
        for buffer in suspects
        for name, array in buffer.split(placement.fetch(arrays[buffer], setup.mesh)).items()
        if not np.isfinite(array).all()
    )
    buffers = [arrays[buffer] for buffer in layout.buffers]
    return TrainState(dataclasses.replace(layout, non_finite=non_finite), buffers, 0)


def with_model(setup: Setup, state: TrainState, model: Any) -> TrainState:
    layout, buffers = state._layout, live_buffers(state)
    source, expected = source_of(setup, model), under(MODEL, layout.abstract())
    found = source.specs
    for name in {**expected, **found}:
        old, new = (_described(specs.get(name)) for specs in (expected, found))
        if old != new:
            raise ValueError(
                f"{name!r} is {new} in this model, but {old} in the state. Pass a model like the "
                "one that `init` was given."
            )
    arrays = source.arrays | source.make()
    named = {MODEL + name: array for name, array in arrays.items()}
    given = given_buffers(layout, named | _anchors(setup, {n: arrays[n] for n in layout.trained}))
    pairs = zip(layout.buffers, buffers, strict=True)
    merged = [given[b] if b in given else copied(x) for b, x in pairs]
    return TrainState(layout, merged, state._step, state._checksum)


def _anchors(setup: Setup, params: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the strategy's own copies of the weights, which would pull the old ones back."""

    def leaves(params: Mapping[str, Any]) -> dict[str, Any]:
        return strategy_leaves(setup.strategy.init(dict(params)))

    specs = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in params.items()}
    jaxpr, shapes = jax.make_jaxpr(leaves, return_shape=True)(specs)
    outputs = zip(sorted(shapes), jaxpr.jaxpr.outvars, strict=True)
    source = jaxprs.origins(jaxpr)
    copies = [name for name, var in outputs if source(var) is not None]
    fresh = leaves(params) if copies else {}
    return {name: fresh[name] for name in copies}


def _described(spec: Any) -> str:
    return "missing" if spec is None else f"{spec.dtype}{list(spec.shape)}"


def _partitions(setup: Setup, source: Source) -> dict[str, Any]:
    carried = {}
    if setup.given_mesh is not None:
        carried = carried_partitions(source.skeleton, source.arrays)
    elif not setup.shard_weights:
        arrays = {n: a for n, a in source.arrays.items() if isinstance(a, jax.Array)}
        if split := [name for name, array in arrays.items() if not array.is_fully_replicated]:
            warnings.warn(
                f"{split[0]!r} is sharded, but every replica will hold all of it. To keep it "
                "sharded, give the trainer its mesh=, or shard_weights=True.",
                stacklevel=4,
            )
        return {}
    return {
        name: weight_partition(setup, name, spec, carried.get(name, WHOLE))
        for name, spec in source.specs.items()
    }


def _stored(layout: Layout, buffer: Buffer, values: Mapping[str, Any]) -> jax.Array:
    """Returns a buffer as a global array, in which all replicas are equal."""
    data = {e.name: raw(jnp.asarray(values[e.name])).astype(e.dtype) for e in buffer.entries}
    joined = buffer.join(data, layout.mesh.size)
    if buffer.placement is Placement.PER_REPLICA:
        return jnp.broadcast_to(joined, (layout.replicas, *joined.shape))
    return joined


def _has_finite_sum(array: jax.Array | None) -> Any:
    """A sum compiles sooner than a test of each number, and only a suspect needs that."""
    if array is None or not jnp.issubdtype(array.dtype, jnp.inexact):
        return True
    return jnp.isfinite(array.sum(dtype=jnp.float32 if array.dtype.itemsize < 4 else None))


def _facts(setup: Setup, layout: Layout, source: Source) -> dict[str, str]:
    trained = {MODEL + name for name in layout.trained}
    options = ("micro_batches", "shard_optimizer", "batch_view", "batch_axes", "compute_dtype")
    return {
        "strategy": without_addresses(repr(setup.strategy)),
        **{option: str(getattr(setup, option)) for option in options},
        "replicas": str(setup.mesh.device_ids.tolist()),
        "digest of the function that makes the model (its seed must be the same)": source.recipe,
        **{f"split of {name}": str(partition) for name, partition in layout.partitions.items()},
        **{
            name: f"{entry.dtype}{list(entry.shape)}{', trained' * (name in trained)}"
            for name, entry in layout.entries.items()
        },
    }
