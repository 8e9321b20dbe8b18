"""The two ways in which a replica runs the loss on its own rows."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.replicas import REPLICA_AXIS
from jaxdist.steps import _passes
from jaxdist.steps._loss_trace import LossTrace, Task
from jaxdist.steps._passes import Pass, Start
from jaxdist.steps.per_replica._mapping import forward


@dataclasses.dataclass(frozen=True)
class Padded:
    """Every replica runs the same number of rows. Only for a loss that keeps them apart.

    Attributes:
        traces: The loss for each micro-batch.
        shares_keys: Whether that loss draws each row's random numbers with the replica's number,
            so that all can have the same keys. They then also make the same changes to the model.
    """

    spreads: ClassVar[bool] = False

    traces: Sequence[LossTrace]
    shares_keys: bool

    def run(self, task: Task, start: Start, batch: Any, count: jax.Array) -> Pass:
        real = jnp.arange(sum(len(trace.inputs.real) for trace in self.traces)) < count
        if self.shares_keys:
            return _passes.run(
                task, start, batch, real, self.traces, 0, functools.partial(forward, task)
            )
        return _with_own_keys(task, start, batch, real, self.traces)


@dataclasses.dataclass(frozen=True)
class TrueSizes:
    """Each replica runs just its real rows, so that no padding reaches a loss that mixes them.

    Attributes:
        by_count: For each number of rows that a replica has, the loss for each micro-batch.
    """

    spreads: ClassVar[bool] = True
    shares_keys: ClassVar[bool] = False

    by_count: Mapping[int, Sequence[LossTrace]]

    @property
    def traces(self) -> Sequence[LossTrace]:
        return self.by_count[max(self.by_count)]

    def run(self, task: Task, start: Start, batch: Any, count: jax.Array) -> Pass:
        def branch(rows: int) -> Pass:
            if not rows:
                return _passes.nothing(task, start, self.traces)
            return _with_own_keys(task, start, batch, jnp.ones(rows, bool), self.by_count[rows])

        counts = sorted(self.by_count)
        if len(counts) == 1:
            return branch(counts[0])
        branches = [functools.partial(branch, rows) for rows in counts]
        return lax.switch((jnp.array(counts) < count).sum(), branches)


OwnRows = Padded | TrueSizes


def _with_own_keys(
    task: Task, start: Start, batch: Any, real: jax.Array, traces: Sequence[LossTrace]
) -> Pass:
    replica, shared = lax.axis_index(REPLICA_AXIS), start.model
    if task.layout.mesh.size > 1:
        start = start._replace(model=_passes.with_streams_folded(task, shared, replica))
    first = replica * task.setup.micro_batches
    result = _passes.run(task, start, batch, real, traces, first, functools.partial(forward, task))
    # A stream whose key was replaced moves on in a way that all replicas share.
    replaced = [name for name in _passes.stream_keys(task, shared) if name in result.changed]
    moved_on = {name: _passes.fold_in(shared[name], 2**31 - 1) for name in replaced}
    return result._replace(changed=result.changed | moved_on)
