"""The training step as a function of named arrays, for people and tools to read."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxdist import data
from jaxdist.data import BatchShapes
from jaxdist.states import planned_again, split_buffers
from jaxdist.steps._plan import Task, plan_step
from jaxdist.steps.programs import Guard


def named_step(
    task: Task, shapes: BatchShapes, sizes: tuple[int, ...], has_room: bool
) -> tuple[Callable[..., Any], dict[str, Any], Any]:
    """Returns `step(variables, batch)` with the shapes of its two arguments.

    It computes and sends what the planned step does, but takes each weight by itself, under the
    name that it has in a bundle. Where replicas keep their own copies, they start from equal ones.
    """
    layout = planned_again(task.options, task.layout, pack=False)
    plan = plan_step(dataclasses.replace(task, layout=layout), shapes, sizes, has_room)
    plan = dataclasses.replace(plan, carried=None)
    split, table = plan.view.assign(shapes, layout.topology)
    guard = np.full((layout.replicas,) * len(plan.report_spec), Guard.OFF, np.int32)

    model = task.layout.abstract.model
    labels = {key: key.name for key in task.layout.entries if key.field == "model"}
    others = (key for key in task.layout.entries if key not in labels)
    labels |= {key: f"trainer/{key.label}" if key.label in model else key.label for key in others}

    def train_step(variables: Mapping[str, jax.Array], batch: Any) -> dict[str, Any]:
        values = {key: variables[label] for key, label in labels.items()}
        buffers = tuple(buffer.join_global(values) for buffer in layout.buffers)
        marked = shapes.form.treedef.unflatten(jax.tree.leaves(batch))
        report, buffers = plan.program(plan, buffers, marked, table, guard)
        new = split_buffers(layout, buffers)
        state = {label: new[key] for key, label in labels.items()}
        return {"metrics": report.metrics, "state": state}

    variables = {label: layout.entries[key].abstract for key, label in labels.items()}
    return train_step, variables, data.bare(shapes.form.abstract(split.share * layout.mesh.size))
