"""Runs the loss function over one replica's rows, a micro-batch at a time."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdist import _names, program
from jaxdist._compat import tracing
from jaxdist.losses import Loss, Summary, Sums, summarize
from jaxdist.placement import is_key
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.steps._setup import LossFn
from jaxdist.steps.packing import Layout

Arrays = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Pass:
    """What one replica learns from its rows.

    Attributes:
        grads: The gradient of the weighted sum of the losses, divided by `count`. That keeps it
            at the size of a mean, which 16-bit floats need, before the total weight is known.
        count: The number of loss values, the same on all replicas.
        backward_order: The weights, in the order in which their gradients are ready.
        changed: The arrays of the model that the loss function changed.
    """

    sums: Sums
    summary: Summary
    grads: Arrays
    count: int
    backward_order: list[str]
    changed: Arrays


def run_pass(
    loss_fn: LossFn,
    layout: Layout,
    model: Arrays,
    batch: Any,
    real: jax.Array,
    key: jax.Array,
    micro_batches: int,
    training: bool,
) -> Pass:
    """Sums losses and metrics and, if `training`, gradients. `real` marks the real rows."""
    replica = lax.axis_index(REPLICA_AXIS)
    stream_keys = [
        name for name in model if name in layout.skeleton.streams and is_key(model[name])
    ]
    own = dict(model)
    if layout.mesh.size > 1:
        own.update({name: _fold_in(model[name], replica) for name in stream_keys})
    summaries: list[Summary] = []

    def forward(params: Arrays, rest: Arrays, batch: Any, real: Any, key: Any) -> Any:
        arrays = {**rest, **params}
        live = layout.skeleton.merge(arrays)
        for module in () if training else _names.modules(live):
            module.eval()
        with program.module_scopes(live):
            loss = loss_fn(live, batch, key)
        loss = loss if isinstance(loss, Loss) else Loss(loss)
        sums, summary = summarize(loss, real)
        summaries.append(summary)
        changed = _changes(layout, arrays, live, loss.model) if training else {}
        return sums["loss"]["total"] / (summary.count * micro_batches), (sums, changed)

    @jax.jit  # Its cache lets the jaxpr be read and then used, with one trace of loss_fn.
    def one(arrays: Arrays, batch: Any, real: Any, index: Any) -> tuple[Arrays, Sums, Arrays]:
        params = {name: arrays[name] for name in layout.trained if training}
        args = (params, arrays, batch, real, jax.random.fold_in(key, index))
        if not training:
            return {}, forward(*args)[1][0], {}
        grads, (sums, changed) = jax.grad(forward, has_aux=True)(*args)
        return {name: grad.conj() for name, grad in grads.items()}, sums, changed

    indices = replica * micro_batches + jnp.arange(micro_batches)
    parts = (*jax.tree.map(lambda x: _cut(x, micro_batches), (batch, real)), indices)
    first = jax.tree.map(lambda x: x[0], parts)
    traced = one.trace(own, *first)
    if micro_batches == 1:
        grads, sums, changed = one(own, *first)
    else:
        grads, sums, changed = _accumulate(one, own, parts, traced.out_info)

    # A stream whose key was replaced moves on in a way that all replicas share.
    changed.update(
        {name: _fold_in(model[name], 2**31 - 1) for name in stream_keys if name in changed}
    )
    ready = _positions(traced.jaxpr.jaxpr)
    ready_at = dict(zip(sorted(grads), ready, strict=False))
    order = sorted((name for name in reversed(model) if name in grads), key=ready_at.__getitem__)
    grads = {name: grads[name] for name in layout.trained if training}
    return Pass(sums, summaries[0], grads, summaries[0].count * micro_batches, order, changed)


def _cut(array: jax.Array, parts: int) -> jax.Array:
    return array.reshape(parts, len(array) // parts, *array.shape[1:])


def _fold_in(keys: jax.Array, data: Any) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (0, None))(keys.reshape(-1), data).reshape(keys.shape)


def _accumulate(
    one: Callable[..., Any], model: Arrays, parts: Any, shapes: Any
) -> tuple[Arrays, Sums, Arrays]:
    def add(carry: Any, part: Any) -> tuple[Any, None]:
        totals, changed = carry
        grads, sums, changed = one({**model, **changed}, *part)
        return (
            jax.tree.map(lambda t, x: t + x.astype(t.dtype), totals, (grads, sums)),
            changed,
        ), None

    def zeros(like: Any) -> jax.Array:
        return jnp.zeros(like.shape, jnp.float32 if like.dtype.itemsize < 4 else like.dtype)

    start = (jax.tree.map(zeros, shapes[:2]), {name: model[name] for name in shapes[2]})
    ((grads, sums), changed), _ = lax.scan(add, start, parts)
    return {name: grad.astype(model[name].dtype) for name, grad in grads.items()}, sums, changed


def _positions(jaxpr: core.Jaxpr) -> list[tuple[int, ...]]:
    """Returns where in a jaxpr each output is computed, looking into jitted functions."""
    where: dict[Any, tuple[int, ...]] = {}
    for i, eqn in enumerate(jaxpr.eqns):
        body = tracing.called_jaxpr(eqn)
        inner = _positions(body.jaxpr) if body else [()] * len(eqn.outvars)
        where.update({var: (i, *place) for var, place in zip(eqn.outvars, inner, strict=True)})
    return [where.get(var, ()) if isinstance(var, core.Var) else () for var in jaxpr.outvars]


def _changes(layout: Layout, before: Mapping[str, jax.Array], live: Any, returned: Any) -> Arrays:
    """Returns the arrays that the loss function replaced, as their identity shows."""
    skeleton = layout.skeleton
    if returned is None and skeleton.kind != "nnx":
        return {}
    new_skeleton, after = _names.split(live if returned is None else returned)
    constants = dict(skeleton.constants)
    for name, value in new_skeleton.constants:
        if name in before:
            after[name] = jnp.asarray(value)
        elif isinstance(value, int) and constants.get(name, value) != value:
            after[name] = value

    trained, changed = set(layout.trained), {}
    for name, array in after.items():
        if name not in before:
            if skeleton.kind == "nnx":  # Such as what `sow` adds.
                continue
            raise ValueError(
                f"Loss.model has {name!r}, which is no array of the model given to `init`. Return "
                "variables of the same structure, and make whatever changes an array."
            )
        # Flax's transforms may hand back a parameter as a new array of the same value.
        if array is before[name] or (skeleton.kind != "pytree" and name in skeleton.params):
            continue
        old = before[name]
        if array.shape != old.shape or (name in trained and array.dtype != old.dtype):
            raise ValueError(
                f"loss_fn changes {name!r} from {old.dtype}{list(old.shape)} to "
                f"{array.dtype}{list(array.shape)}. State must keep its shape and type."
            )
        changed[name] = array if is_key(old) else jnp.asarray(array).astype(old.dtype)
    return changed
