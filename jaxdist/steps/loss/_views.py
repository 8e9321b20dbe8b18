"""What the loss sees of a batch: all of it, or one replica's rows, padded or not.

A view says which rows go where, and runs the loss on them. Its `table` is the array that tells the
step which rows are real.
"""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxdist.data import BatchShapes, RowSplit, map_rows
from jaxdist.placement import SPLIT, WHOLE, Topology
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.states import Layout
from jaxdist.steps.loss import _forward, _passes
from jaxdist.steps.loss._passes import LossPass, Outset
from jaxdist.steps.loss._trace import LossTrace


@dataclasses.dataclass(frozen=True)
class Whole:
    """The loss sees the whole batch, and XLA divides the work among the devices.

    Attributes:
        traces: The loss for each micro-batch. Their rows add up to the batch's.
        share: The rows that each device is given, padding included.
        row_axes: The axes of the mesh that split the rows. With none, every device sees them all,
            and split weights stay where they are.
        has_gaps: Whether padding lies between the real rows, and not only after them.
        regathers: Whether the backward pass gathers sharded weights again, to save memory.
        adds_unscaled: Whether all micro-batches divide their losses by one number. XLA can then
            sum their gradients over the devices once, after the last.
    """

    name: ClassVar[str] = "whole"
    table_spec: ClassVar[PartitionSpec] = WHOLE

    traces: tuple[LossTrace, ...]
    share: int
    row_axes: tuple[str, ...]
    has_gaps: bool
    regathers: bool = True
    adds_unscaled: bool = False

    def assign(self, shapes: BatchShapes, topology: Topology) -> tuple[RowSplit, np.ndarray | None]:
        split = shapes.split(self.share)
        return split, split.real_rows()

    def run(self, layout: Layout, start: Outset, batch: Any, places: Any) -> LossPass:
        size, topology = sum(trace.rows for trace in self.traces), layout.topology
        if self.adds_unscaled and len(self.traces) > 1:
            start = start._replace(divisor=sum(trace.summary.count for trace in self.traces))
        run = functools.partial(
            _passes.run,
            start,
            true_rows(topology, self.row_axes, batch, places, size),
            jnp.ones(size, bool),
            self.traces,
            functools.partial(_forward.on_whole_batch, layout, self.row_axes, self.regathers),
            arrange=lambda slices: topology.split_rows(slices, self.row_axes, axis=1),
        )
        needs_axis = any(map(_forward.may_use_axis, set(self.traces)))
        return _forward.as_only_replica(run, self.traces[0].axis_names if needs_axis else ())()


def true_rows(topology: Topology, axes: tuple[str, ...], batch: Any, places: Any, size: int) -> Any:
    """Takes the padding out of a batch, and splits its rows over those axes of the mesh."""
    return map_rows(
        lambda x: topology.split_rows(x[:size] if places is None else x[places], axes), batch
    )


class _OwnRows:
    name: ClassVar[str] = "per_replica"
    table_spec: ClassVar[PartitionSpec] = SPLIT
    spreads: ClassVar[bool]

    traces: Any

    @property
    def share(self) -> int:
        return sum(trace.rows for trace in self.traces)

    def assign(self, shapes: BatchShapes, topology: Topology) -> tuple[RowSplit, np.ndarray | None]:
        split = shapes.by_replica(topology.width).split(self.share, self.spreads)
        return split.among_devices(topology.width), split.count_table()


@dataclasses.dataclass(frozen=True)
class Padded(_OwnRows):
    """Every replica runs the same number of rows. Only for a loss that keeps them apart.

    Attributes:
        traces: The loss for each micro-batch.
        shares_keys: Whether that loss draws each row's random numbers with the replica's number,
            so that all can have the same keys. They then also make the same changes to the model.
        pools_divisor: Whether the replicas agree on the size of a weighted loss before the backward
            pass. Gradients that are summed in 16 bits then need no scaling, which would round them.
    """

    spreads: ClassVar[bool] = False
    is_uneven: ClassVar[bool] = False

    traces: tuple[LossTrace, ...]
    shares_keys: bool
    pools_divisor: bool = False

    @property
    def has_one_divisor(self) -> bool:
        """Whether all replicas have divided their gradients by the same number."""
        return self.pools_divisor or not self.traces[0].summary.is_weighted

    def run(self, layout: Layout, start: Outset, batch: Any, counts: jax.Array) -> LossPass:
        real = jnp.arange(self.share) < counts[0, 0]
        start = start._replace(pools_divisor=self.pools_divisor)
        if self.shares_keys:
            forward = functools.partial(_forward.on_own_rows, layout)
            return _passes.run(start, batch, real, self.traces, forward)
        return _with_own_keys(layout, start, batch, real, self.traces, len(self.traces))


@dataclasses.dataclass(frozen=True)
class TrueSizes(_OwnRows):
    """Each replica runs just its real rows, so that no padding reaches a loss that mixes them.

    Attributes:
        slices: For each number of rows that a replica has, rising, the loss for each micro-batch.
        parts: The most micro-batches that a replica could have.
    """

    spreads: ClassVar[bool] = True
    shares_keys: ClassVar[bool] = False
    has_one_divisor: ClassVar[bool] = False

    slices: tuple[tuple[LossTrace, ...], ...]
    parts: int

    @property
    def traces(self) -> tuple[LossTrace, ...]:
        return self.slices[-1]

    @property
    def is_uneven(self) -> bool:
        return len(self.slices) > 1

    def run(self, layout: Layout, start: Outset, batch: Any, counts: jax.Array) -> LossPass:
        def branch(traces: tuple[LossTrace, ...], rows: int) -> LossPass:
            if not rows:
                return _passes.nothing(start, self.traces[0])
            return _with_own_keys(layout, start, batch, jnp.ones(rows, bool), traces, self.parts)

        sizes = [sum(trace.rows for trace in traces) for traces in self.slices]
        branches = [
            functools.partial(branch, *pair) for pair in zip(self.slices, sizes, strict=True)
        ]
        if not self.is_uneven:
            return branches[0]()
        return lax.switch((jnp.array(sizes) < counts[0, 0]).sum(), branches)


OwnRows = Padded | TrueSizes
View = Whole | OwnRows


def _with_own_keys(
    layout: Layout, shared: Outset, batch: Any, real: jax.Array, traces: Any, parts: int
) -> LossPass:
    replica, forward = lax.axis_index(REPLICA_AXIS), functools.partial(_forward.on_own_rows, layout)
    start = shared.with_streams_folded(replica) if layout.mesh.size > 1 else shared
    result = _passes.run(start, batch, real, traces, forward, replica * parts)
    # A stream whose key was replaced moves on in a way that all replicas share.
    replaced = [name for name in shared.streams if name in result.changed]
    moved_on = {name: _passes.fold_in(shared.model[name], 2**31 - 1) for name in replaced}
    return result._replace(changed=result.changed | moved_on)
