"""The training step as a function of named arrays, for people and tools to read."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxdist.placement import Rows, count_table, raw
from jaxdist.steps._named import split_buffers
from jaxdist.steps._setup import Setup
from jaxdist.steps.packing import MODEL, Layout, Placement, plan_layout, under
from jaxdist.steps.per_replica._step import TrainStep


def named_step(
    setup: Setup, layout: Layout, rows: Rows, share: int
) -> tuple[Callable[..., Any], dict[str, Any], Any]:
    """Returns `step(variables, batch)` with the shapes of its two arguments.

    It computes and sends what the compiled step does, but takes each weight by itself, under the
    name that it has in a bundle. Where replicas keep their own copies, they start from equal ones.
    """
    specs = layout.abstract()
    layout = plan_layout(setup, layout.skeleton, under(MODEL, specs), pack=False)
    step, size = TrainStep(setup, layout), layout.mesh.size
    own = layout.names(Placement.PER_REPLICA)
    table = count_table(rows.counts(share))

    model = under(MODEL, specs)
    labels = {MODEL + name: name for name in model}
    labels |= {n: f"trainer/{n}" if n in model else n for n in specs if n not in labels}

    def train_step(variables: Mapping[str, jax.Array], batch: Any) -> dict[str, Any]:
        arrays = {name: raw(variables[label]) for name, label in labels.items()}
        arrays |= {
            name: jnp.broadcast_to(arrays[name], (size, *arrays[name].shape)) for name in own
        }
        buffers = tuple(buffer.join(arrays, size) for buffer in layout.buffers)
        metrics, buffers = step.spmd(buffers, batch, table)
        new = split_buffers(layout, buffers)
        return {"metrics": metrics, "state": {label: new[name] for name, label in labels.items()}}

    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), rows.abstract(share))
    return train_step, {label: specs[name] for name, label in labels.items()}, batch
