"""Builds the first training state, and gives a state other weights."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist import _names, cluster, jaxprs, placement, targets
from jaxdist.options import Options
from jaxdist.placement import WHOLE
from jaxdist.states._buffers import Key, Values, keyed
from jaxdist.states._layout import FIRST_VALUES, Layout, strategy_values
from jaxdist.states._plan import plan_layout, seed_key, weight_partitions
from jaxdist.states._sources import (
    GivenModel,
    given_buffers,
    given_model,
    on_host,
    without_addresses,
)
from jaxdist.states._state import TrainState, copied, live_buffers
from jaxdist.sync import Strategy


def planned_layout(options: Options, model: Any) -> Layout:
    """Returns the layout that `initial_state` gives to a model. It needs only shapes."""
    return _layout_of(options, given_model(model, options.user_mesh, needs_values=False))


def _layout_of(options: Options, given: GivenModel) -> Layout:
    with placement.tracing_on(None, "planning the state"):
        partitions = weight_partitions(options, given.skeleton, given.arrays, given.specs)
        return plan_layout(options, given.skeleton, given.specs, partitions)


def initial_state(options: Options, model: Any, seed: int) -> TrainState:
    if targets.is_target(options.replicas.devices[0]):
        raise ValueError(
            "Target devices cannot hold a state or run a step. Give the model to `explain` in "
            "place of a state, or make the trainer with real devices."
        )
    source = given_model(model, options.user_mesh)
    layout = _layout_of(options, source)
    if options.mesh is None and not options.shard_weights:
        _warn_if_sharded(source.arrays)
    if layout.mesh.is_multi_process:
        cluster.require_same("the trainer and model", _facts(options, layout, source))
    arrays = {n: a for n, a in source.arrays.items() if not isinstance(a, jax.ShapeDtypeStruct)}
    known = keyed("model", arrays) | {Key("step"): np.int32(0), Key("seed"): seed_key(seed)}
    known |= {key: np.array(first, np.float32) for key, first in FIRST_VALUES.items()}
    given = given_buffers(layout, known)
    built = [buffer for buffer in layout.buffers if buffer not in given]
    # Arrays that share a buffer with those that a function computes.
    loose = on_host(
        layout, {e.key: known[e.key] for b in built for e in b.entries if e.key in known}
    )

    def state_of(params: dict[str, Any]) -> Values:
        ordered = {name: params[name] for name in layout.trained}
        optimizer = keyed("optimizer", _names.named_leaves(layout.update.init(ordered)))
        return optimizer | strategy_values(options.strategy.init(ordered))

    def build(stored: list[jax.Array], loose: Values) -> tuple[jax.Array, list[Any]]:
        values = keyed("model", source.make())
        values |= {key: layout.entries[key].typed(array) for key, array in loose.items()}
        for buffer, array in zip(given, stored, strict=True):
            values |= buffer.unpack(layout.one_copy(buffer, array))
        types = layout.abstract.model
        params = {n: jnp.array(values[Key("model", n)], types[n].dtype) for n in layout.trained}
        jaxpr, shapes = jax.make_jaxpr(state_of, return_shape=True)(params)
        arrays = jaxprs.evaluate(jaxpr, jax.tree.leaves(params), jaxpr.jaxpr.outvars)
        values |= zip(sorted(shapes), arrays, strict=True)
        # To join hundreds of arrays of zeros takes long to compile.
        zeros = set(itertools.compress(sorted(shapes), jaxprs.zero_outputs(jaxpr)))
        filled = {
            b: b.join_global(values) for b in built if not zeros >= {e.key for e in b.entries}
        }
        new = [filled[b] if b in filled else jnp.zeros(b.shape, b.dtype) for b in built]
        return jnp.array([_has_finite_sum(x) for x in (*stored, *map(filled.get, built))]), new

    sharding = layout.topology.sharding
    shardings = (sharding(WHOLE), [sharding(buffer.spec) for buffer in built])
    call = placement.Call("init", layout.mesh, build, "sharded", out_shardings=shardings)
    is_finite, new = call(list(given.values()), loose)
    buffers = given | dict(zip(built, new, strict=True))
    suspects = [b for b, ok in zip(buffers, jax.device_get(is_finite), strict=True) if not ok]
    non_finite = frozenset(
        key.label
        for buffer in suspects
        for key, array in buffer.split(placement.fetch(buffers[buffer], layout.mesh)).items()
        if not np.isfinite(array).all()
    )
    layout = dataclasses.replace(layout, non_finite=non_finite)
    return TrainState(layout, [buffers[buffer] for buffer in layout.buffers], 0, {})


def with_model(options: Options, state: TrainState, model: Any) -> TrainState:
    buffers, layout = live_buffers(state), state._layout
    source = given_model(model, options.user_mesh)
    expected, found = layout.given_model, source.specs
    for name in {**expected, **found}:
        old, new = (_described(specs.get(name)) for specs in (expected, found))
        if old != new:
            raise ValueError(
                f"{name!r} is {new} in this model, but {old} in the state. Pass a model like the "
                "one that `init` was given."
            )
    arrays = source.arrays | source.make()
    anchors = _anchors(options.strategy, {name: arrays[name] for name in layout.trained})
    given = given_buffers(layout, keyed("model", arrays) | anchors)
    merged = []
    for buffer, stored in zip(layout.buffers, buffers, strict=True):
        if (dtype := layout.given_dtype(buffer)) != buffer.dtype:
            keep = _keeping_digits(layout.mesh, buffer.spec, buffer.shape, dtype, stored.sharding)
            merged.append(keep(stored, given[buffer])[1])
        else:
            merged.append(given[buffer] if buffer in given else copied(stored))
    return state._holding(merged)


@functools.lru_cache(maxsize=256)
def _keeping_digits(mesh: Any, spec: Any, shape: Any, dtype: Any, *_: Any) -> placement.Call:
    """Keeps the float32 copy of each number that is the same in the type that it was given in."""

    def keep(old: jax.Array, new: jax.Array) -> tuple[jax.Array, jax.Array]:
        # XLA may leave out a rounding whose result is only compared as a number.
        first, second = (x.astype(dtype).view(jnp.uint16) for x in (old, new))
        return jnp.zeros(()), jnp.where(first == second, old, new)

    shardings = tuple(jax.sharding.NamedSharding(mesh, part) for part in (WHOLE, spec))
    return placement.Call("with_model", mesh, keep, out_shardings=shardings)


def _anchors(strategy: Strategy, params: Mapping[str, Any]) -> Values:
    """Returns the strategy's own copies of the weights, which would pull the old ones back."""

    def leaves(params: Mapping[str, Any]) -> Values:
        return strategy_values(strategy.init(dict(params)))

    specs = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in params.items()}
    jaxpr, shapes = jax.make_jaxpr(leaves, return_shape=True)(specs)
    copies = list(itertools.compress(sorted(shapes), jaxprs.output_origins(jaxpr)))
    fresh = leaves(params) if copies else {}
    return {key: fresh[key] for key in copies}


