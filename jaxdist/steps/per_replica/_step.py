"""One training step and one evaluation step, as programs over all replicas."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxdist import _names, placement
from jaxdist.losses import Summary, safe_divide
from jaxdist.placement import SPLIT, WHOLE, raw
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.steps._setup import LossFn, Setup
from jaxdist.steps.packing import (
    MODEL,
    OPTIMIZER,
    STRATEGY,
    Entry,
    Layout,
    Packer,
    Update,
    scaled,
    strategy_leaves,
    under,
)
from jaxdist.steps.per_replica._gradients import Arrays, Pass, run_pass
from jaxdist.sync import Exchange, Ledger, StrategyState, learning_rate

_SUMS = "loss and metric sums"


def _is_real(batch: Any, counts: jax.Array) -> jax.Array:
    return jnp.arange(len(jax.tree.leaves(batch)[0])) < counts[0, 0]


class TrainStep:
    """`spmd(buffers, batch, counts)` returns the metrics and the new buffers.

    Under a local strategy it returns each replica's sums in place of the metrics.

    Attributes:
        summary: What the latest trace showed about the loss.
        ledger: The buckets of the latest trace.
    """

    summary: Summary
    ledger: Ledger

    def __init__(self, setup: Setup, layout: Layout) -> None:
        self._setup, self.layout = setup, layout
        report = SPLIT if setup.strategy.local else WHOLE
        self.spmd = placement.on_replicas(
            self._step, layout.mesh, (layout.specs, SPLIT, SPLIT), (report, layout.specs)
        )

    def _step(self, buffers: Sequence[jax.Array], batch: Any, counts: jax.Array) -> tuple[Any, Any]:
        setup, layout = self._setup, self.layout
        packer = Packer(layout)
        values = packer.unpack_all(buffers)
        model = under(MODEL, values)
        key = jax.random.fold_in(values["seed"], values["step"])
        real = _is_real(batch, counts)
        result = run_pass(setup.loss_fn, layout, model, batch, real, key, setup.micro_batches, True)
        self.summary, self.ledger = result.summary, Ledger()

        params = {name: model[name] for name in layout.trained}
        update = Update(setup.optimizer, layout.skeleton, params, layout.mesh.size)
        state = _names.refill(jax.eval_shape(setup.strategy.init, params), values, STRATEGY)
        own = result.sums["loss"]
        # Its mean over the replicas is 1, so that the mean of their losses is that of the batch.
        own_rows, all_rows = counts[0].astype(own["total"].dtype)
        share = own_rows * layout.mesh.size / all_rows
        values["step"] += 1
        exchange = Exchange(
            axis_name=REPLICA_AXIS,
            step=values["step"],
            loss=share * safe_divide(own["total"], own["weight"]),
            learning_rate=learning_rate(_names.refill(update.state, values, OPTIMIZER)),
            _backward_order=result.backward_order,
            _ledger=self.ledger,
        )
        values.update({MODEL + name: array for name, array in result.changed.items()})

        scale: Any
        if setup.strategy.local:
            scale = share * safe_divide(result.count, own["weight"])
            grads = {name: scaled(grad, scale) for name, grad in result.grads.items()}
            riders = _floating_riders(result, own["total"].dtype)
            grads, riders, state = self._hook("reduce_gradients", grads, riders, state, exchange)
            sums, scale = result.sums, 1.0
        else:
            grads, sums, changed, state = self._reduce(result, state, exchange)
            values.update(changed)
            riders, scale = {}, safe_divide(result.count * layout.mesh.size, sums["loss"]["weight"])

        loss = safe_divide(sums["loss"]["total"], sums["loss"]["weight"])
        with jax.named_scope("optimizer"):
            values.update(update.apply(grads, scale, loss, values, layout.groups, packer))
        rate = learning_rate(_names.refill(update.state, values, OPTIMIZER))
        params, riders, state = self._hook(
            "sync_parameters",
            {name: values[MODEL + name] for name in layout.trained},
            riders,
            state,
            dataclasses.replace(exchange, learning_rate=rate),
        )
        values.update({MODEL + name: array for name, array in {**riders, **params}.items()})
        values.update(strategy_leaves(state))
        if setup.strategy.local:
            return jax.tree.map(lambda x: x[None], sums), packer.pack_all(values)
        return result.summary.finish(sums), packer.pack_all(values)

    def _reduce(
        self, result: Pass, state: StrategyState, exchange: Exchange
    ) -> tuple[Arrays, Any, Arrays, StrategyState]:
        """Returns the mean gradient, the sums of all replicas, and the model state they share."""
        flat, unravel = ravel_pytree(result.sums)
        floating = _floating_riders(result, flat.dtype)
        counters = {
            name: array
            for name, array in result.changed.items()
            if name not in floating and name not in self.layout.skeleton.streams
        }
        sent = {_SUMS: flat, **floating}
        sent.update({name: _first_replicas(array, flat.dtype) for name, array in counters.items()})
        grads, riders, state = self._hook("reduce_gradients", result.grads, sent, state, exchange)
        if exchange.size > 1 and riders[_SUMS] is flat:
            raise ValueError(
                f"{type(self._setup.strategy).__name__}.reduce_gradients did not average its "
                "riders. Pass them to exchange.mean, or set `local = True` on the class."
            )
        changed = {
            MODEL + name: riders[name].astype(result.changed[name].dtype) for name in floating
        }
        changed.update({MODEL + n: _from_first(riders[n], like) for n, like in counters.items()})
        return grads, unravel(riders[_SUMS] * exchange.size), changed, state

    def _hook(
        self, hook: str, arrays: Arrays, riders: Arrays, state: StrategyState, exchange: Exchange
    ) -> tuple[Arrays, Arrays, StrategyState]:
        expected: Any = jax.tree.structure((arrays, riders, state))
        with jax.named_scope("exchange"):
            result = getattr(self._setup.strategy, hook)(
                dict(arrays), dict(riders), state, exchange
            )
        if expected != jax.tree.structure(result):
            raise TypeError(
                f"{type(self._setup.strategy).__name__}.{hook} must return (arrays, riders, state) "
                "with the names and structure that it was given."
            )
        return result


def _floating_riders(result: Pass, dtype: Any) -> Arrays:
    return {
        name: array.astype(dtype) if array.dtype.itemsize < dtype.itemsize else array
        for name, array in result.changed.items()
        if jnp.issubdtype(array.dtype, jnp.inexact)
    }


def _first_replicas(array: jax.Array, dtype: Any) -> jax.Array:
    """Encodes integers as floats whose mean over the replicas gives the first replica's."""
    data = raw(array).reshape(-1).view(jnp.uint8).astype(dtype)
    return jnp.where(lax.axis_index(REPLICA_AXIS) == 0, data * lax.axis_size(REPLICA_AXIS), 0)


def _from_first(mean: jax.Array, like: jax.Array) -> jax.Array:
    data = jnp.round(mean).astype(jnp.uint8).view(raw(like).dtype).reshape(raw(like).shape)
    return Entry.of("", like).typed(data)


class EvalStep:
    """`spmd(buffers, batch, counts, index)` returns the sums over all replicas' rows."""

    summary: Summary

    def __init__(self, setup: Setup, layout: Layout, loss_fn: LossFn) -> None:
        def step(buffers: Sequence[jax.Array], batch: Any, counts: jax.Array, index: Any) -> Any:
            values = Packer(layout).unpack_all(buffers)
            # Negative numbers keep these keys apart from those of the training steps.
            key = jax.random.fold_in(values["seed"], -1 - index)
            model, real = under(MODEL, values), _is_real(batch, counts)
            result = run_pass(loss_fn, layout, model, batch, real, key, setup.micro_batches, False)
            self.summary = result.summary
            flat, unravel = ravel_pytree(result.sums)
            return unravel(lax.psum(flat, REPLICA_AXIS))

        self.spmd = placement.on_replicas(
            step, layout.mesh, (layout.specs, SPLIT, SPLIT, WHOLE), WHOLE
        )
