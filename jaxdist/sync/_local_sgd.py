"""Local SGD: replicas step alone and average their weights now and then."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxdist.sync import _settings
from jaxdist.sync._exchange import Arrays, Exchange
from jaxdist.sync._state import HookResult, StrategyState
from jaxdist.sync._strategy import Strategy
from jaxdist.sync._stream import Stream


@dataclasses.dataclass(frozen=True, repr=False)
class LocalSGD(Strategy):
    """Averages the weights every `period` steps. Optimizer state stays local.

    Attributes:
        period: The steps from one sync to the next.
        warmup_steps: So many first steps each end in a sync. With 2 and a period of 3, steps
            1, 2, 5, 8 and so on do. A sync in the warm-up is whole, exact and without delay.
        wire_dtype: "bfloat16", "float16", "int8" or "int4" sends, in that type, how far the
            weights have moved. What the last two round away is sent with the next sync.
        fragments: The weights are cut into so many parts that sync in turn, each once a period.
        delay: A sync travels while so many more steps run. It is less than `period`.
    """

    local: ClassVar[bool] = True

    period: int = 1
    _: dataclasses.KW_ONLY
    warmup_steps: int = 0
    wire_dtype: Any = None
    fragments: int = 1
    delay: int = 0

    def __post_init__(self) -> None:
        _settings.schedule(self.period, self.fragments, self.delay)
        _settings.count("warmup_steps", self.warmup_steps, 0)
        object.__setattr__(self, "wire_dtype", _settings.wire_dtype(self.wire_dtype, scaled=True))

    @property
    def _stream(self) -> Stream | None:
        if self.wire_dtype is None and self.fragments == 1 and not self.delay:
            return None  # A plain mean needs no anchor.
        return Stream(
            period=self.period,
            fragments=self.fragments,
            delay=self.delay,
            wire_dtype=self.wire_dtype,
            outer=lambda sync: optax.sgd(1.0),
            warmup_steps=self.warmup_steps,
        )

    @property
    def _delayed(self) -> Stream | None:
        return self._stream if self.delay else None

    def init(self, params: Arrays) -> StrategyState:
        return self._stream.init(params) if self._stream else StrategyState()

    def sync_parameters(
        self, params: Arrays, riders: Arrays, state: StrategyState, exchange: Exchange
    ) -> HookResult:
        if self._stream:
            return self._stream.sync(params, riders, state, exchange)
        elapsed = exchange.step - self.warmup_steps
        return exchange.when(
            (elapsed <= 0) | (elapsed % self.period == 0),
            lambda: (*exchange.mean(params, riders), state),
            lambda: (params, riders, state),
            rate=1 / self.period,
        )


@dataclasses.dataclass(frozen=True, repr=False)
class AdaptiveLocalSGD(Strategy):
    """Local SGD whose period follows the loss, by Paddle's rule.

    Each sync after the warm-up sets the period to `ceil(sqrt(period * (rate_1 / rate) *
    (loss / loss_1)))`, within 1 and `max_period`, where 1 marks the first step. A ratio that has
    no meaning (a loss or first rate that is not positive, an unknown rate) counts as 1.

    Attributes:
        period: The first period.
        warmup_steps: So many first steps each end in a sync.
        max_period: The longest period.
        learning_rate: The optimizer's schedule. It is not needed if the optimizer is built with
            `optax.inject_hyperparams`.
    """

    local: ClassVar[bool] = True

    period: int = 1
    _: dataclasses.KW_ONLY
    warmup_steps: int = 0
    max_period: int = 16
    learning_rate: optax.Schedule | None = None

    def __post_init__(self) -> None:
        _settings.count("period", self.period, 1)
        _settings.count("warmup_steps", self.warmup_steps, 0)
        _settings.count("max_period (the bound on period)", self.max_period, self.period)
        if not (self.learning_rate is None or callable(self.learning_rate)):
            raise TypeError(
                f"learning_rate must be a schedule or None, but is {self.learning_rate!r}. Leave "
                "it out for a constant rate."
            )

    def init(self, params: Arrays) -> StrategyState:
        # The first loss waits on its replica for a sync, so that step 1 need send nothing.
        return StrategyState(
            shared={"next_sync": jnp.int32(self.warmup_steps + self.period)},
            per_replica={"first_loss": jnp.float32(0), "first_rate": jnp.float32(0)},
        )

    def sync_parameters(
        self, params: Arrays, riders: Arrays, state: StrategyState, exchange: Exchange
    ) -> HookResult:
        if exchange.loss is None:
            raise ValueError(
                "AdaptiveLocalSGD follows the loss: call update(grads, state, params, value=loss)."
            )
        step = exchange.step
        rate = self.learning_rate(step - 1) if self.learning_rate else exchange.learning_rate
        now = {"loss": jnp.float32(exchange.loss), "rate": jnp.float32(1 if rate is None else rate)}
        first = {
            f"first_{name}": jnp.where(step == 1, value, state.per_replica[f"first_{name}"])
            for name, value in now.items()
        }
        figures = {f"period/{name}": value for name, value in {**now, **first}.items()}
        warming_up, next_sync = step <= self.warmup_steps, state.shared["next_sync"]

        def sync() -> tuple[Arrays, Arrays, jax.Array]:
            means, rider_means = exchange.mean(params, {**riders, **figures})
            period = self._next_period(**{n: rider_means.pop(f"period/{n}") for n in now | first})
            return means, rider_means, jnp.where(warming_up, next_sync, step + period)

        params, riders, next_sync = exchange.when(
            warming_up | (step >= next_sync),
            sync,
            lambda: (params, riders, next_sync),
            rate=1 / self.period,
        )
        return params, riders, StrategyState({"next_sync": next_sync}, first)

    def _next_period(
        self, loss: jax.Array, rate: jax.Array, first_loss: jax.Array, first_rate: jax.Array
    ) -> jax.Array:
        loss_ratio = jnp.where((loss > 0) & (first_loss > 0), loss / first_loss, 1)
        rate_ratio = jnp.where(first_rate > 0, first_rate / jnp.abs(rate), 1)
        period = jnp.ceil(jnp.sqrt(self.period * rate_ratio * loss_ratio))
        return jnp.clip(jnp.nan_to_num(period, nan=1), 1, self.max_period).astype(jnp.int32)
