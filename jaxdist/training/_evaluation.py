"""Runs a model over many batches without training it."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist import steps
from jaxdist.data import Batch
from jaxdist.steps import Metrics, Task

_NO_ROWS = (
    "There are no rows to {}. If the batches come from an iterator that was read before, pass a "
    "new one."
)


def evaluate(task: Task, buffers: Sequence[jax.Array], batches: Iterable[Batch]) -> Metrics:
    sizes: dict[str, tuple[int, ...]] = {}  # Each evaluation pads alike, whatever came before.
    pending: collections.deque[Any] = collections.deque()
    totals = step = None

    def collect(leave: int) -> None:
        nonlocal totals
        while len(pending) > leave:
            # In float32 a long evaluation would stop counting.
            sums = jax.tree.map(lambda x: x.astype(np.float64), jax.device_get(pending.popleft()))
            totals = sums if totals is None else jax.tree.map(np.add, totals, sums)

    for number, batch in enumerate(batches):
        form = batch.shapes.form.name
        step, _, sizes[form] = steps.next_step(task, batch.shapes, sizes.get(form, ()))
        pending.append(step(buffers, batch, number))
        collect(step.call.max_in_flight)
    if step is None:
        raise ValueError(_NO_ROWS.format("evaluate"))
    collect(0)
    return step.plan.view.traces[0].summary.finish(
        jax.tree.map(lambda x: jnp.asarray(x, float), totals)
    )


def predict(task: Task, buffers: Sequence[jax.Array], batches: Iterable[Batch]) -> Any:
    results: list[Any] = []
    for number, batch in enumerate(batches):
        results.append(steps.predictor(task.objective, batch.shapes)(buffers, batch, number))
        _require_alike(results[0], results[-1], number)
        results[-2:-1] = jax.device_get(results[-2:-1])  # While the latest is being computed.
    if not results:
        raise ValueError(_NO_ROWS.format("predict"))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *jax.device_get(results))


def _require_alike(first: Any, latest: Any, number: int) -> None:
    for (path, a), b in zip(jax.tree.leaves_with_path(first), jax.tree.leaves(latest), strict=True):
        if a.shape[1:] != b.shape[1:]:
            raise ValueError(
                f"fn's result{jax.tree_util.keystr(path)} has rows of shape {b.shape[1:]} for "
                f"batch {number}, but {a.shape[1:]} for batch 0, so they do not fit in one array. "
                "Pad the result to one shape in fn, or call predict for each batch."
            )
