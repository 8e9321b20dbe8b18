"""A step on sharded weights in which each replica gathers them once, and runs its own rows.

It spells out its collectives, so they can be put in order, and travel while the device computes.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.placement import WHOLE
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.states import Arrays, Buffer, in_field
from jaxdist.steps.loss import LossPass, training_start
from jaxdist.steps.programs._hooks import Hooks, backward_order
from jaxdist.steps.programs._shared import reduced
from jaxdist.steps.programs._step_plan import StepPlan
from jaxdist.steps.programs._whole import updated
from jaxdist.sync import StrategyState, in_turn

# XLA starts a collective only a few products ahead, so a larger one would be waited for.
_WEIGHTS_AT_ONCE = 2


def gathered_step(
    plan: StepPlan, buffers: Sequence[jax.Array], batch: Any, counts: jax.Array, guard: jax.Array
) -> Any:
    """XLA divides the update, as the state is divided."""
    gradients = plan.on_each_replica(
        functools.partial(_own_gradients, plan),
        plan.argument_specs(batch)[:3],
        (WHOLE, [buffer.partition for buffer in plan.scattered]),
    )
    result, parts = gradients(buffers, batch, counts)
    for buffer, part in zip(plan.scattered, parts, strict=True):
        result.grads.update(in_field("model", buffer.split(part)))
    return updated(plan, buffers, result, guard)


def _own_gradients(
    plan: StepPlan, buffers: Sequence[jax.Array], batch: Any, counts: jax.Array
) -> tuple[LossPass, list[jax.Array]]:
    """Returns what all replicas agree on, and this one's parts of the sharded gradients."""
    layout, stored = plan.layout, dict(zip(plan.layout.buffers, buffers, strict=True))
    whole = (b.unpack(x) for b, x in stored.items() if not b.partition)
    tree = layout.tree({key: array for values in whole for key, array in values.items()})
    tree = tree.with_weights(_gathered(plan, stored))
    own = plan.view.run(layout, training_start(layout, tree, plan.view.traces), batch, counts)
    mean, _ = reduced(plan, Hooks.plain(plan, tree.step), own, StrategyState())
    return mean.whole, [mean.parts[buffer] for buffer in plan.scattered]


def _gathered(plan: StepPlan, stored: dict[Buffer, jax.Array]) -> Arrays:
    """Returns the sharded weights whole, in the types that the loss takes, and in its order."""
    trace, layout = plan.view.traces[0], plan.layout
    split = {b.key.name: b for b in stored if b.partition and b.key.field == "model"}
    order = [name for name in backward_order(trace, layout.skeleton.names)[::-1] if name in split]
    turns = [order[i : i + _WEIGHTS_AT_ONCE] for i in range(0, len(order), _WEIGHTS_AT_ONCE)]

    def send(names: list[str], parts: list[jax.Array]) -> list[jax.Array]:
        pairs = zip(parts, (layout.split_axis(split[name]) or 0 for name in names), strict=True)
        return [lax.all_gather(x, REPLICA_AXIS, axis=axis, tiled=True) for x, axis in pairs]

    loads = [
        [jnp.astype(stored[split[n]], trace.inputs.model[n].dtype) for n in turn] for turn in turns
    ]
    results = in_turn([functools.partial(send, turn) for turn in turns], loads)
    pairs = zip(order, (x for result in results for x in result), strict=True)
    return {name: split[name].split(x)[split[name].key] for name, x in pairs}
