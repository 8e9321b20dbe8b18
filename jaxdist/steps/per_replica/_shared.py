"""A replica's step when all share one model: gradients are averaged before the optimizer runs."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxdist import replicas
from jaxdist.losses import safe_divide
from jaxdist.placement import is_key
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.steps import _passes
from jaxdist.steps._apply import Updater
from jaxdist.steps._loss_trace import Arrays, Task
from jaxdist.steps._passes import Pass
from jaxdist.steps._step import Details, Report
from jaxdist.steps.packing import scaled
from jaxdist.steps.per_replica._hooks import Hooks, floating
from jaxdist.steps.per_replica._own_rows import OwnRows, Padded, TrueSizes
from jaxdist.sync import GradAllReduce

_SUMS = "loss and metric sums"


def shared_step(
    task: Task, own_rows: OwnRows, buffers: Sequence[jax.Array], batch: Any, counts: jax.Array
) -> tuple[Report, Any]:
    updater = Updater.of(task, buffers)
    result = own_rows.run(task, _passes.start_of(task, updater.values), batch, counts[0, 0])
    hooks = Hooks.of(updater, own_rows.traces[0], result.sums, counts)
    grads, divisor = _over_common_divisor(task, own_rows, result)

    flat, unravel = ravel_pytree(result.sums)
    statistics = {} if own_rows.shares_keys else floating(result.changed)
    riders = {_SUMS: flat, **statistics}
    # Dividing in the optimizer's own pass spares one over all gradients. float16 sums overflow.
    is_plain = task.setup.strategy == GradAllReduce() and not statistics
    leaves_sums = is_plain and all(x.dtype != jnp.float16 for x in (flat, *grads.values()))
    grads, riders, state = hooks.reduce_gradients(grads, riders, leaves_sums)
    to_sum = 1 if leaves_sums else hooks.exchange.size
    if hooks.exchange.size > 1 and riders[_SUMS] is flat:
        raise ValueError(
            f"{type(task.setup.strategy).__name__}.reduce_gradients must also average `riders`, "
            "the sums of the loss and metrics. Pass them to exchange.mean, or set `local = True` "
            "on the class."
        )
    sums = unravel(riders[_SUMS] * to_sum)
    changed = result.changed if own_rows.shares_keys else _agreed(task, own_rows, result, riders)

    scale = safe_divide(divisor * to_sum, sums["loss"]["weight"])
    values, figures = updater.apply(grads, scale, sums, changed)
    if "overflowed" in figures:
        skipped = figures["overflowed"]
        state = jax.tree.map(lambda old, new: jnp.where(skipped, old, new), hooks.state, state)
    values, _ = hooks.sync_parameters(values, {}, state)
    metrics = own_rows.traces[0].summary.finish(sums)
    return Report(metrics, Details.of(figures, sums), hooks.buckets), updater.packer.pack_all(
        values
    )


def _over_common_divisor(task: Task, own_rows: OwnRows, result: Pass) -> tuple[Arrays, Any]:
    """Returns gradients that have all been divided by the same number, and that number."""
    common: Any = sum(trace.summary.count for trace in own_rows.traces)
    is_weighted = own_rows.traces[0].summary.is_weighted
    if isinstance(own_rows, Padded) and not is_weighted:
        return result.grads, common
    is_narrow = any(grad.dtype == jnp.float16 for grad in result.grads.values())
    if is_weighted and (is_narrow or not task.setup.is_exact):
        # These need gradients of their true size, whatever the scale of the loss's weights.
        common = lax.pmean(result.divisor, REPLICA_AXIS)
    scale = safe_divide(result.divisor, jnp.asarray(common, result.divisor.dtype))
    return {name: scaled(grad, scale) for name, grad in result.grads.items()}, common


def _agreed(task: Task, own_rows: OwnRows, result: Pass, means: Arrays) -> Arrays:
    """Returns one model for all: the mean of floating state, and replica 0's integers."""
    is_uneven = isinstance(own_rows, TrueSizes) and len(own_rows.by_count) > 1

    def agreed(name: str, own: jax.Array) -> jax.Array:
        if name in means:
            return means[name].astype(own.dtype)
        if name not in task.layout.skeleton.streams:
            return replicas.first(own)
        if not is_uneven:
            return own
        # A replica with fewer rows may have drawn less often.
        return replicas.first(own) if is_key(own) else lax.pmax(own, REPLICA_AXIS)

    return {name: agreed(name, own) for name, own in result.changed.items()}
