"""Calls a strategy's two hooks."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxdist import _names, jaxprs
from jaxdist.losses import Sums, safe_divide
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.steps._apply import Updater
from jaxdist.steps._loss_trace import Arrays, LossTrace
from jaxdist.steps._setup import Setup
from jaxdist.steps._step import Buckets
from jaxdist.steps.packing import MODEL, STRATEGY, Layout, strategy_leaves
from jaxdist.sync import Exchange, StrategyState

Result = tuple[Arrays, Arrays, StrategyState]


@dataclasses.dataclass(frozen=True)
class Hooks:
    """The strategy in one step. `state` is what the step starts with."""

    updater: Updater
    exchange: Exchange
    state: StrategyState

    @classmethod
    def of(cls, updater: Updater, trace: LossTrace, sums: Sums, counts: jax.Array) -> "Hooks":
        task, values = updater.task, updater.values
        own = safe_divide(sums["loss"]["total"], sums["loss"]["weight"])
        exchange = dataclasses.replace(
            exchange_at(task.layout, values["step"] + 1),
            loss=own * share_of_rows(counts).astype(own.dtype),
            learning_rate=updater.learning_rate(values),
            _backward_order=_backward_order(trace, task.layout.skeleton.names),
        )
        state = strategy_state(task.setup, task.layout, values)
        return cls(updater, exchange, state)

    @property
    def buckets(self) -> Buckets:
        return tuple(self.exchange._ledger.buckets.items())

    def reduce_gradients(self, grads: Arrays, riders: Arrays, leaves_sums: bool = False) -> Result:
        ordered = {name: grads[name] for name in self.updater.task.layout.trained}
        exchange = dataclasses.replace(self.exchange, _leaves_sums=leaves_sums)
        return self._call("reduce_gradients", ordered, riders, self.state, exchange)

    def sync_parameters(
        self, values: Arrays, riders: Arrays, state: StrategyState, has_courier: bool = False
    ) -> tuple[Arrays, Arrays]:
        """Returns the values with the strategy's weights and state, and the riders."""
        exchange = dataclasses.replace(
            self.exchange,
            learning_rate=self.updater.learning_rate(values),
            _has_courier=has_courier,
        )
        params = {name: values[MODEL + name] for name in self.updater.task.layout.trained}
        params, riders, state = self._call("sync_parameters", params, riders, state, exchange)
        weights = {MODEL + name: array for name, array in params.items()}
        return values | weights | strategy_leaves(state), riders

    def _call(
        self, hook: str, arrays: Arrays, riders: Arrays, state: StrategyState, exchange: Exchange
    ) -> Result:
        strategy = self.updater.task.setup.strategy
        expected: object = jax.tree.structure((arrays, riders, state))
        with jax.named_scope("exchange"):
            result = getattr(strategy, hook)(dict(arrays), dict(riders), state, exchange)
        if expected != jax.tree.structure(result):
            raise TypeError(
                f"{type(strategy).__name__}.{hook} must return (arrays, riders, state) with the "
                "names and structure that it was given."
            )
        return result


def strategy_state(setup: Setup, layout: Layout, values: Arrays) -> StrategyState:
    params = {name: values[MODEL + name] for name in layout.trained}
    return _names.refill(jax.eval_shape(setup.strategy.init, params), values, STRATEGY)


def exchange_at(layout: Layout, step: jax.Array) -> Exchange:
    mesh = layout.mesh if layout.has_wide_replicas else None
    return Exchange(axis_name=REPLICA_AXIS, step=step, _mesh=mesh)


def share_of_rows(counts: jax.Array) -> jax.Array:
    """Returns this replica's real rows, over the mean number that a replica has."""
    own, total = counts[0].astype(jnp.result_type(float))
    return own * jax.lax.axis_size(REPLICA_AXIS) / total


def floating(changed: Arrays) -> Arrays:
    """Returns the changed arrays that can be averaged, in 32 bits or more."""
    return {
        name: array.astype(jnp.float32) if array.dtype.itemsize < 4 else array
        for name, array in changed.items()
        if jnp.issubdtype(array.dtype, jnp.inexact)
    }


def _backward_order(trace: LossTrace, names: tuple[str, ...]) -> list[str]:
    """A gradient is ready once the backward pass has reached the weight's first use."""
    used_at = dict(zip(sorted(trace.inputs.model), jaxprs.first_uses(trace.jaxpr), strict=False))
    return sorted((name for name in names if name in used_at), key=used_at.__getitem__)[::-1]
