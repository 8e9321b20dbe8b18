"""A replica's step under a local strategy: it updates its own model, and syncs now and then."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.losses import safe_divide
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.steps import _passes
from jaxdist.steps._apply import Updater
from jaxdist.steps._loss_trace import Task
from jaxdist.steps._step import Report
from jaxdist.steps.packing import LOSS_WEIGHT, MODEL, scaled
from jaxdist.steps.per_replica._hooks import Hooks, floating, share_of_rows
from jaxdist.steps.per_replica._own_rows import OwnRows
from jaxdist.sync import TALLY


def local_step(
    task: Task,
    own_rows: OwnRows,
    buffers: Sequence[jax.Array],
    batch: Any,
    counts: jax.Array,
    has_courier: bool = False,
) -> tuple[Report, Any]:
    updater = Updater.of(task, buffers)
    result = own_rows.run(task, _passes.start_of(task, updater.values), batch, counts[0, 0])
    hooks = Hooks.of(updater, own_rows.traces[0], result.sums, counts)
    weight, known = result.sums["loss"]["weight"], updater.values[LOSS_WEIGHT]
    is_weighted = own_rows.traces[0].summary.is_weighted and hooks.exchange.size > 1

    share = _share_of_weight(weight, known, counts) if is_weighted else share_of_rows(counts)
    scale = share.astype(weight.dtype) * safe_divide(result.divisor, weight)
    grads = {name: scaled(grad, scale) for name, grad in result.grads.items()}
    grads, riders, state = hooks.reduce_gradients(grads, floating(result.changed))
    changed = result.changed | {n: x.astype(result.changed[n].dtype) for n, x in riders.items()}
    values, figures = updater.apply(grads, 1.0, result.sums, changed)

    riders = floating({name: values[MODEL + name] for name in riders})
    if is_weighted:
        riders[TALLY] = tally_of(known, weight, counts[0, 0])
    values, riders = hooks.sync_parameters(values, riders, state, has_courier)
    if is_weighted:
        values[LOSS_WEIGHT] = known_after(riders.pop(TALLY), known)
    values |= {MODEL + name: array for name, array in riders.items()}
    report = jax.tree.map(lambda x: x[None], Report(result.sums, figures, hooks.buckets))
    return report, updater.packer.pack_all(values)


# A replica with more tokens than the others must take a longer step, but learns how many they have
# only at a sync. So `LOSS_WEIGHT` holds the weight of a row, as the mean over all replicas up to
# the last sync, and then this replica's weight and rows since.


def _share_of_weight(weight: jax.Array, known: jax.Array, counts: jax.Array) -> jax.Array:
    """Estimates this replica's weight over the mean weight that a replica has."""
    replicas = lax.axis_size(REPLICA_AXIS)
    usual = known[0] * counts[0, 1].astype(known.dtype) / replicas
    estimate = jnp.minimum(safe_divide(weight.astype(known.dtype), usual), replicas)
    return jnp.where(known[0] > 0, estimate, share_of_rows(counts).astype(known.dtype))


def tally_of(known: jax.Array, weight: Any = 0, rows: Any = 0) -> jax.Array:
    """The last number is 1 or -1 on each replica. It is between those once it is averaged."""
    sign = jnp.where(lax.axis_index(REPLICA_AXIS) == 0, 1, -1)
    added = jnp.stack([jnp.asarray(x, known.dtype) for x in (weight, rows, sign)])
    return added.at[:2].add(known[1:])


def known_after(tally: jax.Array, known: jax.Array) -> jax.Array:
    weight, rows, sign = tally
    usual = jnp.where(weight > 0, safe_divide(weight, rows), known[0])
    synced = jnp.zeros_like(known).at[0].set(usual)
    return jnp.where(jnp.abs(sign) < 1, synced, jnp.stack([known[0], weight, rows]))
