"""Runs a function of the model on whole batches."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist import _names
from jaxdist.placement import WHOLE, Call, Rows
from jaxdist.steps import _passes
from jaxdist.steps._loss_trace import Task, cast_types
from jaxdist.steps._state import global_values
from jaxdist.steps.whole_batch import as_only_replica, row_places, true_rows


def predictor(task: Task, fn: Callable[[Any, Any], Any], like: Rows) -> Callable[..., Any]:
    """Returns `predict(buffers, rows, number)` for batches with the sizes of `like`."""
    setup, layout = task.setup, task.layout
    deal, size = like.deal(like.least_share()), like.size

    def apply(inputs: tuple[Any, Any]) -> Any:
        model = layout.skeleton.merge(inputs[0])
        for module in _names.modules(model):
            module.eval()
        with jax.sharding.use_abstract_mesh(_abstract(setup.user_mesh)):
            return fn(model, inputs[1])

    def run(buffers: Sequence[jax.Array], batch: Any, places: Any, number: Any) -> Any:
        model = _passes.start_of(task, global_values(layout, buffers), number).model
        model |= {name: model[name].astype(dtype) for name, dtype in cast_types(task).items()}
        results = as_only_replica(apply)((model, true_rows(task, batch, places, size)))
        for path, leaf in jax.tree.leaves_with_path(results):
            if leaf.shape[:1] != (size,):
                raise ValueError(
                    f"fn's result{jax.tree_util.keystr(path)} has shape {leaf.shape}, but the "
                    f"batch has {size} rows. Return arrays with the rows on the first axis."
                )
        return jnp.zeros(()), results

    whole = layout.sharding(WHOLE)
    call = Call("predict", layout.mesh, run, "sharded", out_shardings=whole)

    def predict(buffers: Sequence[jax.Array], rows: Rows, number: int) -> Any:
        return call(buffers, rows.place(deal), row_places(whole, deal), np.int32(number))[1]

    return predict


def _abstract(mesh: jax.sharding.Mesh | None) -> jax.sharding.AbstractMesh:
    return jax.sharding.AbstractMesh((), ()) if mesh is None else mesh.abstract_mesh
