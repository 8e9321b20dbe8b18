"""Sums the loss and the metrics over a batch, and changes nothing."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxdist.losses import Sums
from jaxdist.placement import WHOLE
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.steps.loss import evaluation_start
from jaxdist.steps.programs._step_plan import StepPlan

Buffers = Sequence[jax.Array]


def evaluate_whole(plan: StepPlan, buffers: Buffers, batch: Any, places: Any, number: Any) -> Sums:
    start = evaluation_start(plan.layout, plan.layout.unpack_model(buffers), number)
    return plan.view.run(plan.layout, start, batch, places).sums


def evaluate_own_rows(plan: StepPlan, buffers: Buffers, batch: Any, *rest: Any) -> Sums:
    def evaluate(buffers: Buffers, batch: Any, counts: jax.Array, number: jax.Array) -> Sums:
        start = evaluation_start(plan.layout, plan.layout.unpack(buffers), number)
        flat, unravel = ravel_pytree(plan.view.run(plan.layout, start, batch, counts).sums)
        return unravel(lax.psum(flat, REPLICA_AXIS))

    return plan.on_each_replica(evaluate, plan.argument_specs(batch), WHOLE)(buffers, batch, *rest)
