"""DiLoCo (Douillard et al., arXiv 2311.08105): local steps under an outer optimizer."""

import dataclasses
from typing import Any, ClassVar

import optax

from jaxdist.sync import _settings, _wire
from jaxdist.sync._exchange import Arrays, Exchange
from jaxdist.sync._state import HookResult, StrategyState
from jaxdist.sync._strategy import Strategy


@dataclasses.dataclass(frozen=True, repr=False)
class DiLoCo(Strategy):
    """Every `period` steps, takes an outer step on how far the replicas have moved.

    The mean of `anchor - weights` is the gradient of the shared anchor, and every replica goes on
    from the new anchor. The state of the inner optimizer stays local.

    Attributes:
        period: The steps from one outer step to the next.
        outer: The outer optimizer, which sees a flat dict by weight name. By default SGD with
            rate 0.7 and Nesterov momentum 0.9.
        wire_dtype: "bfloat16" or "float16" sends the differences in that type.
    """

    local: ClassVar[bool] = True

    period: int
    _: dataclasses.KW_ONLY
    outer: optax.GradientTransformation | None = None
    wire_dtype: Any = None

    def __post_init__(self) -> None:
        _settings.count("period", self.period, 1)
        object.__setattr__(self, "wire_dtype", _settings.wire_dtype(self.wire_dtype))
        if not (self.outer is None or isinstance(self.outer, optax.GradientTransformation)):
            raise TypeError(
                f"outer must be an optax optimizer such as optax.sgd(0.7), but is {self.outer!r}."
            )

    @property
    def _outer(self) -> optax.GradientTransformation:
        return self.outer or optax.sgd(0.7, momentum=0.9, nesterov=True)

    def init(self, params: Arrays) -> StrategyState:
        anchor = {name: _wire.widen(param).copy() for name, param in params.items()}
        return StrategyState(shared={"anchor": anchor, "outer": self._outer.init(anchor)})

    def sync_parameters(
        self, params: Arrays, riders: Arrays, state: StrategyState, exchange: Exchange
    ) -> HookResult:
        def sync() -> HookResult:
            anchor = state.shared["anchor"]
            moves = {name: anchor[name] - _wire.widen(param) for name, param in params.items()}
            moves, rider_means = exchange.mean(moves, riders, wire_dtype=self.wire_dtype)
            updates, outer = self._outer.update(moves, state.shared["outer"], anchor)
            anchor = optax.apply_updates(anchor, updates)
            restarted = {name: anchor[name].astype(param.dtype) for name, param in params.items()}
            return restarted, rider_means, StrategyState({"anchor": anchor, "outer": outer})

        return exchange.when(
            exchange.step % self.period == 0,
            sync,
            lambda: (params, riders, state),
            rate=1 / self.period,
        )
