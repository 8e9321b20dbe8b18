"""Runs a model over many batches without training it."""

import collections
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist import cluster, steps
from jaxdist.placement import Rows
from jaxdist.steps import Metrics, Step, Task

_NO_ROWS = (
    "There are no rows to {}. If the batches come from an iterator that was read before, pass a "
    "new one."
)


def evaluate(
    step_for: Callable[[Rows], Step], buffers: Sequence[jax.Array], batches: Iterable[Rows]
) -> Metrics:
    pending: collections.deque[Any] = collections.deque()
    totals = step = None

    def collect(leave: int) -> None:
        nonlocal totals
        while len(pending) > leave:
            # In float32 a long evaluation would stop counting.
            sums = jax.tree.map(lambda x: x.astype(np.float64), jax.device_get(pending.popleft()))
            totals = sums if totals is None else jax.tree.map(np.add, totals, sums)

    for number, rows in enumerate(batches):
        step = step_for(rows)
        pending.append(step.evaluate(buffers, rows, number))
        collect(step.call.max_in_flight)
    if step is None:
        raise ValueError(_NO_ROWS.format("evaluate"))
    collect(0)
    return step.summary.finish(jax.tree.map(lambda x: jnp.asarray(x, float), totals))


def predict(
    task: Task,
    fn: Callable[[Any, Any], Any],
    known: dict[Hashable, Any],
    buffers: Sequence[jax.Array],
    batches: Iterable[Rows],
) -> Any:
    """`known` keeps the programs of `fn` from call to call."""
    results: list[Any] = []
    for number, rows in enumerate(batches):
        if (key := (task.layout, rows.signature, rows.groups)) not in known:
            if rows.mesh.is_multi_process:
                cluster.require_same("the batch", rows.facts())
            known[key] = steps.predictor(task, fn, rows)
        results.append(known[key](buffers, rows, number))
        results[-2:-1] = jax.device_get(results[-2:-1])  # While the latest is being computed.
    if not results:
        raise ValueError(_NO_ROWS.format("predict"))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *jax.device_get(results))
