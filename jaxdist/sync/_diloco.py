"""DiLoCo (Douillard et al., arXiv 2311.08105): local steps under an outer optimizer."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
import optax

from jaxdist.sync import _settings
from jaxdist.sync._exchange import Arrays, Exchange
from jaxdist.sync._state import HookResult, StrategyState
from jaxdist.sync._strategy import Strategy
from jaxdist.sync._stream import Stream

_RAMP_SYNCS = 50


@dataclasses.dataclass(frozen=True, repr=False)
class DiLoCo(Strategy):
    """Every `period` steps, takes an outer step on how far the replicas have moved.

    The mean of `anchor - weights` is the gradient of the shared anchor, and every replica goes on
    from the new anchor. The state of the inner optimizer stays local.

    Attributes:
        period: The steps from one outer step to the next.
        outer: The outer optimizer, which sees a flat dict by weight name, one fragment at a time.
            By default it is SGD with Nesterov momentum. That starts as plain averaging, and moves
            to `outer_learning_rate` and `outer_momentum` over 50 syncs.
        outer_learning_rate: The rate that the default outer optimizer ends at.
        outer_momentum: The momentum that it ends at.
        wire_dtype: "bfloat16", "float16", "int8" or "int4" sends the differences in that type.
            What the last two round away is sent with the next sync.
        fragments: The weights are cut into so many parts that sync in turn, each once a period.
        delay: A sync travels while so many more steps run. It is less than `period`.
    """

    local: ClassVar[bool] = True

    period: int
    _: dataclasses.KW_ONLY
    outer: optax.GradientTransformation | None = None
    outer_learning_rate: float = 0.7
    outer_momentum: float = 0.9
    wire_dtype: Any = None
    fragments: int = 1
    delay: int = 0

    def __post_init__(self) -> None:
        _settings.schedule(self.period, self.fragments, self.delay)
        object.__setattr__(self, "wire_dtype", _settings.wire_dtype(self.wire_dtype, scaled=True))
        if not (self.outer is None or isinstance(self.outer, optax.GradientTransformation)):
            raise TypeError(
                f"outer must be an optax optimizer such as optax.sgd(0.7), but is {self.outer!r}."
            )
        _settings.number("outer_learning_rate", self.outer_learning_rate)
        _settings.number("outer_momentum", self.outer_momentum, most=1)
        defaults = DiLoCo.outer_learning_rate, DiLoCo.outer_momentum
        if self.outer and (self.outer_learning_rate, self.outer_momentum) != defaults:
            raise ValueError(
                "outer_learning_rate and outer_momentum set up the default outer optimizer. Leave "
                "them out, or leave out `outer`."
            )

    @property
    def _stream(self) -> Stream:
        return Stream(
            period=self.period,
            fragments=self.fragments,
            delay=self.delay,
            wire_dtype=self.wire_dtype,
            outer=self._outer,
        )

    @property
    def _delayed(self) -> Stream | None:
        return self._stream if self.delay else None

    def _outer(self, sync: Any) -> optax.GradientTransformation:
        """The first moves are the largest by far, and momentum would repeat them many times."""
        if self.outer:
            return self.outer
        progress = jnp.minimum(jnp.float32(sync - 1) / _RAMP_SYNCS, 1)
        rate = 1 + (self.outer_learning_rate - 1) * progress
        return optax.sgd(rate, momentum=self.outer_momentum * progress, nesterov=True)

    def init(self, params: Arrays) -> StrategyState:
        return self._stream.init(params)

    def sync_parameters(
        self, params: Arrays, riders: Arrays, state: StrategyState, exchange: Exchange
    ) -> HookResult:
        return self._stream.sync(params, riders, state, exchange)
