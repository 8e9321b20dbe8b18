"""The protocol that every strategy follows."""

import dataclasses
from collections.abc import Hashable
from typing import Any, ClassVar

import numpy as np
import optax

from jaxdist.sync import _wrap
from jaxdist.sync._exchange import Arrays, Exchange
from jaxdist.sync._state import HookResult, StrategyState
from jaxdist.sync._stream import Stream

# What a strategy may say of itself, the hooks that this is about, and what holds for other hooks.
_CLAIMS: dict[str, tuple[tuple[str, ...], Any]] = {
    "exact": (("reduce_gradients", "sync_parameters"), False),
    "_is_plain_mean": (("reduce_gradients", "sync_parameters"), False),
    "_delayed": (("sync_parameters",), None),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Strategy:
    """How replicas agree: a frozen value with two pure hooks, which run on every replica.

    A hook takes and returns three things: arrays by weight name, *riders*, and the state. Riders
    are small arrays (loss, weight and metric sums, batch statistics) that must be averaged
    exactly whenever the hook sends anything. `Exchange.mean` puts them in the same buckets.

    Attributes:
        local: False if `reduce_gradients` gives all replicas the same gradients, so that they
            share one model. True if each keeps its own model and optimizer state.
        exact: Whether the hooks give what one device gives, so that the trainer may take a step
            on the whole batch without them. A subclass that overrides a hook is not exact unless
            it sets `exact = True`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> class SignVote(Strategy):
        ...     def reduce_gradients(self, grads, riders, state, exchange):
        ...         signs = {name: jnp.sign(grad) for name, grad in grads.items()}
        ...         return *exchange.mean(signs, riders, wire_dtype="bfloat16"), state
        >>> optimizer = SignVote().wrap(optax.sgd(1.0), "i")
        >>> update = lambda grad: optimizer.update(grad, optimizer.init(grad))[0]
        >>> jax.vmap(update, axis_name="i")(jnp.array([3.0, 5.0, 7.0, -90.0])).tolist()
        [-0.5, -0.5, -0.5, -0.5]
    """

    local: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        """What a class says of its hooks does not hold for those that a subclass puts there."""
        super().__init_subclass__(**options)
        for claim, (hooks, withdrawn) in _CLAIMS.items():
            nearest = next(base for base in cls.__mro__ if vars(base).keys() & {claim, *hooks})
            if claim not in vars(nearest):
                setattr(cls, claim, withdrawn)

    @property
    def exact(self) -> bool:
        return not self.local

    @property
    def _is_plain_mean(self) -> bool:
        """Whether the hooks only call `Exchange.mean` on the gradients, with its defaults."""
        return not self.local

    def _sum_dtype(self, narrow: Any) -> Any:
        """The type in which its gradients are summed, given the one that the platform prefers.

        None stands for the weights' type.
        """
        return None

    @property
    def _delayed(self) -> Stream | None:
        """The sync, if it has a delay, so that the trainer can carry it while steps run."""
        return None

    def __repr__(self) -> str:
        """Shows the settings that are not defaults. It is equal on all processes."""
        shown = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            is_code = callable(value) or isinstance(value, optax.GradientTransformation)
            if type(value) is not type(field.default) or value != field.default:
                text = repr(value.name) if isinstance(value, np.dtype) else value
                shown.append(f"{field.name}={'...' if is_code else text}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def init(self, params: Arrays) -> StrategyState:
        """Returns the first state for the trained weights. It does not communicate."""
        return StrategyState()

    def reduce_gradients(
        self, grads: Arrays, riders: Arrays, state: StrategyState, exchange: Exchange
    ) -> HookResult:
        """Returns the gradients for the optimizer: by default the mean, or if `local` their own."""
        if self.local:
            return grads, riders, state
        return *exchange.mean(grads, riders), state

    def sync_parameters(
        self, params: Arrays, riders: Arrays, state: StrategyState, exchange: Exchange
    ) -> HookResult:
        """Returns the weights for the next step, given the optimizer's; by default the same."""
        return params, riders, state

    def wrap(
        self, optimizer: optax.GradientTransformation, axis_name: Hashable
    ) -> optax.GradientTransformationExtraArgs:
        """Adapts this strategy to a `pmap`, `shard_map` or `vmap` step of your own.

        Every replica calls `update` with its own gradients. The returned state differs between
        replicas under the local strategies and `PowerSGD`, so keep one for each replica.

        Args:
            optimizer: Gets the reduced gradients.
            axis_name: The mapped axis.

        Returns:
            An optax transformation. A local strategy's `update` needs `params`.
        """
        return _wrap.wrap(self, optimizer, axis_name)
