"""Runs a function on each replica, whether that is one device or all those of a process."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jaxdist import placement
from jaxdist.placement import Deal, map_rows
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.steps._loss_trace import Inputs, LossTrace, Outputs, Task
from jaxdist.steps._passes import Forward
from jaxdist.steps._setup import SHARD_AXIS
from jaxdist.steps._step import Report
from jaxdist.steps.packing import Layout
from jaxdist.steps.whole_batch import gathering


def each_replica(
    fn: Callable[..., Any], layout: Layout, in_specs: Any, out_specs: Any
) -> Callable[..., Any]:
    """Is a `shard_map` over `REPLICA_AXIS`. XLA divides a replica's work among its devices."""
    if not layout.has_wide_replicas:
        return placement.on_replicas(fn, layout.mesh, in_specs, out_specs)

    def axis(spec: PartitionSpec) -> int | None:
        return 0 if tuple(spec)[:1] == (REPLICA_AXIS,) else None

    def where_split(change: Callable[[Any], Any], specs: Any, tree: Any) -> Any:
        return jax.tree.map(
            lambda spec, part: part if axis(spec) is None else jax.tree.map(change, part),
            specs,
            tree,
        )

    def split(x: jax.Array) -> jax.Array:
        return x.reshape(layout.replicas, len(x) // layout.replicas, *x.shape[1:])

    # A `shard_map` that leaves some axes to XLA aborts the process on common models.
    mapped = jax.vmap(
        fn,
        jax.tree.map(axis, in_specs),
        jax.tree.map(axis, out_specs),
        axis_name=REPLICA_AXIS,
        spmd_axis_name=REPLICA_AXIS,
    )
    return lambda *args: where_split(
        lambda x: lax.collapse(x, 0, 2), out_specs, mapped(*where_split(split, in_specs, args))
    )


def forward(task: Task, trace: LossTrace) -> Forward:
    """Splits the rows over a replica's devices, and gathers each weight where it is used."""
    if not task.layout.has_wide_replicas:
        return trace
    sharding = task.layout.sharding(PartitionSpec(SHARD_AXIS))
    split = functools.partial(lax.with_sharding_constraint, shardings=sharding)

    def run(inputs: Inputs) -> Outputs:
        return trace(inputs._replace(batch=map_rows(split, inputs.batch)))

    return gathering(task, trace, run)


def among_devices(deal: Deal, layout: Layout) -> Deal:
    """Deals each replica's rows on to its devices, filling one after the other."""
    width = layout.mesh.size // layout.replicas
    share = -(-deal.share // width)
    offsets = range(0, width * share, share)
    return Deal(
        share,
        tuple(min(max(count - offset, 0), share) for count in deal.counts for offset in offsets),
        tuple(start + offset for start in deal.starts for offset in offsets),
        tuple(replica * width + i for replica in deal.order for i in range(width)),
    )


def counts_by_replica(table: jax.Array, layout: Layout) -> jax.Array:
    """Turns the table of each device's real rows into that of the replicas."""
    grouped = table.reshape(layout.replicas, -1, 2)
    return jnp.stack([grouped[..., 0].sum(axis=1, dtype=table.dtype), grouped[:, 0, 1]], axis=1)


def report_by_device(report: Report, layout: Layout) -> Report:
    """Gives each device its replica's figures, and the first of them the sums."""
    width = layout.mesh.size // layout.replicas

    def on_first(x: jax.Array) -> jax.Array:
        others = [(0, 0), (0, width - 1), *[(0, 0)] * (x.ndim - 1)]
        return lax.collapse(jnp.pad(x[:, None], others), 0, 2)

    figures = jax.tree.map(lambda x: jnp.repeat(x, width, axis=0), report.details)
    return Report(jax.tree.map(on_first, report.metrics), figures, report.buckets)
