"""Chooses the program for a batch, and keeps those that were built."""

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any

from jaxdist import cluster, jaxprs
from jaxdist.placement import Rows, map_rows
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.steps import _verdict
from jaxdist.steps._loss_trace import LossTrace, Task, trace_loss
from jaxdist.steps._passes import slice_sizes
from jaxdist.steps._step import Step
from jaxdist.steps._verdict import Verdict
from jaxdist.steps.per_replica import Padded, TrueSizes, per_replica_step
from jaxdist.steps.whole_batch import in_place, sharing_the_update, whole_batch_step

_IN_PLACE = (
    "its large weights outweigh the activations: they stay split over the devices, and the "
    "activations travel instead of the gradients"
)


class Steps:
    """The steps of one task, for batches that differ only in their number of rows.

    Args:
        task: What they compute.
        like: One such batch.
        warn: Is told if a strategy keeps the loss from seeing the whole batch.
    """

    def __init__(self, task: Task, like: Rows, warn: Callable[[str], Any] = warnings.warn) -> None:
        self.task, self._warn = task, warn
        self._by_process = task.training and task.layout.has_wide_replicas
        self._replicas = task.layout.replicas if self._by_process else like.mesh.size
        self._parts = task.setup.micro_batches
        batch = like.abstract(1)
        self._trace = functools.cache(
            lambda rows, axis: trace_loss(task, _sized(batch, rows), axis)
        )
        self._in_place = functools.cache(
            lambda rows: in_place(task, lambda: self._slices(rows, replicas=1))
        )
        self._verdicts: dict[int, Verdict] = {}
        self._built: dict[Hashable, Step] = {}
        self._taken: dict[Hashable, Step] = {}
        self._shares: set[int] = set()  # Of the padded steps that were taken.
        self._largest: list[int] = []  # Each size taken that was larger than all before it.

    def take(self, rows: Rows) -> Step:
        """Returns the step to run. Later, shorter batches may be padded to it.

        Every process calls it.
        """
        if (step := self._taken.get(rows.groups)) is None:
            if rows.mesh.is_multi_process:
                cluster.require_same("the batch", rows.facts())
            step = self._taken[rows.groups] = self.peek(rows)
            self._shares |= {n for n, s in self._built.items() if s is step and isinstance(n, int)}
            if rows.size > max(self._largest, default=0):
                self._largest.append(rows.size)
        return step

    def peek(self, rows: Rows, like: "Steps | None" = None) -> Step:
        """Returns the step that `take` would, here or in `like`. One process alone may call it."""
        setup = self.task.setup
        # A short batch follows a larger one, so that the state need not be moved for it.
        size = next((n for n in (like or self)._largest if n >= rows.size), rows.size)
        if task := self._in_place(size):
            return self._whole(rows, _IN_PLACE, task)
        if self._by_process:
            rows = rows.by_process()
        elif setup.whole_option:
            return self._whole(rows, f"the trainer was given {setup.whole_option}")
        least = -(-rows.least_share() // self._parts) * self._parts
        for share in sorted((like or self)._shares):
            if share >= least and not self._objection(rows, share):
                return self._padded(share)
        if not (objection := self._objection(rows, least)):
            return self._padded(least)
        return self._whole(rows, objection) if self._is_exact else self._true_sizes(rows, objection)

    @property
    def _is_exact(self) -> bool:
        """Whether one device's result is due. In an evaluation the strategy has no part."""
        setup = self.task.setup
        return setup.batch_view == "auto" and (setup.is_exact or not self.task.training)

    def _verdict(self, share: int) -> Verdict:
        # A loss that mixes rows at one size is not tried at others.
        mixing = next((verdict for verdict in self._verdicts.values() if verdict.mixing), None)
        if share not in self._verdicts:
            part = share // self._parts
            self._verdicts[share] = mixing or _verdict.judge(self._trace, part, self._replicas)
        return self._verdicts[share]

    def _objection(self, rows: Rows, share: int) -> str | None:
        """Says why the batch cannot be padded to `share` rows on each replica."""
        verdict, part = self._verdict(share), share // self._parts
        if verdict.mixing:
            return f"the loss may mix rows: {verdict.mixing}"
        if verdict.mean and any(count % part for count in rows.deal(share).counts):
            return f"{verdict.mean.lower()} is a mean, and {rows.size} rows do not split evenly"
        if self._is_exact and not verdict.shared_key:
            return "each replica has one row, and the loss draws random numbers"
        return None

    def _padded(self, share: int) -> Step:
        setup, verdict = self.task.setup, self._verdict(share)
        if share not in self._built:
            shared = verdict.shared_key if setup.batch_view == "auto" else None
            trace = shared or self._trace(share // self._parts, self._replicas)
            own_rows = Padded([trace] * self._parts, shares_keys=shared is not None)
            reason = "the loss treats each row by itself"
            self._built[share] = per_replica_step(self.task, own_rows, reason)
        return self._built[share]

    def _whole(self, rows: Rows, reason: str, task: Task | None = None) -> Step:
        share = rows.least_share()
        key = (task is None, rows.size, share, rows.deal(share).real_rows() is None)
        if key not in self._built:
            traces = self._slices(rows.size, replicas=1)
            task = task or sharing_the_update(self.task)
            self._built[key] = whole_batch_step(task, traces, share, reason)
        return self._built[key]

    def _true_sizes(self, rows: Rows, objection: str) -> Step:
        setup, counts = self.task.setup, rows.deal(rows.least_share(), spread=True).counts
        if (key := frozenset(counts)) in self._built:
            return self._built[key]
        own_rows = TrueSizes({count: self._slices(count, self._replicas) for count in key})
        is_forced = setup.batch_view == "per_replica"
        cause = "batch_view='per_replica'" if is_forced else str(setup.strategy)
        if len(key) > 1 and jaxprs.uses_axis(own_rows.traces[0].jaxpr, REPLICA_AXIS):
            raise ValueError(
                f"The replicas would have {list(counts)} rows, but the loss uses REPLICA_AXIS, so "
                f"under {cause} they need equally many. Drop or fill up this batch."
            )
        reason = f"{cause} shows the loss one replica's rows, although {objection}"
        if not is_forced and self._replicas > 1 and self._verdict_mixes():
            self._warn(
                f"{reason}. So the result depends on the number of replicas. GradAllReduce() gives "
                "one device's result; batch_view='per_replica' accepts this one."
            )
        return self._built.setdefault(key, per_replica_step(self.task, own_rows, reason))

    def _verdict_mixes(self) -> bool:
        return any(verdict.mixing for verdict in self._verdicts.values())

    def _slices(self, rows: int, replicas: int) -> list[LossTrace]:
        """Returns the loss for each micro-batch of so many rows."""
        sizes = slice_sizes(rows, self._parts)
        if len(sizes) > 1:
            _verdict.require_plain_mean(self._trace, sizes[0])
        return [self._trace(size, replicas) for size in sizes]


def _sized(batch: Any, rows: int) -> Any:
    return map_rows(lambda leaf: leaf.update(shape=(rows, *leaf.shape[1:])), batch)
