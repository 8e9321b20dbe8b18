"""PowerSGD (Vogels et al., arXiv 1905.13727): low-rank gradients with error feedback."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist.sync import _settings, _wire
from jaxdist.sync._exchange import Arrays, Exchange
from jaxdist.sync._state import HookResult, StrategyState
from jaxdist.sync._strategy import Strategy

_matmul = functools.partial(jnp.matmul, precision="highest")


@dataclasses.dataclass(frozen=True, repr=False)
class PowerSGD(Strategy):
    """Sends each gradient matrix as two thin factors, and what they miss with later steps.

    A weight counts as a matrix whose columns are its last axis. Vectors, and matrices that would
    not shrink, travel whole. A step has two rounds of messages.

    Attributes:
        rank: The width of the factors.
        warmup_steps: So many first steps send whole gradients.
    """

    rank: int
    _: dataclasses.KW_ONLY
    warmup_steps: int = 0

    def __post_init__(self) -> None:
        _settings.count("rank", self.rank, 1)
        _settings.count("warmup_steps", self.warmup_steps, 0)

    def _shrinks(self, param: jax.Array) -> bool:
        if param.ndim < 2 or not jnp.issubdtype(param.dtype, jnp.floating):
            return False
        return self.rank * (math.prod(param.shape[:-1]) + param.shape[-1]) < param.size

    def init(self, params: Arrays) -> StrategyState:
        random = np.random.default_rng(0)
        matrices = {n: _wire.widen(params[n]) for n in sorted(params) if self._shrinks(params[n])}
        return StrategyState(
            shared={
                name: jnp.asarray(random.normal(size=(matrix.shape[-1], self.rank)), matrix.dtype)
                for name, matrix in matrices.items()
            },
            per_replica={name: jnp.zeros_like(matrix) for name, matrix in matrices.items()},
        )

    def reduce_gradients(
        self, grads: Arrays, riders: Arrays, state: StrategyState, exchange: Exchange
    ) -> HookResult:
        if not self.warmup_steps:
            return _compressed_mean(grads, riders, state, exchange)
        return exchange.when(
            exchange.step <= self.warmup_steps,
            lambda: (*exchange.mean(grads, riders), state),
            lambda: _compressed_mean(grads, riders, state, exchange),
            rate=0,
        )


def _compressed_mean(
    grads: Arrays, riders: Arrays, state: StrategyState, exchange: Exchange
) -> HookResult:
    old_qs, old_errors = state.shared, state.per_replica
    matrices = {
        name: (_wire.widen(grads[name]) + error).reshape(-1, error.shape[-1])
        for name, error in old_errors.items()
    }
    ps = {name: _matmul(matrix, old_qs[name]) for name, matrix in matrices.items()}
    means, riders = exchange.mean({**grads, **ps}, riders)
    # Householder QR gives orthonormal columns even for a zero or rank-deficient matrix.
    ps = {name: jnp.linalg.qr(means[name]).Q for name in matrices}
    qs, _ = exchange.mean({name: _matmul(matrices[name].T, p) for name, p in ps.items()})

    # A step that `apply_if_finite` skips must not leave NaN in the state for good.
    finite = jnp.array([jnp.isfinite(x).all() for x in (*means.values(), *qs.values())]).all()
    errors = {}
    for name, q in qs.items():
        approximation = _matmul(ps[name], q.T)
        means[name] = approximation.reshape(grads[name].shape).astype(grads[name].dtype)
        error = (matrices[name] - approximation).reshape(grads[name].shape)
        errors[name] = jnp.where(finite, error, old_errors[name])
        # Only a column's direction matters. At unit size the next product cannot underflow, and
        # a zero column, which would stay zero, keeps its old direction.
        size = jnp.abs(q).max(axis=0, keepdims=True)
        qs[name] = jnp.where(finite & (size > 0), q / size, old_qs[name])
    return means, riders, StrategyState(qs, errors)
