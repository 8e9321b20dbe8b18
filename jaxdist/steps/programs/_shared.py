"""A replica's step when all share one model: gradients are averaged before the optimizer runs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxdist import replicas
from jaxdist.losses import safe_divide
from jaxdist.placement import is_key
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.states import Arrays, Buffer, Tree, keyed, scaled, sliceable
from jaxdist.steps.loss import LossPass, training_start
from jaxdist.steps.programs._apply import apply_update, unless
from jaxdist.steps.programs._hooks import Hooks, floating, per_replica
from jaxdist.steps.programs._report import Details, StepReport
from jaxdist.steps.programs._step_plan import StepPlan
from jaxdist.sync import Exchange, StrategyState

_SUMS = "loss and metric sums"


class _Reduced(NamedTuple):
    """The batch's gradient, over the divisor of `whole`.

    Attributes:
        whole: What all replicas agree on. It lacks the gradients that were scattered.
        parts: This replica's part of each of those.
    """

    whole: LossPass
    parts: dict[Buffer, jax.Array]


@per_replica
def shared_step(
    plan: StepPlan, tree: Tree, batch: Any, counts: jax.Array, guard: jax.Array
) -> tuple[StepReport, Tree]:
    layout, view = plan.layout, plan.view
    own = view.run(layout, training_start(layout, tree, view.traces), batch, counts)
    hooks = Hooks.of(plan, tree, own.sums, counts)
    (mean, parts), state = reduced(plan, hooks, own, tree.strategy)
    scale = safe_divide(mean.divisor, mean.sums["loss"]["weight"])
    applied = apply_update(layout, tree, mean.grads, scale, mean.sums, mean.changed, guard, parts)

    stepped = applied.counted._replace(strategy=unless(applied.skipped, tree.strategy, state))
    synced, _ = hooks.sync_parameters(stepped, {})
    model, state = unless(applied.halted, *((t.model, t.strategy) for t in (stepped, synced)))
    metrics, details = (
        view.traces[0].summary.finish(mean.sums),
        Details.of(applied.figures, mean.sums),
    )
    report = StepReport(metrics, details, applied.guard, hooks.buckets)
    return report, synced._replace(model=model, strategy=state)


def reduced(
    plan: StepPlan, hooks: Hooks, own: LossPass, state: StrategyState
) -> tuple[_Reduced, StrategyState]:
    view: Any = plan.view
    grads, divisor = _over_common_divisor(plan, own)
    flat, unravel = ravel_pytree(own.sums)
    statistics = {} if view.shares_keys else floating(own.changed)
    # Dividing in the optimizer's own pass spares one over all gradients. float16 sums overflow.
    is_plain = plan.strategy._is_plain_mean and not statistics
    leaves_sums = is_plain and all(x.dtype != jnp.float16 for x in (flat, *grads.values()))
    reducing = hooks.having(_leaves_sums=leaves_sums)
    riders = {_SUMS: flat, **statistics}
    parts: dict[Buffer, jax.Array] = {}
    if plan.scattered:
        grads, riders, parts = _scatter(plan, reducing.exchange, grads, riders)
    else:
        grads, riders, state = reducing.reduce_gradients(grads, riders, state)
    if hooks.exchange.size > 1 and riders[_SUMS] is flat:
        raise ValueError(
            f"{type(plan.strategy).__name__}.reduce_gradients must also average `riders`, the "
            "sums of the loss and metrics. Pass them to exchange.mean, or set `local = True` on "
            "the class."
        )
    to_sum = 1 if leaves_sums else hooks.exchange.size
    sums = unravel(riders[_SUMS] * to_sum)
    changed = own.changed if view.shares_keys else _agreed(plan, own.changed, riders)
    return _Reduced(LossPass(sums, grads, divisor * to_sum, changed), parts), state


def _scatter(
    plan: StepPlan, exchange: Exchange, grads: Arrays, riders: Arrays
) -> tuple[Arrays, Arrays, dict[Buffer, jax.Array]]:
    """Does what a plain strategy does, but leaves a replica only its part of some gradients."""
    layout, named, sent = plan.layout, keyed("model", grads), {}
    names = {b: tuple(e.key.name for e in b.entries) for b in plan.scattered}
    for buffer, own in names.items():
        grad, axis = buffer.join(named), layout.split_axis(buffer)
        sent[own] = sliceable(grad, exchange.size) if axis is None else jnp.moveaxis(grad, axis, 0)
    parts, sums = {}, exchange._own_sums(sent)
    for buffer, own in names.items():
        part = sums[own] if exchange._leaves_sums else sums[own] / exchange.size
        parts[buffer] = jnp.moveaxis(part, 0, layout.split_axis(buffer) or 0)
    scattered = {name for own in names.values() for name in own}
    rest = {name: grads[name] for name in layout.trained if name not in scattered}
    return *exchange._for_gradients().mean(rest, riders), parts


def _over_common_divisor(plan: StepPlan, own: LossPass) -> tuple[Arrays, Any]:
    """Returns gradients that have all been divided by the same number, and that number."""
    view: Any = plan.view
    if view.has_one_divisor:
        return own.grads, own.divisor
    common: Any = sum(trace.summary.count for trace in view.traces)
    is_narrow = any(grad.dtype == jnp.float16 for grad in own.grads.values())
    if view.traces[0].summary.is_weighted and (is_narrow or not plan.strategy.exact):
        # These need gradients of their true size, whatever the scale of the loss's weights.
        common = lax.pmean(own.divisor, REPLICA_AXIS)
    scale = safe_divide(own.divisor, jnp.asarray(common, own.divisor.dtype))
    return {name: scaled(grad, scale) for name, grad in own.grads.items()}, common


def _agreed(plan: StepPlan, changed: Arrays, means: Arrays) -> Arrays:
    """Returns one model for all: the mean of floating state, and replica 0's integers."""
    view: Any = plan.view

    def agreed(name: str, own: jax.Array) -> jax.Array:
        if name in means:
            return means[name].astype(own.dtype)
        if name not in plan.layout.skeleton.streams:
            return replicas.first(own)
        if not view.is_uneven:
            return own
        # A replica with fewer rows may have drawn less often.
        return replicas.first(own) if is_key(own) else lax.pmax(own, REPLICA_AXIS)

    return {name: agreed(name, own) for name, own in changed.items()}
