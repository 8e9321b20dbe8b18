"""Keeps a trainer's compiled steps, picks the one for a batch, and calls it."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxdist import cluster, steps
from jaxdist.placement import SPLIT, Call, GlobalRows, Rows, placed_counts
from jaxdist.steps import (
    MODEL,
    EvalStep,
    Layout,
    LossFn,
    Setup,
    TrainState,
    TrainStep,
    initial_state,
    live_buffers,
    plan_layout,
    under,
)
from jaxdist.training import _traffic


@dataclasses.dataclass
class _Sized:
    """A step for `share` rows on each replica."""

    step: Any  # A TrainStep or an EvalStep.
    call: Call
    share: int
    local_metrics: Call | None = None


class Runner:
    """The mutable half of a trainer."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._mesh = setup, setup.replicas.mesh
        self._layouts: dict[Layout, Layout] = {}
        # Bounded, since a caller may pass a new lambda to every evaluation.
        self._steps: Callable[..., dict[int, _Sized]] = functools.lru_cache(32)(lambda *key: {})
        self._in_flight: collections.deque[jax.Array] = collections.deque()
        self._latest: tuple[Hashable, int] | None = None

    def init(self, model: Any, seed: int) -> TrainState:
        state = initial_state(self._setup, model, seed)
        return TrainState(self._layouts.setdefault(state._layout, state._layout), state._buffers, 0)

    def step(self, state: TrainState, rows: Rows) -> tuple[TrainState, dict[str, jax.Array]]:
        buffers, number = live_buffers(state), state.step + 1
        sized = self._sized(state, rows, None)
        report, buffers = sized.call(buffers, *self._inputs(rows, sized.share))
        metrics = self._metrics(sized, report)
        self._latest = (rows.signature, sized.share)
        self._in_flight.append(metrics["loss"])
        while len(self._in_flight) > sized.call.max_in_flight:
            if not (oldest := self._in_flight.popleft()).is_deleted():
                oldest.block_until_ready()
        return TrainState(sized.step.layout, buffers, number), metrics

    def evaluate(
        self, state: TrainState, batches: Iterable[Rows], loss_fn: LossFn
    ) -> dict[str, jax.Array]:
        pending: collections.deque[Any] = collections.deque()
        totals = sized = None

        def collect(leave: int) -> None:
            nonlocal totals
            while len(pending) > leave:
                # In float32 a long evaluation would stop counting.
                sums = jax.tree.map(lambda x: np.array(x, np.float64), pending.popleft())
                totals = sums if totals is None else jax.tree.map(np.add, totals, sums)

        for index, rows in enumerate(batches):
            sized = self._sized(state, rows, loss_fn)
            inputs = self._inputs(rows, sized.share)
            pending.append(sized.call(live_buffers(state), *inputs, np.int32(index)))
            collect(sized.call.max_in_flight)
        if sized is None:
            raise ValueError(
                "There are no rows to evaluate. If the batches come from an iterator that was "
                "read before, pass a new one."
            )
        collect(0)
        return sized.step.summary.finish(jax.tree.map(lambda x: jnp.asarray(x, float), totals))

    def prepare(self, state: TrainState, rows: Rows) -> None:
        self._sized(state, rows, None)

    def place_early(self, rows: GlobalRows) -> Any:
        """Returns the batch on the devices if it has the size of the latest step's."""
        share = rows.least_share()
        if self._latest == (rows.signature, share) and rows.is_even(share):
            return rows.place(share)
        return rows.treedef.unflatten(rows.leaves)

    def traffic(self, state: TrainState, rows: Rows) -> _traffic.Traffic:
        sized = self._sized(state, rows, None, keep=False)
        platform = self._mesh.devices.flat[0].platform
        strategy = repr(self._setup.strategy)
        return _traffic.measure(
            sized.call.trace(), sized.step.ledger, strategy, self._mesh.size, platform
        )

    def named_step(self, state: TrainState, rows: Rows) -> tuple[Callable[..., Any], Any, Any]:
        sized = self._sized(state, rows, None, keep=False)
        return steps.named_step(self._setup, state._layout, rows, sized.share)

    def scalars(self, state: TrainState, rows: Rows) -> tuple[str, ...]:
        """Returns the labels of the loss and metrics that are means rather than per-row values."""
        return self._sized(state, rows, None, keep=False).step.summary.scalars

    def _inputs(self, rows: Rows, share: int) -> tuple[Any, jax.Array]:
        return rows.place(share), placed_counts(rows.counts(share), self._mesh)

    def _sized(
        self, state: TrainState, rows: Rows, eval_fn: LossFn | None, keep: bool = True
    ) -> _Sized:
        """Returns the smallest step that can take the rows, tracing one if there is none.

        Without `keep`, a new one is not kept: one process alone may then look at a step.
        """
        buffers, layout = live_buffers(state), self._own_layout(state._layout)
        parts = self._setup.micro_batches
        least = -(-rows.least_share() // parts) * parts
        known = self._steps(layout, eval_fn, rows.signature)
        sized = known.get(least) or next(
            (known[n] for n in sorted(known) if n > least and not known[n].step.summary.scalars),
            None,
        )
        if sized is None:
            if keep and self._mesh.is_multi_process:
                cluster.require_same("the batch", rows.facts())
            args = (buffers, rows.abstract(least), placed_counts(rows.counts(least), self._mesh))
            sized = self._trace(layout, eval_fn, least, args)
        if (scalars := sized.step.summary.scalars) and not rows.is_even(sized.share):
            raise ValueError(
                f"{scalars[0]} is a scalar, so padding cannot be left out of it, and "
                f"{sum(rows.counts(sized.share))} rows do not split evenly over {self._mesh.size} "
                f"replicas x {parts} micro-batches. Return per-row values, shaped [rows, ...], in "
                "place of their mean."
            )
        if keep:
            known[sized.share] = sized
        return sized

    def _trace(self, layout: Layout, eval_fn: LossFn | None, share: int, args: Any) -> _Sized:
        if eval_fn is not None:
            evaluation = EvalStep(self._setup, layout, eval_fn)
            call = Call("an evaluation step", self._mesh, evaluation.spmd)
            call.trace(*args, np.int32(0))
            return _Sized(evaluation, call, share)
        step = TrainStep(self._setup, layout)
        donated = (0,) if self._setup.donate else ()
        call = Call("a training step", self._mesh, step.spmd, donate_argnums=donated)
        call.trace(*args)
        if not self._setup.strategy.local:
            return _Sized(step, call, share)

        def finish(sums: Any) -> dict[str, jax.Array]:
            return step.summary.finish(jax.tree.map(lambda x: x.sum(axis=0), sums))

        return _Sized(step, call, share, Call("the metrics", self._mesh.local_mesh, finish))

    def _own_layout(self, layout: Layout) -> Layout:
        """Returns the one object kept for all equal layouts, which compares at no cost."""
        if (known := self._layouts.get(layout)) is not None:
            return known
        if plan_layout(self._setup, layout.skeleton, under(MODEL, layout.abstract())) != layout:
            raise ValueError(
                "This state comes from a trainer with other replicas, or another optimizer, "
                "strategy or set of trained weights. To go on from its weights, call "
                "trainer.init(other_trainer.model(state))."
            )
        return self._layouts.setdefault(layout, layout)

    def _metrics(self, sized: _Sized, report: Any) -> dict[str, jax.Array]:
        """Returns metrics that lie on this process alone, so that any use of them is local."""
        if sized.local_metrics:
            own = jax.tree.map(self._own_rows, report) if self._mesh.is_multi_process else report
            report = sized.local_metrics(own)
        if self._mesh.is_multi_process:
            return {name: value.addressable_data(0) for name, value in report.items()}
        return report

    def _own_rows(self, array: jax.Array) -> jax.Array:
        shards = [shard.data for shard in array.addressable_shards]
        sharding = NamedSharding(self._mesh.local_mesh, SPLIT)
        shape = (len(shards), *array.shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)
