"""Runs the loss and its gradient over some rows, a micro-batch at a time."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.losses import Sums, safe_divide
from jaxdist.placement import is_key, map_rows
from jaxdist.steps._loss_trace import Arrays, Inputs, LossTrace, Outputs, Task
from jaxdist.steps.packing import LOSS_SCALE, MODEL, scaled, under

Forward = Callable[[Inputs], Outputs]


class Pass(NamedTuple):
    """What some rows give.

    Attributes:
        grads: The gradient of the weighted sum of the losses, divided by `divisor`. That keeps it
            at the size of a mean, which 16-bit floats need, whatever the scale of the weights.
        changed: The arrays of the model that the loss function changed.
    """

    sums: Sums
    grads: Arrays
    divisor: jax.Array
    changed: Arrays


class Start(NamedTuple):
    """What all micro-batches of a step start from."""

    model: Arrays
    key: jax.Array
    step: jax.Array
    loss_scale: jax.Array | None


def start_of(task: Task, values: Mapping[str, jax.Array], batch_number: Any = None) -> Start:
    """Reads the state. In an evaluation, each batch gets random numbers of its own."""
    model, step = under(MODEL, values), values["step"]
    if task.training:
        scale = values[LOSS_SCALE][0] if LOSS_SCALE in values else None
        return Start(model, jax.random.fold_in(values["seed"], step), step, scale)
    number = -1 - batch_number  # Negative, to keep these keys apart from those of training.
    model = with_streams_folded(task, model, number)
    return Start(model, jax.random.fold_in(values["seed"], number), step, None)


def stream_keys(task: Task, model: Arrays) -> list[str]:
    return [n for n in model if n in task.layout.skeleton.streams and is_key(model[n])]


def fold_in(keys: jax.Array, data: Any) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (0, None))(keys.reshape(-1), data).reshape(keys.shape)


def with_streams_folded(task: Task, model: Arrays, data: Any) -> Arrays:
    return model | {name: fold_in(model[name], data) for name in stream_keys(task, model)}


def slice_sizes(rows: int, parts: int) -> list[int]:
    """Returns the sizes that `np.array_split` gives, without the empty ones."""
    return [rows // parts + (i < rows % parts) for i in range(min(rows, parts))]


def run(
    task: Task,
    start: Start,
    batch: Any,
    real: jax.Array,
    traces: Sequence[LossTrace],
    first_index: Any = 0,
    forward: Callable[[LossTrace], Forward] = lambda trace: trace,
    arrange: Callable[[jax.Array], jax.Array] = lambda stacked: stacked,
) -> Pass:
    """Adds up consecutive slices of the rows.

    Args:
        task: Without `training`, there are no gradients.
        start: The model and the key.
        batch: The rows. There may be more than the slices take.
        real: Marks those that are no padding.
        traces: The loss for each slice, which gives its size.
        first_index: Is folded into the first slice's key, and counts up from there.
        forward: Wraps the loss.
        arrange: Is applied to each array of `[slices, rows, ...]`.
    """
    changed = {n: start.model[n] for n in _changed_names(task, traces)}

    def one(trace: LossTrace, model: Arrays, index: Any, rows: Any) -> Pass:
        key = jax.random.fold_in(start.key, index)
        if not task.training and len(traces) > 1:  # An evaluation does not advance the streams.
            model = with_streams_folded(task, model, index)
        inputs = Inputs(model, rows[0], rows[1], key, start.step)
        result = _single(task, trace, forward(trace), inputs, start.loss_scale)
        return result._replace(changed={n: result.changed.get(n, model[n]) for n in changed})

    if len(traces) == 1:
        size = len(traces[0].inputs.real)
        return one(traces[0], start.model, first_index, map_rows(lambda x: x[:size], (batch, real)))

    sums = jax.tree.map(_wide_zeros, traces[0].outputs.summed.sums)
    grads = {name: _wide_zeros(start.model[name]) for name in task.layout.trained if task.training}
    total = Pass(sums, grads, jnp.zeros_like(sums["loss"]["weight"]), changed)

    def add_alike(total: Pass, trace: LossTrace, done: int, count: int) -> Pass:
        row = sum(len(earlier.inputs.real) for earlier in traces[:done])
        stacked = _stacked((batch, real), row, count, len(trace.inputs.real), arrange)

        def add(i: jax.Array, total: Pass) -> Pass:
            rows = map_rows(lambda x: lax.dynamic_index_in_dim(x, i, keepdims=False), stacked)
            model = start.model | total.changed
            return _added(total, one(trace, model, first_index + done + i, rows))

        return lax.fori_loop(0, count, add, total)

    for trace, count in collections.Counter(traces).items():
        total = add_alike(total, trace, traces.index(trace), count)
    scale = safe_divide(1, total.divisor)
    grads = {
        name: scaled(g, scale).astype(start.model[name].dtype) for name, g in total.grads.items()
    }
    return total._replace(grads=grads)


def nothing(task: Task, start: Start, traces: Sequence[LossTrace]) -> Pass:
    """Returns the pass of a replica that has no rows, to match those that `traces` give."""
    sums = jax.tree.map(jnp.zeros_like, traces[0].outputs.summed.sums)
    grads = {
        name: jnp.zeros_like(start.model[name]) for name in task.layout.trained if task.training
    }
    changed = {name: start.model[name] for name in _changed_names(task, traces)}
    return Pass(sums, grads, jnp.zeros_like(sums["loss"]["weight"]), changed)


def _changed_names(task: Task, traces: Sequence[LossTrace]) -> list[str]:
    written = (name for trace in traces for name in trace.outputs.changed)
    return sorted({*written, *task.layout.skeleton.overwritten}) if task.training else []


def _single(
    task: Task, trace: LossTrace, forward: Forward, inputs: Inputs, loss_scale: jax.Array | None
) -> Pass:
    def objective(varied: Arrays) -> tuple[jax.Array, Pass]:
        model = {n: _as(a, trace.inputs.model[n]) for n, a in (inputs.model | varied).items()}
        summed, changed = forward(inputs._replace(model=model))
        total = summed.sums["loss"]["total"]
        size = summed.magnitude if trace.summary.is_weighted else trace.summary.count
        divisor = jnp.asarray(size, total.dtype)
        changed = {name: _as(array, inputs.model[name]) for name, array in changed.items()}
        mean = total / jnp.where(divisor == 0, 1, divisor)
        result = Pass(summed.sums, {}, divisor, changed)
        return mean if loss_scale is None else mean * loss_scale, result

    if not task.training:
        return objective({})[1]
    overwritten = sorted(task.layout.skeleton.overwritten)
    varied = {name: inputs.model[name] for name in (*task.layout.trained, *overwritten)}
    found, result = jax.grad(objective, has_aux=True)(varied)
    grads = {name: found[name].conj() for name in task.layout.trained}
    if loss_scale is not None:
        grads = {name: scaled(grad, 1 / loss_scale) for name, grad in grads.items()}
    return result._replace(grads=grads, changed=result.changed | {n: found[n] for n in overwritten})


def _as(array: jax.Array, like: Any) -> jax.Array:
    return array if is_key(array) else lax.convert_element_type(array, like.dtype)


def _wide_zeros(like: Any) -> jax.Array:
    return jnp.zeros(like.shape, jnp.float32 if like.dtype.itemsize < 4 else like.dtype)


def _stacked(rows: Any, first: int, count: int, size: int, arrange: Callable[..., Any]) -> Any:
    def stack(x: jax.Array) -> jax.Array:
        return arrange(x[first : first + count * size].reshape(count, size, *x.shape[1:]))

    return map_rows(stack, rows)


def _added(total: Pass, part: Pass) -> Pass:
    grads = {
        name: grad + scaled(part.grads[name].astype(grad.dtype), part.divisor)
        for name, grad in total.grads.items()
    }
    sums = jax.tree.map(jnp.add, total.sums, part.sums)
    return Pass(sums, grads, total.divisor + part.divisor, part.changed)
