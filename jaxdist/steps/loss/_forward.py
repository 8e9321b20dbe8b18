"""Wraps the loss: gathers sharded weights for it, and gives it an axis for its collectives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxdist import jaxprs
from jaxdist.data import map_rows
from jaxdist.states import Layout, axes_of, spec_of
from jaxdist.steps.loss._passes import Forward
from jaxdist.steps.loss._trace import Inputs, LossTrace, Outputs

# What a model does to a weight before it multiplies by it. To keep the result for the backward
# pass would be to keep the gathered weight.
_DONE_AGAIN = ("name", "sharding_constraint", "convert_element_type", "reshape", "transpose")


def on_whole_batch(layout: Layout, row_axes: tuple[str, ...], trace: LossTrace) -> Forward:
    fn: Forward = trace
    # A custom backward pass may use the axis although the forward pass does not.
    kinds = (eqn.primitive.name for eqn in jaxprs.all_equations(trace.jaxpr))
    if trace.uses_replica_axis or "custom_vjp_call" in kinds:
        fn = as_only_replica(fn, trace.axis_names)
    return _gathering(layout, trace, fn) if row_axes else fn


def on_own_rows(layout: Layout, trace: LossTrace) -> Forward:
    def run(inputs: Inputs) -> Outputs:
        return trace(inputs._replace(batch=map_rows(layout.topology.split_own_rows, inputs.batch)))

    return _gathering(layout, trace, run)


def as_only_replica(fn: Callable[..., Any], names: Sequence[str]) -> Callable[..., Any]:
    """Gives the replicas' axis the size 1, with which collectives yield one device's result."""

    def with_axis(fn: Callable[..., Any], name: str) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            stacked = jax.vmap(lambda: fn(*args), axis_name=name, axis_size=1)()
            return jax.tree.map(lambda x: x[0], stacked)

        return run

    return functools.reduce(with_axis, names, fn)


def _gathering(layout: Layout, trace: LossTrace, fn: Forward) -> Forward:
    """Gathers each weight where the loss uses it, and once more for the backward pass.

    Only the split over the batch's axes is undone. That over other axes is tensor parallelism.
    """
    if not (partitions := layout.split_weights):
        return fn
    sharding, batch_axes = layout.topology.sharding, layout.topology.batch_axes
    stacked = jaxprs.scanned_inputs(trace.jaxpr)  # XLA gathers these a layer at a time.
    place = {name: i for i, name in enumerate(sorted(trace.inputs.model))}

    def gathered(name: str, weight: jax.Array, partition: Any) -> jax.Array:
        # This constraint holds for the gradient too.
        weight = lax.with_sharding_constraint(weight, sharding(partition))
        axes = axes_of(partition, weight.ndim)
        rest = [tuple(axis for axis in names if axis not in batch_axes) for names in axes]
        if rest == axes or place[name] in stacked:
            return weight
        return checkpoint_name(
            lax.with_sharding_constraint(weight, sharding(spec_of(rest))), "gathered"
        )

    def run(inputs: Inputs) -> Outputs:
        weights = {n: gathered(n, inputs.model[n], spec) for n, spec in partitions.items()}
        return fn(inputs._replace(model=inputs.model | weights))

    return jax.checkpoint(run, policy=lambda primitive, *_, **__: primitive.name not in _DONE_AGAIN)
