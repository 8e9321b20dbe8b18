"""A replica's step under a local strategy: it updates its own model, and syncs now and then."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.losses import safe_divide
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.states import Tree, scaled
from jaxdist.steps.loss import training_start
from jaxdist.steps.programs._apply import apply_update, unless
from jaxdist.steps.programs._hooks import Hooks, floating, per_replica, share_of_rows
from jaxdist.steps.programs._report import StepReport
from jaxdist.steps.programs._step_plan import StepPlan
from jaxdist.sync import WEIGHT_SUMS


@per_replica
def local_step(
    plan: StepPlan, tree: Tree, batch: Any, counts: jax.Array, guard: jax.Array
) -> tuple[StepReport, Tree]:
    """A replica that has halted still counts its steps and syncs, or the others would wait."""
    layout, view = plan.layout, plan.view
    own = view.run(layout, training_start(layout, tree, view.traces), batch, counts)
    hooks = Hooks.of(plan, tree, own.sums, counts)
    weight, known = own.sums["loss"]["weight"], tree.loss_weight
    is_weighted = view.traces[0].summary.is_weighted and layout.replicas > 1

    share = _share_of_weight(weight, known, counts) if is_weighted else share_of_rows(counts)
    scale = share.astype(weight.dtype) * safe_divide(own.divisor, weight)
    grads = {name: scaled(grad, scale) for name, grad in own.grads.items()}
    grads, riders, state = hooks.reduce_gradients(grads, floating(own.changed), tree.strategy)
    changed = own.changed | {name: x.astype(own.changed[name].dtype) for name, x in riders.items()}
    applied = apply_update(layout, tree, grads, 1.0, own.sums, changed, guard[0])
    state = unless(applied.halted, tree.strategy, state)
    tree = applied.tree._replace(step=tree.step + 1, strategy=state)

    weight, loss = (jnp.where(applied.halted, 0, x) for x in (weight, hooks.exchange.loss))  # type: ignore[arg-type]
    riders = floating({name: tree.model[name] for name in riders})
    if is_weighted:
        riders[WEIGHT_SUMS] = weight_sums(known, weight, counts[0, 0])
    tree, riders = hooks.having(loss=loss).sync_parameters(tree, riders)
    if is_weighted:
        tree = tree._replace(loss_weight=known_after(riders.pop(WEIGHT_SUMS), known))
    report = StepReport(own.sums, applied.figures, applied.guard, hooks.buckets)
    return jax.tree.map(lambda x: x[None], report), tree.with_weights(riders)


# A replica with more tokens than the others must take a longer step, but learns how many they have
# only at a sync. So `loss_weight` holds the weight of a row, as the mean over all replicas up to
# the last sync, and then this replica's weight and rows since.


def _share_of_weight(weight: jax.Array, known: jax.Array, counts: jax.Array) -> jax.Array:
    """Estimates this replica's weight over the mean weight that a replica has."""
    replicas = lax.axis_size(REPLICA_AXIS)
    usual = known[0] * counts[0, 1].astype(known.dtype) / replicas
    estimate = jnp.minimum(safe_divide(weight.astype(known.dtype), usual), replicas)
    return jnp.where(known[0] > 0, estimate, share_of_rows(counts).astype(known.dtype))


def weight_sums(known: jax.Array, weight: Any = 0, rows: Any = 0) -> jax.Array:
    """The last number is 1 or -1 on each replica. It is between those once it is averaged."""
    sign = jnp.where(lax.axis_index(REPLICA_AXIS) == 0, 1, -1)
    added = jnp.stack([jnp.asarray(x, known.dtype) for x in (weight, rows, sign)])
    return added.at[:2].add(known[1:])


def known_after(sums: jax.Array, known: jax.Array) -> jax.Array:
    weight, rows, sign = sums
    usual = jnp.where(weight > 0, safe_divide(weight, rows), known[0])
    synced = jnp.zeros_like(known).at[0].set(usual)
    return jnp.where(jnp.abs(sign) < 1, synced, jnp.stack([known[0], weight, rows]))
