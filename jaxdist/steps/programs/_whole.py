"""The step that is `jit` of the loss on the whole batch, which XLA divides among the devices."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jaxdist.losses import safe_divide
from jaxdist.placement import WHOLE
from jaxdist.steps.loss import LossPass, training_start
from jaxdist.steps.programs._apply import apply_update
from jaxdist.steps.programs._report import Details, StepReport
from jaxdist.steps.programs._step_plan import StepPlan

Buffers = Sequence[jax.Array]


def whole_step(plan: StepPlan, buffers: Buffers, batch: Any, places: Any, guard: Any) -> Any:
    """Each replica updates its own copy of the weights, or under `shard_optimizer` its slice."""
    layout, result = plan.layout, _gradients(plan, buffers, batch, places)
    slices = [result.grads.pop(buffer.key.name) for buffer in plan.scattered]
    cuts = [layout.slices[buffer].spec for buffer in plan.scattered]
    update = plan.on_each_replica(
        lambda *args: updated(plan, *args),
        (layout.specs, WHOLE, WHOLE, cuts),
        (WHOLE, layout.specs),
    )
    return update(buffers, result, guard, slices)


def sharded_step(plan: StepPlan, buffers: Buffers, batch: Any, places: Any, guard: Any) -> Any:
    """XLA also divides the update, as the state is divided."""
    result = _gradients(plan, buffers, batch, places)
    if not plan.layout.topology.platform.compiler_scatters:
        # Else it keeps each summed gradient whole until its last use.
        result = result._replace(grads=jax.tree.map(lax.optimization_barrier, result.grads))
    return updated(plan, buffers, result, guard)


def _gradients(plan: StepPlan, buffers: Buffers, batch: Any, places: Any) -> LossPass:
    start = training_start(plan.layout, plan.layout.unpack_model(buffers), plan.view.traces)
    return plan.view.run(plan.layout, start, batch, places)


def updated(
    plan: StepPlan, buffers: Buffers, result: LossPass, guard: Any, slices: Buffers = ()
) -> Any:
    layout, (sums, grads, divisor, changed) = plan.layout, result
    scale = safe_divide(divisor, sums["loss"]["weight"])
    tree, own = layout.unpack(buffers), dict(zip(plan.scattered, slices, strict=False))
    applied = apply_update(layout, tree, grads, scale, sums, changed, guard, own)
    metrics = plan.view.traces[0].summary.finish(sums)
    report = StepReport(metrics, Details.of(applied.figures, sums), applied.guard)
    return report, layout.pack(applied.counted)
