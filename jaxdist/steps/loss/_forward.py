"""Wraps the loss: gathers sharded weights for it, and gives it an axis for its collectives."""

import dataclasses
import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jaxdist import jaxprs
from jaxdist.data import map_rows
from jaxdist.placement import WHOLE
from jaxdist.states import Arrays, Layout, axes_of, spec_of
from jaxdist.steps.loss._passes import Forward
from jaxdist.steps.loss._trace import Inputs, LossTrace, Outputs, cast_like

# What a model does to a weight before it multiplies by it. To keep the result for the backward
# pass would be to keep the gathered weight.
_DONE_AGAIN = ("name", "sharding_constraint", "convert_element_type", "reshape", "transpose")


def on_whole_batch(
    layout: Layout,
    row_axes: tuple[str, ...],
    regathers: bool,
    held: Container[str],
    trace: LossTrace,
) -> Forward:
    return _gathering(layout, trace, regathers, held) if row_axes else trace


def may_use_axis(trace: LossTrace) -> bool:
    """A custom backward pass may use the replicas' axis although the forward pass does not."""
    kinds = (eqn.primitive.name for eqn in jaxprs.all_equations(trace.jaxpr))
    return trace.uses_replica_axis or "custom_vjp_call" in kinds


def on_own_rows(layout: Layout, trace: LossTrace) -> Forward:
    if layout.topology.width == 1:  # A replica of one device has its weights whole.
        return trace
    fn, split = _gathering(layout, trace, regathers=True), layout.topology.split_own_rows
    return lambda inputs: fn(inputs._replace(batch=map_rows(split, inputs.batch)))


def as_only_replica(fn: Callable[..., Any], names: Sequence[str]) -> Callable[..., Any]:
    """Gives the replicas' axis the size 1, with which collectives yield one device's result."""

    def with_axis(fn: Callable[..., Any], name: str) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            stacked = jax.vmap(lambda: fn(*args), axis_name=name, axis_size=1)()
            return jax.tree.map(lambda x: x[0], stacked)

        return run

    return functools.reduce(with_axis, names, fn)


def gathered_ahead(layout: Layout, trace: LossTrace, model: Arrays) -> Arrays:
    """Gathers the sharded weights, in the loss's types, but for those that a scan cuts up."""
    stacked = _stacked(trace)
    names = [name for name in layout.split_weights if name not in stacked]
    return {
        name: _gathered(layout, name, x)
        for name, x in cast_like({name: model[name] for name in names}, trace.inputs.model).items()
    }


def as_stored(layout: Layout, name: str, array: jax.Array) -> jax.Array:
    """Splits the gradient of such a weight as the weight is split, and gives it the stored type."""
    whole = _split(layout, array, spec_of(_tensor_axes(layout, name)))  # Or XLA splits it earlier.
    own = _split(layout, whole, layout.split_weights[name])
    return own.astype(layout.abstract.model[name].dtype)


def _gathering(
    layout: Layout, trace: LossTrace, regathers: bool, held: Container[str] = ()
) -> Forward:
    """Gathers each weight for the loss and, if it `regathers`, once more for the backward pass."""
    if not (names := layout.split_weights):
        return trace
    stacked = _stacked(trace)

    def layer(name: str, weight: jax.Array) -> jax.Array:
        rest = _tensor_axes(layout, name)
        if weight.shape == trace.inputs.model[name].shape[1:]:
            return _split(layout, weight, spec_of(rest[1:]))
        return weight if any(rest) else _split(layout, weight, WHOLE)

    # Left to itself, XLA may keep a layer's weights split, and send far larger activations.
    steered = () if layout.topology.platform.leaves_weights_split else names
    layers = {stacked[name]: functools.partial(layer, name) for name in steered if name in stacked}
    jaxpr = jaxprs.with_changed_slices(trace.jaxpr, layers, _is_kept if regathers else None)
    jaxpr = jaxprs.with_sealed_checkpoints(jaxpr, _is_kept) if regathers else jaxpr
    fn = dataclasses.replace(trace, jaxpr=jaxpr)

    def ready(name: str, weight: jax.Array) -> jax.Array:
        if name in held:  # Its gradient stays whole too, until the last micro-batch.
            return _split(layout, weight, spec_of(_tensor_axes(layout, name)))
        if name in stacked:
            return _split(layout, weight, layout.split_weights[name])
        return _gathered(layout, name, weight)

    def run(inputs: Inputs) -> Outputs:
        weights = {name: ready(name, inputs.model[name]) for name in names}
        return fn(inputs._replace(model=inputs.model | weights))

    return jax.checkpoint(run, policy=_is_kept) if regathers else run


def _is_kept(primitive: Any, *_: Any, **__: Any) -> bool:
    return primitive.name not in _DONE_AGAIN


def _stacked(trace: LossTrace) -> dict[str, int]:
    """Returns the weights that a scan takes a layer at a time, with their place in the inputs."""
    places = jaxprs.scanned_inputs(trace.jaxpr)
    return {name: i for i, name in enumerate(sorted(trace.inputs.model)) if i in places}


def _gathered(layout: Layout, name: str, weight: jax.Array) -> jax.Array:
    weight = _split(layout, weight, layout.split_weights[name])  # This holds for the gradient too.
    return _split(layout, weight, spec_of(_tensor_axes(layout, name)))


def _tensor_axes(layout: Layout, name: str) -> list[tuple[str, ...]]:
    """Only a weight's split over the batch's axes is undone. The rest is tensor parallelism."""
    axes = axes_of(layout.split_weights[name], layout.abstract.model[name].ndim)
    return [tuple(a for a in names if a not in layout.topology.batch_axes) for names in axes]


def _split(layout: Layout, array: jax.Array, spec: PartitionSpec) -> jax.Array:
    return lax.with_sharding_constraint(array, layout.topology.sharding(spec))
