"""Turns a strategy into an optax transformation."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdist import _names
from jaxdist._compat import tracing
from jaxdist.sync._exchange import Arrays, Exchange
from jaxdist.sync._state import StrategyState


class WrappedState(NamedTuple):
    step: jax.Array
    optimizer: optax.OptState
    strategy: StrategyState


def learning_rate(optimizer_state: optax.OptState) -> jax.Array | None:
    """Returns the rate that `optax.inject_hyperparams` keeps in a state, if there is one."""
    leaves = _names.named_leaves(optimizer_state, prefix=".")
    return next((leaves[n] for n in leaves if n.endswith(".hyperparams.learning_rate")), None)


def _named(tree: Any) -> Arrays:
    return {name: jnp.asarray(leaf) for name, leaf in _names.named_leaves(tree).items()}


def _require_local(grads: Arrays, axis_name: Hashable) -> None:
    checked = tracing.checks_variance(axis_name)
    for name, grad in grads.items():
        if not jnp.issubdtype(grad.dtype, jnp.inexact):
            raise TypeError(
                f"The gradient of {name!r} is {grad.dtype}, which cannot be averaged. Cast the "
                "weight to a float dtype, or keep it outside the parameters."
            )
        if checked and not tracing.varies(grad, axis_name):
            raise ValueError(
                f"The gradient of {name!r} does not vary over {axis_name!r}: under check_vma=True "
                "JAX has already summed it over the replicas, so it is too large. Call "
                f"`params = jax.lax.pcast(params, {axis_name!r}, to='varying')` before jax.grad, "
                "outside the differentiated function, or pass check_vma=False to shard_map."
            )


def wrap(
    strategy: Any, optimizer: optax.GradientTransformation, axis_name: Hashable
) -> optax.GradientTransformationExtraArgs:
    """Does the work of `Strategy.wrap`, whose module imports this one."""
    inner = optax.with_extra_args_support(optimizer)

    def init(params: Any) -> WrappedState:
        step = jnp.zeros((), jnp.int32)
        return WrappedState(step, inner.init(params), strategy.init(_named(params)))

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if params is None and strategy.local:
            raise ValueError(
                f"{type(strategy).__name__} averages weights: call update(grads, state, params)."
            )
        local_grads = _named(grads)
        _require_local(local_grads, axis_name)

        def exchange(optimizer_state: optax.OptState, loss: Any) -> Exchange:
            return Exchange(
                axis_name=axis_name,
                step=state.step + 1,
                loss=loss,
                learning_rate=learning_rate(optimizer_state),
                _backward_order=list(reversed(local_grads)),  # Layers mostly run in name order.
            )

        loss = extra.get("value")
        riders = {} if loss is None else {"value": jnp.asarray(loss, jnp.result_type(float))}
        reduced, riders, strategy_state = strategy.reduce_gradients(
            local_grads, riders, state.strategy, exchange(state.optimizer, loss)
        )
        updates, optimizer_state = inner.update(
            _names.refill(grads, reduced), state.optimizer, params, **{**extra, **riders}
        )
        if params is not None:
            stepped = _named(optax.apply_updates(params, updates))
            synced, _, strategy_state = strategy.sync_parameters(
                stepped, {}, strategy_state, exchange(optimizer_state, loss)
            )
            if any(synced[name] is not stepped[name] for name in stepped):
                updates = jax.tree.map(jnp.subtract, _names.refill(grads, synced), params)
        return updates, WrappedState(state.step + 1, optimizer_state, strategy_state)

    return optax.GradientTransformationExtraArgs(init, update)
