"""Wraps the loss: gathers sharded weights for it, and gives it an axis for its collectives."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jaxdist import jaxprs
from jaxdist.data import map_rows
from jaxdist.placement import WHOLE
from jaxdist.states import Layout, axes_of, spec_of
from jaxdist.steps.loss._passes import Forward
from jaxdist.steps.loss._trace import Inputs, LossTrace, Outputs

# What a model does to a weight before it multiplies by it. To keep the result for the backward
# pass would be to keep the gathered weight.
_DONE_AGAIN = ("name", "sharding_constraint", "convert_element_type", "reshape", "transpose")


def on_whole_batch(
    layout: Layout, row_axes: tuple[str, ...], regathers: bool, trace: LossTrace
) -> Forward:
    return _gathering(layout, trace, regathers) if row_axes else trace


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


def _gathering(layout: Layout, trace: LossTrace, regathers: bool) -> Forward:
    """Gathers each weight for the loss and, if it `regathers`, once more for the backward pass.

    Only the split over the batch's axes is undone. That over other axes is tensor parallelism.
    """
    if not (partitions := layout.split_weights):
        return trace
    topology, stacked = layout.topology, jaxprs.scanned_inputs(trace.jaxpr)
    place = {name: i for i, name in enumerate(sorted(trace.inputs.model))}

    def split(weight: jax.Array, spec: PartitionSpec) -> jax.Array:
        return lax.with_sharding_constraint(weight, topology.sharding(spec))

    def rest(name: str) -> list[tuple[str, ...]]:
        axes = axes_of(partitions[name], trace.inputs.model[name].ndim)
        return [tuple(axis for axis in names if axis not in topology.batch_axes) for names in axes]

    def layer(name: str, weight: jax.Array) -> jax.Array:
        if weight.shape == trace.inputs.model[name].shape[1:]:
            return split(weight, spec_of(rest(name)[1:]))
        return weight if any(rest(name)) else split(weight, WHOLE)

    # Left to itself, XLA may keep a layer's weights split, and send far larger activations.
    layers = {place[n]: functools.partial(layer, n) for n in partitions if place[n] in stacked}
    fn = dataclasses.replace(trace, jaxpr=jaxprs.with_changed_slices(trace.jaxpr, layers))

    def gathered(name: str, weight: jax.Array) -> jax.Array:
        weight = split(weight, partitions[name])  # This holds for the gradient too.
        return weight if place[name] in stacked else split(weight, spec_of(rest(name)))

    def run(inputs: Inputs) -> Outputs:
        weights = {name: gathered(name, inputs.model[name]) for name in partitions}
        return fn(inputs._replace(model=inputs.model | weights))

    if not regathers:
        return run
    return jax.checkpoint(run, policy=lambda primitive, *_, **__: primitive.name not in _DONE_AGAIN)
