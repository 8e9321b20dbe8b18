"""Runs the loss and its gradient over some rows, a micro-batch at a time."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.data import map_rows
from jaxdist.losses import Sums, safe_divide
from jaxdist.placement import is_key
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.states import Arrays, Layout, Tree, scaled
from jaxdist.steps.loss._trace import Inputs, LossTrace, Outputs, cast_like

Forward = Callable[[Inputs], Outputs]


class LossPass(NamedTuple):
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


class Outset(NamedTuple):
    """What all micro-batches of a step start from.

    Attributes:
        streams: The keys of the model's random streams.
        trained: The weights whose gradient is wanted.
        overwritten: The arrays whose gradient is their next value.
        kept: The arrays whose change lasts from one micro-batch to the next, and is returned.
    """

    model: Arrays
    key: jax.Array
    step: jax.Array
    streams: Sequence[str]
    trained: Sequence[str] = ()
    overwritten: Sequence[str] = ()
    kept: Sequence[str] = ()
    loss_scale: jax.Array | None = None
    refolded: Sequence[str] = ()  # The streams that each micro-batch folds its number into.
    pools_divisor: bool = False  # Whether all replicas divide their losses by the same number.
    divisor: int | None = None  # What all micro-batches divide theirs by, if not by their own size.

    def with_streams_folded(self, data: Any) -> "Outset":
        return self._replace(model=_folded(self.model, self.streams, data))


def training_start(layout: Layout, tree: Tree, traces: Sequence[LossTrace]) -> Outset:
    overwritten = sorted(layout.skeleton.overwritten)
    written = sorted({*overwritten, *(name for trace in traces for name in trace.outputs.changed)})
    key, streams = jax.random.fold_in(tree.seed, tree.step), _stream_keys(layout, tree.model)
    scale = None if tree.loss_scale is None else tree.loss_scale[0]
    return Outset(tree.model, key, tree.step, streams, layout.trained, overwritten, written, scale)


def evaluation_start(layout: Layout, tree: Tree, batch_number: Any) -> Outset:
    """The streams do not advance, so each batch and micro-batch gets keys of its own for them."""
    number = -1 - batch_number  # Negative, to keep these keys apart from those of training.
    key, streams = jax.random.fold_in(tree.seed, number), _stream_keys(layout, tree.model)
    return Outset(tree.model, key, tree.step, streams, refolded=streams).with_streams_folded(number)


def fold_in(keys: jax.Array, data: Any) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (0, None))(keys.reshape(-1), data).reshape(keys.shape)


def slice_sizes(rows: int, parts: int) -> list[int]:
    """Returns the sizes that `np.array_split` gives, without the empty ones."""
    return [rows // parts + (i < rows % parts) for i in range(min(rows, parts))]


def run(
    start: Outset,
    batch: Any,
    real: jax.Array,
    traces: Sequence[LossTrace],
    forward: Callable[[LossTrace], Forward],
    first_index: Any = 0,
    arrange: Callable[[jax.Array], jax.Array] = lambda stacked: stacked,
) -> LossPass:
    """Adds up consecutive slices of the rows.

    Args:
        start: The model and the key.
        batch: The rows. There may be more than the slices take.
        real: Marks those that are no padding.
        traces: The loss for each slice, which gives its size.
        forward: Wraps the loss.
        first_index: Is folded into the first slice's key, and counts up from there.
        arrange: Is applied to each array of `[slices, rows, ...]`.
    """

    def one(trace: LossTrace, model: Arrays, index: Any, rows: Any) -> LossPass:
        inputs = Inputs(model, *rows, jax.random.fold_in(start.key, index), start.step)  # type: ignore[call-arg]
        result = _single(start, trace, forward(trace), inputs)
        return result._replace(changed={n: result.changed.get(n, model[n]) for n in start.kept})

    if len(traces) == 1:
        rows = map_rows(lambda x: x[: traces[0].rows], (batch, real))
        return one(traces[0], start.model, first_index, rows)

    def add_alike(total: LossPass, trace: LossTrace, done: int, count: int) -> LossPass:
        row = sum(earlier.rows for earlier in traces[:done])
        stacked = _stacked((batch, real), row, count, trace.rows, arrange)

        def add(i: jax.Array, total: LossPass) -> LossPass:
            rows = map_rows(lambda x: lax.dynamic_index_in_dim(x, i, keepdims=False), stacked)
            index = first_index + done + i
            model = _folded(start.model | total.changed, start.refolded, index)
            return _added(total, one(trace, model, index, rows), start.divisor is None)

        return lax.fori_loop(0, count, add, total)

    total = nothing(start, traces[0], _wide_zeros)
    for trace, count in collections.Counter(traces).items():
        total = add_alike(total, trace, traces.index(trace), count)
    if start.divisor is None:
        scale = safe_divide(1, total.divisor)
        total = total._replace(grads={name: scaled(g, scale) for name, g in total.grads.items()})
    return total._replace(grads=cast_like(total.grads, start.model))


def nothing(start: Outset, like: LossTrace, zeros: Callable[..., Any] = jnp.zeros_like) -> LossPass:
    """Returns the pass over no rows."""
    sums = jax.tree.map(zeros, like.outputs.summed.sums)
    grads = {name: zeros(start.model[name]) for name in start.trained}
    changed = {name: start.model[name] for name in start.kept}
    return LossPass(sums, grads, jnp.zeros_like(sums["loss"]["weight"]), changed)


def _stream_keys(layout: Layout, model: Arrays) -> list[str]:
    return [name for name in model if name in layout.skeleton.streams and is_key(model[name])]


def _folded(model: Arrays, streams: Sequence[str], data: Any) -> Arrays:
    return model | {name: fold_in(model[name], data) for name in streams}


def _single(start: Outset, trace: LossTrace, forward: Forward, inputs: Inputs) -> LossPass:
    def objective(varied: Arrays) -> tuple[jax.Array, LossPass]:
        model = cast_like(inputs.model | varied, trace.inputs.model)
        summed, changed = forward(inputs._replace(model=model))
        total = summed.sums["loss"]["total"]
        size = summed.magnitude if trace.summary.is_weighted else trace.summary.count
        divisor = jnp.asarray(size if start.divisor is None else start.divisor, total.dtype)
        divisor = lax.pmean(divisor, REPLICA_AXIS) if start.pools_divisor else divisor
        mean = total / jnp.where(divisor == 0, 1, divisor)
        result = LossPass(summed.sums, {}, divisor, cast_like(changed, inputs.model))
        return mean if start.loss_scale is None else mean * start.loss_scale, result

    varied = {name: inputs.model[name] for name in (*start.trained, *start.overwritten)}
    found, result = jax.grad(objective, has_aux=True)(varied) if varied else objective({})
    grads = {name: found[name].conj() for name in start.trained}
    if start.loss_scale is not None:
        grads = {name: scaled(grad, 1 / start.loss_scale) for name, grad in grads.items()}
    changed = result.changed | {name: found[name] for name in start.overwritten}
    return result._replace(grads=grads, changed=changed)


def _wide_zeros(like: Any) -> jax.Array:
    return jnp.zeros(like.shape, jnp.float32 if like.dtype.itemsize < 4 else like.dtype)


def _stacked(rows: Any, first: int, count: int, size: int, arrange: Callable[..., Any]) -> Any:
    def stack(x: jax.Array) -> jax.Array:
        return arrange(x[first : first + count * size].reshape(count, size, *x.shape[1:]))

    return map_rows(stack, rows)


def _added(total: LossPass, part: LossPass, has_own_divisor: bool) -> LossPass:
    grads, divisor = cast_like(part.grads, total.grads), part.divisor
    if has_own_divisor:
        grads = {name: scaled(grad, part.divisor) for name, grad in grads.items()}
        divisor = total.divisor + part.divisor
    sums, grads = jax.tree.map(jnp.add, (total.sums, total.grads), (part.sums, grads))
    return LossPass(sums, grads, divisor, part.changed)
