"""One training or evaluation step, as a `shard_map` over the replicas."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxdist import placement
from jaxdist.placement import SPLIT, WHOLE, Deal, Rows
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.steps import _passes
from jaxdist.steps._loss_trace import Task
from jaxdist.steps._step import Step
from jaxdist.steps.packing import Packer
from jaxdist.steps.per_replica import _mapping
from jaxdist.steps.per_replica._local import local_step
from jaxdist.steps.per_replica._own_rows import OwnRows
from jaxdist.steps.per_replica._shared import shared_step
from jaxdist.sync import delayed_stream


def per_replica_step(task: Task, own_rows: OwnRows, reason: str) -> Step:
    layout, is_local = task.layout, task.setup.strategy.local
    share = sum(len(trace.inputs.real) for trace in own_rows.traces)
    body: Any = _evaluation
    out_specs: Any = WHOLE
    if task.training:
        body = local_step if is_local else shared_step
        out_specs = (SPLIT if is_local else WHOLE, layout.specs)

    def fn(
        buffers: Sequence[jax.Array], batch: Any, counts: jax.Array, *number: Any, **options: Any
    ) -> Any:
        in_specs = (layout.specs, placement.batch_specs(batch), SPLIT, *[WHOLE] * len(number))
        each = functools.partial(body, task, own_rows, **options)
        mapped = _mapping.each_replica(each, layout, in_specs, out_specs)
        if not layout.has_wide_replicas:
            return mapped(tuple(buffers), batch, counts, *number)
        report, buffers = mapped(tuple(buffers), batch, _mapping.counts_by_replica(counts, layout))
        return _mapping.report_by_device(report, layout), buffers

    def deal(rows: Rows) -> Deal:
        if not layout.has_wide_replicas:
            return rows.deal(share, own_rows.spreads)
        return _mapping.among_devices(rows.by_process().deal(share, own_rows.spreads), layout)

    is_delayed = task.training and layout.replicas > 1 and delayed_stream(task.setup.strategy)
    return Step(
        task,
        "per_replica",
        reason,
        own_rows.traces[0].summary,
        fn,
        deal,
        lambda deal: placement.placed_counts(deal, task.setup.row_mesh),
        functools.partial(fn, has_courier=True) if is_delayed else None,
    )


def _evaluation(
    task: Task,
    own_rows: OwnRows,
    buffers: Sequence[jax.Array],
    batch: Any,
    counts: jax.Array,
    number: jax.Array,
) -> Any:
    start = _passes.start_of(task, Packer(task.layout).unpack_all(buffers), number)
    flat, unravel = ravel_pytree(own_rows.run(task, start, batch, counts[0, 0]).sums)
    return unravel(lax.psum(flat, REPLICA_AXIS))