def _described(spec: Any) -> str:
    return "missing" if spec is None else f"{spec.dtype}{list(spec.shape)}"


def _warn_if_sharded(arrays: Mapping[str, Any]) -> None:
    placed = {name: a for name, a in arrays.items() if isinstance(a, jax.Array)}
    if split := [name for name, array in placed.items() if not array.is_fully_replicated]:
        warnings.warn(
            f"{split[0]!r} is sharded, but every replica will hold all of it. To keep it "
            "sharded, give the trainer its mesh=, or shard_weights=True.",
            stacklevel=4,
        )


def _has_finite_sum(array: jax.Array | None) -> Any:
    """A sum compiles sooner than a test of each number, and only a suspect needs that."""
    if array is None or not jnp.issubdtype(array.dtype, jnp.inexact):
        return True
    return jnp.isfinite(array.sum(dtype=jnp.float32 if array.dtype.itemsize < 4 else None))


def _facts(options: Options, layout: Layout, source: GivenModel) -> dict[str, str]:
    trained = {Key("model", name) for name in layout.trained}
    names = ("micro_batches", "shard_optimizer", "batch_view", "compute_dtype", "axis_name")
    return {
        "strategy": without_addresses(repr(options.strategy)),
        **{name: str(getattr(options, name)) for name in names},
        "batch_axes": str(layout.topology.batch_axes),
        "replicas": str(layout.mesh.device_ids.tolist()),
        "digest of the function that makes the model (its seed must be the same)": source.recipe,
        **{f"split of {key.label}": str(spec) for key, spec in layout.partitions.items()},
        **{
            key.label: f"{_described(entry)}{', trained' * (key in trained)}"
            for key, entry in layout.entries.items()
        },
    }
