"""Runs a function of the model on whole batches."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist import placement
from jaxdist._memo import memoized
from jaxdist.data import Batch, BatchShapes
from jaxdist.placement import WHOLE, Call
from jaxdist.steps.loss import Objective, as_only_replica, evaluation_start, trace_model, true_rows


@memoized
def predictor(objective: Objective, shapes: BatchShapes) -> Callable[..., Any]:
    """Returns `predict(buffers, batch, number)` for batches of these shapes."""
    layout, size, split = objective.layout, shapes.size, shapes.split(shapes.least_share())
    topology, whole = layout.topology, layout.topology.sharding(WHOLE)
    apply = as_only_replica(trace_model(objective, shapes.form, size), objective.axis_names)

    def run(buffers: Sequence[jax.Array], batch: Any, places: Any, number: Any) -> Any:
        model = evaluation_start(layout, layout.unpack_model(buffers), number).model
        results = apply(model, true_rows(topology, topology.batch_axes, batch, places, size))
        for path, leaf in jax.tree.leaves_with_path(results):
            if leaf.shape[:1] != (size,) if shapes.form.has_rows else not leaf.ndim:
                raise ValueError(
                    f"fn's result{jax.tree_util.keystr(path)} has shape {leaf.shape}, but the "
                    f"batch has {size} rows. Return arrays with the rows on the first axis."
                )
        return jnp.zeros(()), results

    call = Call("predict", layout.mesh, run, "sharded", out_shardings=whole)
    places = None if (real := split.real_rows()) is None else placement.place(real, whole)

    def predict(buffers: Sequence[jax.Array], batch: Batch, number: int) -> Any:
        return call(buffers, batch.place(split), places, np.int32(number))[1]

    return predict
