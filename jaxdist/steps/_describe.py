"""The training step as a function of named arrays, for people and tools to read."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist.placement import Rows, count_table, raw
from jaxdist.steps._choice import Steps
from jaxdist.steps._loss_trace import Task
from jaxdist.steps._named import split_buffers
from jaxdist.steps.packing import MODEL, Placement, planned_again, under


def named_step(
    task: Task, steps: Steps, rows: Rows
) -> tuple[Callable[..., Any], dict[str, Any], Any]:
    """Returns `step(variables, batch)` with the shapes of its two arguments.

    It computes and sends what the step of `steps` does, but takes each weight by itself, under the
    name that it has in a bundle. Where replicas keep their own copies, they start from equal ones.
    """
    specs = task.layout.abstract()
    layout = planned_again(task.setup, task.layout, pack=False)
    unpacked = Steps(dataclasses.replace(task, layout=layout), rows, warn=lambda message: None)
    step, size = unpacked.peek(rows, like=steps), layout.mesh.size
    own, deal = layout.names(Placement.PER_REPLICA), step.deal(rows)
    table: np.ndarray | None = deal.real_rows() if step.view == "whole" else count_table(deal)

    model = under(MODEL, specs)
    labels = {MODEL + name: name for name in model}
    labels |= {n: f"trainer/{n}" if n in model else n for n in specs if n not in labels}

    def train_step(variables: Mapping[str, jax.Array], batch: Any) -> dict[str, Any]:
        arrays = {name: raw(variables[label]) for name, label in labels.items()}
        arrays |= {
            name: jnp.broadcast_to(arrays[name], (layout.replicas, *arrays[name].shape))
            for name in own
        }
        buffers = tuple(buffer.join(arrays, size) for buffer in layout.buffers)
        report, buffers = step.fn(buffers, batch, table)
        new = split_buffers(layout, buffers)
        state = {label: new[name] for name, label in labels.items()}
        return {"metrics": report.metrics, "state": state}

    variables = {label: specs[name] for name, label in labels.items()}
    return train_step, variables, rows.abstract(deal.share * size)
