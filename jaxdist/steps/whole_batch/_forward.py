"""Runs the loss on global arrays: with sharded weights, and with an axis for its collectives."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxdist import jaxprs
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.steps._loss_trace import Inputs, LossTrace, Outputs, Task
from jaxdist.steps._passes import Forward
from jaxdist.steps.packing import MODEL, axes_of, spec_of, under

# What a model does to a weight before it multiplies by it. To keep the result for the backward
# pass would be to keep the gathered weight.
_DONE_AGAIN = ("name", "sharding_constraint", "convert_element_type", "reshape", "transpose")


def forward(task: Task, trace: LossTrace) -> Forward:
    fn: Forward = trace
    # A custom backward pass may use the axis although the forward pass does not.
    is_custom = (
        eqn.primitive.name == "custom_vjp_call" for eqn in jaxprs.all_equations(trace.jaxpr)
    )
    if jaxprs.uses_axis(trace.jaxpr, REPLICA_AXIS) or any(is_custom):
        fn = as_only_replica(fn)
    is_split = under(MODEL, task.layout.partitions)
    return gathering(task, trace, fn) if is_split and task.row_axes else fn


def as_only_replica(fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Gives `REPLICA_AXIS` the size 1, with which collectives over it yield one device's result."""

    def run(inputs: Any) -> Any:
        stacked = jax.vmap(lambda: fn(inputs), axis_name=REPLICA_AXIS, axis_size=1)()
        return jax.tree.map(lambda x: x[0], stacked)

    return run


def gathering(task: Task, trace: LossTrace, fn: Forward) -> Forward:
    """Gathers each weight where the loss uses it, and once more for the backward pass.

    Only the split over the batch's axes is undone. That over other axes is tensor parallelism.
    """
    layout, batch_axes = task.layout, task.setup.batch_axes
    stacked = jaxprs.scanned_inputs(trace.jaxpr)  # XLA gathers these a layer at a time.
    place = {name: i for i, name in enumerate(sorted(trace.inputs.model))}

    def gathered(name: str, weight: jax.Array, partition: Any) -> jax.Array:
        # This constraint holds for the gradient too.
        weight = lax.with_sharding_constraint(weight, layout.sharding(partition))
        axes = axes_of(partition, weight.ndim)
        rest = [tuple(axis for axis in names if axis not in batch_axes) for names in axes]
        if rest == axes or place[name] in stacked:
            return weight
        whole = lax.with_sharding_constraint(weight, layout.sharding(spec_of(rest)))
        return checkpoint_name(whole, "gathered")

    def run(inputs: Inputs) -> Outputs:
        partitions = under(MODEL, layout.partitions).items()
        weights = {name: gathered(name, inputs.model[name], spec) for name, spec in partitions}
        return fn(inputs._replace(model=inputs.model | weights))

    if not task.training:
        return run
    return jax.checkpoint(run, policy=lambda primitive, *_, **__: primitive.name not in _DONE_AGAIN)
