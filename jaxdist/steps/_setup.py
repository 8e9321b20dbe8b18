"""The settings of a trainer, as the functions that build its programs take them."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxdist.replicas import Replicas
from jaxdist.sync import Strategy

LossFn = Callable[[Any, Any, jax.Array], Any]


def require_loss_fn(loss_fn: LossFn) -> None:
    try:
        inspect.signature(loss_fn, follow_wrapped=False).bind("model", "batch", "key")
    except TypeError as error:
        raise TypeError(
            f"loss_fn is called as loss_fn(model, batch, key), which fails: {error}. Give it those "
            "three parameters, even if it ignores the key."
        ) from None


@dataclasses.dataclass(frozen=True, eq=False)
class Setup:
    """The arguments of `DataParallel`, checked and with their defaults filled in."""

    loss_fn: LossFn
    optimizer: optax.GradientTransformation
    strategy: Strategy
    replicas: Replicas
    micro_batches: int
    trainable: Callable[[str], bool] | None
    shard_optimizer: bool
    donate: bool

    def __post_init__(self) -> None:
        require_loss_fn(self.loss_fn)
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise TypeError(
                f"optimizer has type {type(self.optimizer).__name__}. Pass an optax "
                "transformation, such as optax.adam(1e-3) or the `tx` of an nnx.Optimizer."
            )
        if not isinstance(self.strategy, Strategy):
            raise TypeError(
                f"strategy is {self.strategy!r}. Pass an instance of a Strategy, such as "
                "jaxdist.GradAllReduce()."
            )
        if not (self.trainable is None or callable(self.trainable)):
            raise TypeError(
                f"trainable is {self.trainable!r}. Pass a function of a weight's dotted name, "
                "such as lambda name: name.startswith('head.')."
            )
        if self.shard_optimizer and self.strategy.local:
            raise ValueError(
                f"shard_optimizer cannot work with {type(self.strategy).__name__}, under which "
                "each replica has its own optimizer state. Use GradAllReduce or PowerSGD."
            )
