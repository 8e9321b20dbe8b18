"""Traces the user's loss function, once for each number of rows."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxdist import _names, data, jaxprs, placement
from jaxdist._memo import memoized
from jaxdist.data import Form
from jaxdist.jaxprs.rows import with_own_draws
from jaxdist.losses import Loss, LossSummary, Summed, summarize
from jaxdist.options import LossFn, call_loss
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.states import Arrays, Layout
from jaxdist.steps.loss import _writes


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """A function of the model, and the surroundings that it is traced in.

    Attributes:
        training: What its argument `train` gets. If False, NNX modules are in eval mode.
        knows_mode: Whether it can tell training from evaluation, or was written for one of them.
        dtype: The type that it gets the weights in, or None for the stored one.
        mesh: The mesh that it runs under, if the user gave one.
        axis_names: The names under which it finds the replicas.
        scopes: Is entered with the model around each call, to name its operations.
    """

    fn: LossFn
    layout: Layout
    training: bool
    knows_mode: bool
    dtype: np.dtype | None
    mesh: Mesh | None
    axis_names: tuple[str, ...]
    scopes: Callable[[Any], Any] = contextlib.nullcontext

    def live_model(self, arrays: Mapping[str, jax.Array]) -> Any:
        live = self.layout.skeleton.merge(arrays)
        for module in () if self.training else _names.modules(live):
            module.eval()
        return live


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
        inputs: Their shapes and types. Weights have the type that the jaxpr takes.
        outputs: Their shapes and types.
    """

    jaxpr: Any
    inputs: Inputs
    outputs: Outputs
    summary: LossSummary
    axis_names: tuple[str, ...]

    @property
    def rows(self) -> int:
        return len(self.inputs.real)

    @property
    def uses_replica_axis(self) -> bool:
        return jaxprs.uses_axis(self.jaxpr, *self.axis_names)

    @memoized
    def with_own_draws(self, places: frozenset[Any], replicas: int) -> "LossTrace":
        """Returns the loss that folds the replica's number into the draws at those places."""
        jaxpr = with_own_draws(self.jaxpr, places, (REPLICA_AXIS, replicas))
        return dataclasses.replace(self, jaxpr=jaxpr) if places else self

    def __call__(self, inputs: Inputs) -> Outputs:
        flat = jaxprs.evaluate(self.jaxpr, jax.tree.leaves(inputs))
        return jax.tree.unflatten(jax.tree.structure(self.outputs), flat)


@memoized
def trace_loss(objective: Objective, form: Form, rows: int, replicas: int) -> LossTrace:
    """Traces the loss on so many rows, with `REPLICA_AXIS` of the size `replicas`."""
    specs = objective.layout.abstract
    real = jax.ShapeDtypeStruct((rows,), bool)
    inputs = Inputs(_cast_model(objective), form.abstract(rows), real, specs.seed, specs.step)
    jaxpr, outputs, summary = _trace(objective, inputs, replicas)
    written = {n: specs.model[n] for n in outputs.changed if inputs.model[n] != specs.model[n]}
    if written:  # A moving average, such as a teacher, would stand still in 16 bits.
        inputs = inputs._replace(model=inputs.model | written)
        jaxpr, outputs, summary = _trace(objective, inputs, replicas)
    if objective.training:
        _writes.require_storable(objective.layout, outputs.changed)
    else:
        _writes.require_eval_mode(objective.layout, outputs.changed)
    jaxpr, model = _in_mixed_precision(objective, jaxpr, inputs.model)
    return LossTrace(jaxpr, inputs._replace(model=model), outputs, summary, objective.axis_names)


