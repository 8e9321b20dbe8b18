"""Traces the user's loss function, once for each number of rows."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdist import _names, jaxprs, placement
from jaxdist.losses import Loss, Summary, Summed, summarize
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.steps import _writes
from jaxdist.steps._setup import LossFn, Setup, keywords_of
from jaxdist.steps.packing import MODEL, Layout, under

Arrays = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Task:
    """What a step is to compute.

    Attributes:
        loss_fn: The trainer's if None.
        scopes: Is entered with the model around each call of the loss, to name its operations.
        moves_activations: Whether split weights stay where they are, and each device sees all rows.
    """

    setup: Setup
    layout: Layout
    training: bool = True
    loss_fn: LossFn | None = None
    scopes: Callable[[Any], Any] = contextlib.nullcontext
    moves_activations: bool = False

    @property
    def row_axes(self) -> tuple[str, ...]:
        """The axes of the mesh that split the rows of a whole batch."""
        return () if self.moves_activations else self.setup.batch_axes


class Inputs(NamedTuple):
    model: Arrays
    batch: Any
    real: Any  # Marks the rows that are no padding.
    key: Any
    step: Any


class Outputs(NamedTuple):
    summed: Summed
    changed: Arrays  # The arrays of the model that the loss function wrote to.


@dataclasses.dataclass(frozen=True, eq=False)
class LossTrace:
    """The loss as a jaxpr, which both the row analysis and the step use.

    Attributes:
        inputs: Their shapes and types. Weights have the type that the loss computes in.
        outputs: Their shapes and types.
    """

    jaxpr: Any
    inputs: Inputs
    outputs: Outputs
    summary: Summary

    def __call__(self, inputs: Inputs) -> Outputs:
        flat = jaxprs.evaluate(self.jaxpr, jax.tree.leaves(inputs))
        return jax.tree.unflatten(jax.tree.structure(self.outputs), flat)


def cast_types(task: Task) -> dict[str, Any]:
    """Returns the weights that `compute_dtype` applies to, with that type."""
    layout, dtype = task.layout, task.setup.compute_dtype
    weights = () if dtype is None else sorted({*layout.skeleton.params, *layout.trained})
    stored = under(MODEL, layout.entries)
    return {n: jnp.dtype(dtype) for n in weights if jnp.issubdtype(stored[n].dtype, jnp.floating)}


def trace_loss(task: Task, batch: Any, replicas: int) -> LossTrace:
    """Traces the loss on an abstract batch, with `REPLICA_AXIS` of the size `replicas`."""
    stored = under(MODEL, task.layout.abstract())
    cast = {name: stored[name].update(dtype=dtype) for name, dtype in cast_types(task).items()}
    trace = _trace(task, stored | cast, batch, replicas)
    if written := cast.keys() & trace.outputs.changed.keys():
        # A moving average, such as a teacher, would stand still in 16 bits.
        trace = _trace(task, stored | {n: cast[n] for n in cast.keys() - written}, batch, replicas)
    return trace


def _trace(task: Task, model: Mapping[str, Any], batch: Any, replicas: int) -> LossTrace:
    loss_fn, layout = task.loss_fn or task.setup.loss_fn, task.layout
    keywords = keywords_of(loss_fn)
    # A loss that cannot know of the evaluation, and returns new state, is in training mode.
    is_blind = not (task.training or task.loss_fn or "train" in keywords)

    def run(inputs: Inputs) -> tuple[Outputs, Summary]:
        live = layout.skeleton.merge(inputs.model)
        for module in () if task.training else _names.modules(live):
            module.eval()
        given = {"train": task.training, "step": inputs.step}
        with task.scopes(live):
            loss = loss_fn(live, inputs.batch, inputs.key, **{n: given[n] for n in keywords})
        loss = loss if isinstance(loss, Loss) else Loss(loss)
        summed, summary = summarize(loss, inputs.real)
        replaced = {}
        if task.training or (is_blind and loss.model is not None):
            replaced = _writes.replaced(layout.skeleton, inputs.model, live, loss.model)
        return Outputs(summed, replaced), summary

    specs = layout.abstract()
    real = jax.ShapeDtypeStruct((placement.count_rows(batch),), bool)
    inputs = Inputs(dict(model), batch, real, specs["seed"], specs["step"])
    with placement.tracing_on(task.setup.user_mesh, "tracing the loss"):
        trace = jax.make_jaxpr(run, axis_env=[(REPLICA_AXIS, replicas)], return_shape=True)
        jaxpr, (outputs, summary) = trace(inputs)
    jaxpr, changed = _writes.without_copies(jaxpr, sorted(model), outputs.changed)
    if task.training:
        _writes.require_storable(layout, changed)
    elif state := [name for name in changed if not _is_nnx_state(layout, name)]:
        raise ValueError(
            f"loss_fn returns a changed {state[0]!r}, so it runs the model in training mode, and "
            "the evaluation would be wrong. Declare `def loss_fn(model, batch, key, *, train)`, "
            "which gets False here, or pass a loss function for the evaluation."
        )
    return LossTrace(jaxpr, inputs, Outputs(outputs.summed, changed), summary)


def _is_nnx_state(layout: Layout, name: str) -> bool:
    """Whether an array belongs to an NNX module, which `eval` has told of the evaluation."""
    return layout.skeleton.kind == "nnx" and hasattr(
        layout.skeleton.boxes(under(MODEL, layout.entries))[name][1], "get_metadata"
    )
