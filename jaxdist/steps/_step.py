"""What both programs offer: a step that can be called, traced and compiled."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxdist.losses import Summary, Sums
from jaxdist.placement import SPLIT, WHOLE, Call, Deal, Rows, numbers
from jaxdist.steps._loss_trace import Task
from jaxdist.steps.packing import MODEL, under

Metrics = dict[str, jax.Array]
Buckets = tuple[tuple[str, tuple[tuple[str, ...], float]], ...]  # The items of a `Ledger`.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Details:
    """What a step tells besides its metrics. Reading an attribute waits for the step.

    Under a local strategy it covers this process's replicas, as the metrics do.
    """

    _vector: jax.Array
    _names: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, figures: Mapping[str, Any], sums: Sums) -> "Details":
        weights = {f"weight/{name}": s["weight"] for name, s in sums.items() if "weight" in s}
        named = {**figures, **{name: w for name, w in weights.items() if not w.ndim}}
        return cls(jnp.stack([jnp.asarray(x, jnp.float32) for x in named.values()]), tuple(named))

    @functools.cached_property
    def _values(self) -> dict[str, float]:
        return dict(zip(self._names, numbers(self._vector), strict=True))

    @property
    def weights(self) -> dict[str, float]:
        """The total weight behind the loss and each metric that is a mean."""
        pairs = (name.partition("/") for name in self._names)
        return {name: self._values[kind + slash + name] for kind, slash, name in pairs if slash}

    @property
    def gradient_norm(self) -> float:
        return self._values["gradient_norm"]

    @property
    def learning_rate(self) -> float | None:
        """The rate of this step, if the optimizer's state shows it."""
        return self._values.get("learning_rate")

    @property
    def overflowed(self) -> bool:
        """Whether this float16 step changed nothing, since its loss scale was too large."""
        return bool(self._values.get("overflowed"))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Report:
    """What a training step returns beside the state.

    Under a local strategy the fields hold each replica's sums and figures instead.
    """

    metrics: Any
    details: Any
    buckets: Buckets = dataclasses.field(default=(), metadata={"static": True})


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """A program for batches of one kind.

    Attributes:
        reason: Why this program was chosen.
        fn: `fn(buffers, batch, table)` returns a `Report` and the new buffers. In an evaluation it
            also takes the batch's number, and returns the sums of the loss and the metrics.
        deal: Says which of a batch's rows go to which device.
        table: Gives, for a deal, the array that tells `fn` which rows are real.
        without_syncs: If there is one, it runs in place of `fn`, and a `Courier` does the rest.
    """

    task: Task
    view: Literal["whole", "per_replica"]
    reason: str
    summary: Summary
    fn: Callable[..., Any]
    deal: Callable[[Rows], Deal]
    table: Callable[[Deal], Any]
    without_syncs: Callable[..., Any] | None = None

    @functools.cached_property
    def call(self) -> Call:
        return self._call(self.without_syncs or self.fn)

    def trace(self, *args: Any) -> Any:
        """Returns JAX's `Traced` of `fn`, with all that a step sends."""
        return (self._call(self.fn) if self.without_syncs else self.call).trace(*args)

    def _call(self, fn: Callable[..., Any]) -> Call:
        setup, layout = self.task.setup, self.task.layout
        tuning: Any = "buckets" if self.view == "per_replica" else "plain"
        # State that is split only for speed is faster with XLA's merged all-reduce.
        if under(MODEL, layout.partitions) or (layout.partitions and setup.shard_optimizer):
            tuning = "sharded"
        whole = layout.sharding(WHOLE)
        if not self.task.training:
            return Call("an evaluation step", layout.mesh, fn, tuning, out_shardings=whole)
        by_device = NamedSharding(setup.row_mesh, SPLIT)
        shardings = (by_device if setup.strategy.local else whole, layout.shardings)
        return Call(
            "a training step",
            layout.mesh,
            fn,
            tuning,
            out_shardings=shardings,
            donate_argnums=(0,) if setup.donate else (),
        )

    def inputs(self, rows: Rows) -> tuple[Any, Any]:
        deal = self.deal(rows)
        return rows.place(deal), self.table(deal)

    def abstract_arguments(self, buffers: Sequence[jax.Array], rows: Rows) -> tuple[Any, ...]:
        """Returns the types that `fn` is called with. It moves no array."""
        deal, pairs = self.deal(rows), zip(buffers, self.task.layout.shardings, strict=True)
        state = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s) for x, s in pairs)
        return state, rows.abstract(deal.share * rows.mesh.size, placed=True), self.table(deal)

    def train(self, buffers: Sequence[jax.Array], rows: Rows) -> tuple[Report, Any]:
        """The report lies on this process alone, so that any use of it is local."""
        buffers = self.task.layout.placed(buffers, self.task.setup.donate)
        report, buffers = self.call(buffers, *self.inputs(rows))
        is_multi_process = self.task.layout.mesh.is_multi_process
        if self.task.setup.strategy.local:
            report = self._finish(
                jax.tree.map(self._own_rows, report) if is_multi_process else report
            )
        if is_multi_process:
            report = jax.tree.map(lambda x: x.addressable_data(0), report)
        return report, buffers

    def evaluate(self, buffers: Sequence[jax.Array], rows: Rows, number: int) -> Sums:
        return self.call(buffers, *self.inputs(rows), np.int32(number))

    @functools.cached_property
    def _finish(self) -> Call:
        def finish(report: Report) -> Report:
            sums = jax.tree.map(lambda x: x.sum(axis=0), report.metrics)
            figures = jax.tree.map(lambda x: x.astype(jnp.float32).mean(axis=0), report.details)
            return Report(self.summary.finish(sums), Details.of(figures, sums))

        return Call("the metrics", self.task.setup.row_mesh.local_mesh, finish)

    def _own_rows(self, array: jax.Array) -> jax.Array:
        shards = [shard.data for shard in array.addressable_shards]
        sharding = NamedSharding(self.task.setup.row_mesh.local_mesh, SPLIT)
        shape = (len(shards), *array.shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)
