"""Compiles a planned step, and calls it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxdist import placement
from jaxdist._memo import memoized
from jaxdist.data import Batch, BatchShapes, RowSplit
from jaxdist.losses import Sums
from jaxdist.placement import SPLIT, Call
from jaxdist.steps.programs import Details, Guard, StepPlan, StepReport


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """The program of a plan. It is compiled on first use."""

    plan: StepPlan

    def abstract_arguments(self, shapes: BatchShapes) -> tuple[Any, ...]:
        """Returns the types of the program's arguments. It needs no real device."""
        layout, view = self.plan.layout, self.plan.view
        split, table = view.assign(shapes, layout.topology)
        batch = shapes.form.abstract(split.share * layout.mesh.size, layout.topology.row_mesh)
        if table is not None:
            sharding = layout.topology.sharding(view.table_spec)
            table = jax.ShapeDtypeStruct(table.shape, table.dtype, sharding=sharding)  # type: ignore[assignment]
        return layout.abstract_buffers, batch, table, self._last_argument

    @property
    def _last_argument(self) -> jax.ShapeDtypeStruct:
        layout, spec = self.plan.layout, self.plan.report_spec
        shape = (layout.replicas,) * len(spec)
        return jax.ShapeDtypeStruct(shape, np.int32, sharding=layout.topology.sharding(spec))

    def _inputs(self, batch: Batch) -> tuple[Any, Any]:
        split, table = self._assigned(batch.shapes)
        return batch.place(split), table

    @memoized
    def _assigned(self, shapes: BatchShapes) -> tuple[RowSplit, jax.Array | None]:
        view, topology = self.plan.view, self.plan.layout.topology
        split, table = view.assign(shapes, topology)
        sharding = topology.sharding(view.table_spec)
        return split, None if table is None else placement.place(table, sharding)


class EvaluationStep(Step):
    @functools.cached_property
    def call(self) -> Call:
        plan, whole = self.plan, self._last_argument.sharding
        fn = functools.partial(plan.program, plan)
        return Call("an evaluation step", plan.layout.mesh, fn, plan.tuning, out_shardings=whole)

    def __call__(self, buffers: Sequence[jax.Array], batch: Batch, number: int) -> Sums:
        return self.call(buffers, *self._inputs(batch), np.int32(number))


class TrainingStep(Step):
    @functools.cached_property
    def call(self) -> Call:
        plan = self.plan
        return Call(
            "a training step",
            plan.layout.mesh,
            functools.partial(plan.program, plan),
            plan.tuning,
            out_shardings=(self._last_argument.sharding, plan.layout.shardings),
            donate_argnums=(0,) if plan.donates else (),
        )

    def bytes_needed(self, shapes: BatchShapes) -> int:
        """Compiles the program, and returns all that it holds on each device at its peak."""
        sizes = self.call.compile(*self.abstract_arguments(shapes)).memory_analysis()
        kept = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return kept + sizes.temp_size_in_bytes

    @functools.cached_property
    def with_all_syncs(self) -> "TrainingStep":
        """The step that also sends what this one leaves to `DelayedSyncs`."""
        return (
            TrainingStep(dataclasses.replace(self.plan, carried=None))
            if self.plan.carried
            else self
        )

    @memoized
    def _placed_guard(self, value: Guard) -> jax.Array:
        like = self._last_argument
        return placement.place(np.full(like.shape, value, like.dtype), like.sharding)

    def __call__(
        self, buffers: Sequence[jax.Array], batch: Batch, guard: Guard | jax.Array
    ) -> tuple[StepReport, Any]:
        """The metrics and details lie on this process alone, so that any use of them is local."""
        layout = self.plan.layout
        guard = self._placed_guard(guard) if isinstance(guard, Guard) else guard
        buffers = layout.placed(buffers, self.plan.donates)
        report, buffers = self.call(buffers, *self._inputs(batch), guard)
        found, is_multi_process = (report.metrics, report.details), layout.mesh.is_multi_process
        if self.plan.report_spec:
            found = self._finish(jax.tree.map(self._own_rows, found) if is_multi_process else found)
        if is_multi_process:
            found = jax.tree.map(lambda x: x.addressable_data(0), found)
        return StepReport(*found, report.guard), buffers

    @functools.cached_property
    def _finish(self) -> Call:
        def finish(found: Any) -> Any:
            sums = jax.tree.map(lambda x: x.sum(axis=0), found[0])
            figures = jax.tree.map(lambda x: x.astype(jnp.float32).mean(axis=0), found[1])
            return self.plan.view.traces[0].summary.finish(sums), Details.of(figures, sums)

        return Call("the metrics", self.plan.layout.mesh.local_mesh, finish)

    def _own_rows(self, array: jax.Array) -> jax.Array:
        layout, shards = self.plan.layout, [shard.data for shard in array.addressable_shards]
        shape = (len(shards) // layout.topology.width, *array.shape[1:])
        sharding = NamedSharding(layout.mesh.local_mesh, SPLIT)
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)