def trace_model(objective: Objective, form: Form, rows: int) -> Callable[[Arrays, Any], Any]:
    """Returns `fn(model, batch)` as a function of the stored arrays, for whole batches."""

    def run(model: Arrays, batch: Any) -> Any:
        return objective.fn(objective.live_model(model), data.bare(batch))

    model = _cast_model(objective)
    jaxpr, shapes = _jaxpr_of(objective, run, 1, model, form.abstract(rows))
    jaxpr, types = _in_mixed_precision(objective, jaxpr, model)

    def apply(model: Arrays, batch: Any) -> Any:
        flat = jaxprs.evaluate(jaxpr, jax.tree.leaves((cast_like(model, types), batch)))
        return jax.tree.unflatten(jax.tree.structure(shapes), flat)

    return apply


def cast_like(arrays: Mapping[str, jax.Array], like: Mapping[str, Any]) -> Arrays:
    return {
        name: x if placement.is_key(x) else jax.lax.convert_element_type(x, like[name].dtype)
        for name, x in arrays.items()
    }


def _weights(objective: Objective) -> set[str]:
    """Returns the arrays that `compute_dtype` applies to."""
    layout = objective.layout
    names = {*layout.skeleton.params, *layout.trained} if objective.dtype else ()
    return {n for n in names if jnp.issubdtype(layout.abstract.model[n].dtype, jnp.floating)}


def _cast_model(objective: Objective) -> dict[str, Any]:
    stored: dict[str, Any] = objective.layout.abstract.model
    return stored | {
        name: stored[name].update(dtype=objective.dtype) for name in _weights(objective)
    }


def _in_mixed_precision(
    objective: Objective, jaxpr: Any, model: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Takes a jaxpr whose first inputs are `model`, and returns it with the types that it takes."""
    names, weights, layout = sorted(model), _weights(objective), objective.layout
    if not weights:
        return jaxpr, dict(model)
    places = {i: name for i, name in enumerate(names) if name in weights}
    others = range(len(names), len(jaxpr.in_avals))
    jaxpr = jaxprs.with_narrow_products(jaxpr, places, others, objective.dtype)
    stored, frozen = layout.abstract.model, weights - set(layout.trained)
    rounded = {
        i: stored[name].dtype
        for i, name in places.items()
        if name in frozen and stored[name].dtype.itemsize > model[name].dtype.itemsize
    }
    jaxpr, widened = jaxprs.with_unrounded(jaxpr, rounded) if rounded else (jaxpr, ())
    return jaxpr, {**model, **{names[i]: stored[names[i]] for i in widened}}


def _jaxpr_of(objective: Objective, fn: Callable[..., Any], replicas: int, *args: Any) -> Any:
    axes = [(name, replicas) for name in objective.axis_names]
    try:
        with placement.tracing_on(objective.mesh, "tracing the loss"):
            return jax.make_jaxpr(fn, axis_env=axes, return_shape=True)(*args)
    except NameError as error:
        if "unbound axis name" not in str(error):
            raise
        known = " or ".join(map(repr, objective.axis_names))
        raise NameError(
            f"{error}\nThe replicas' axis is called {known}. If the model has another name for it, "
            "pass that to DataParallel as axis_name=."
        ) from error


def _trace(objective: Objective, inputs: Inputs, replicas: int) -> tuple[Any, Outputs, LossSummary]:
    skeleton = objective.layout.skeleton

    def run(inputs: Inputs) -> tuple[Outputs, LossSummary]:
        live = objective.live_model(inputs.model)
        given = {"train": objective.training, "step": inputs.step}
        with objective.scopes(live):
            loss = call_loss(objective.fn, live, data.bare(inputs.batch), inputs.key, **given)
        loss = loss if isinstance(loss, Loss) else Loss(loss)
        summed, summary = summarize(loss, inputs.real)
        replaced = {}
        # A loss that cannot know of an evaluation, and returns new state, is in training mode.
        if objective.training or (not objective.knows_mode and loss.model is not None):
            replaced = _writes.replaced(skeleton, inputs.model, live, loss.model)
        return Outputs(summed, replaced), summary

    jaxpr, (outputs, summary) = _jaxpr_of(objective, run, replicas, inputs)
    jaxpr, changed = _writes.without_copies(jaxpr, sorted(inputs.model), outputs.changed)
    return jaxpr, Outputs(outputs.summed, changed), summary
