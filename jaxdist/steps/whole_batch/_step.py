"""One training or evaluation step on global arrays."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxdist import placement
from jaxdist.losses import safe_divide
from jaxdist.placement import WHOLE, Deal, map_rows
from jaxdist.steps import _passes
from jaxdist.steps._apply import Updater
from jaxdist.steps._loss_trace import LossTrace, Task
from jaxdist.steps._passes import Pass
from jaxdist.steps._state import global_values
from jaxdist.steps._step import Details, Report, Step
from jaxdist.steps.packing import update_for
from jaxdist.steps.whole_batch._forward import forward


def whole_batch_step(task: Task, traces: Sequence[LossTrace], share: int, reason: str) -> Step:
    """Returns the step for batches that travel with `share` rows on each device.

    `traces` holds the loss for each micro-batch, and their sizes add up to the batch's.
    """
    setup, layout = task.setup, task.layout
    size, summary = sum(len(trace.inputs.real) for trace in traces), traces[0].summary

    def run(buffers: Sequence[jax.Array], batch: Any, places: Any, number: Any = None) -> Pass:
        stacked = layout.sharding(PartitionSpec(None, task.row_axes))
        return _passes.run(
            task,
            _passes.start_of(task, global_values(layout, buffers), number),
            true_rows(task, batch, places, size),
            jnp.ones(size, bool),
            traces,
            forward=functools.partial(forward, task),
            arrange=lambda slices: lax.with_sharding_constraint(slices, stacked),
        )

    def update(buffers: Sequence[jax.Array], result: Pass) -> tuple[Report, Any]:
        updater = Updater.of(task, buffers)
        scale = safe_divide(result.divisor, result.sums["loss"]["weight"])
        values, figures = updater.apply(result.grads, scale, result.sums, result.changed)
        report = Report(summary.finish(result.sums), Details.of(figures, result.sums))
        return report, updater.packer.pack_all(values)

    def train(buffers: Sequence[jax.Array], batch: Any, places: Any) -> tuple[Report, Any]:
        result = run(buffers, batch, places)
        if layout.partitions or setup.given_mesh is not None:
            if update_for(setup, layout).uses_replica_axis:
                raise ValueError(
                    "The optimizer uses REPLICA_AXIS, which it does not have with shard_weights or "
                    "a mesh. Remove that collective: the gradient already covers all rows."
                )
            # Else a CPU keeps each summed gradient whole until its last use.
            grads = {name: lax.optimization_barrier(grad) for name, grad in result.grads.items()}
            return update(buffers, result._replace(grads=grads))
        # Each replica updates its own copy, or under `shard_optimizer` its slice.
        specs = layout.specs
        return placement.on_replicas(update, layout.mesh, (specs, WHOLE), (WHOLE, specs))(
            buffers, result
        )

    fn = train if task.training else lambda *args: run(*args).sums
    table = functools.partial(row_places, layout.sharding(WHOLE))
    return Step(task, "whole", reason, summary, fn, lambda rows: rows.deal(share), table)


@functools.lru_cache(maxsize=256)
def row_places(sharding: NamedSharding, deal: Deal) -> jax.Array | None:
    places = deal.real_rows()
    return None if places is None else placement.place(places, sharding)


def true_rows(task: Task, batch: Any, places: jax.Array | None, size: int) -> Any:
    """Takes the padding out of a batch, and splits its rows over the batch's axes."""
    sharding = task.layout.sharding(PartitionSpec(task.row_axes))

    def take(x: jax.Array) -> jax.Array:
        return lax.with_sharding_constraint(x[:size] if places is None else x[places], sharding)

    return map_rows(take, batch)
