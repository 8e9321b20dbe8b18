"""The settings of a trainer, as the functions that build its programs take them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxdist.replicas import Replicas
from jaxdist.sync import Strategy

LossFn = Callable[[Any, Any, jax.Array], Any]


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
        if not callable(self.loss_fn):
            raise TypeError(f"loss_fn must be a function of (model, batch, key): {self.loss_fn!r}.")
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise TypeError(
                f"optimizer is a {type(self.optimizer).__name__}. Pass an optax transformation, "
                "such as optax.adam(1e-3)."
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
