"""Protects the `jax.checkpoint`s of a jaxpr from the policy of one that is put around it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxdist._compat import tracing
from jaxdist.jaxprs import _walk


def with_sealed_checkpoints(jaxpr: Any, policy: Any) -> Any:
    """JAX lets an outer `policy` decide what inner checkpoints keep. These decide it themselves."""

    def rewritten(eqn: Any) -> Any:
        if eqn.primitive.name in tracing.CUSTOM_DERIVATIVES:
            return eqn
        eqn = _walk.with_bodies(
            eqn, [with_sealed_checkpoints(b, policy) for b in _walk.bodies(eqn)]
        )
        is_other = eqn.primitive.name == "remat2" and eqn.params["policy"] is not policy
        return _walk.as_call(eqn, _sealed(eqn), None) if is_other else eqn

    return _walk.with_equations(jaxpr, list(map(rewritten, _walk.equations(jaxpr))))


def _sealed(eqn: Any) -> Callable[..., Any]:
    """Returns the equation as a function whose derivative is taken apart from what calls it."""

    def run(operands: Sequence[Any], varied: dict[int, Any]) -> list[Any]:
        return list(_walk.apply(eqn, (varied.get(i, x) for i, x in enumerate(operands))))

    def forward(*operands: Any) -> tuple[list[Any], Any]:
        varied = {i: x.value for i, x in enumerate(operands) if x.perturbed}
        return jax.vjp(functools.partial(run, [x.value for x in operands]), varied)

    def backward(pull_back: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        (found,) = pull_back(list(map(_instantiated, cotangents)))
        return tuple(found.get(i) for i in range(len(eqn.invars)))

    fn = jax.custom_vjp(lambda *operands: run(operands, {}))
    fn.defvjp(forward, backward, symbolic_zeros=True)
    return fn


def _instantiated(cotangent: Any) -> Any:
    if not isinstance(cotangent, SymbolicZero):
        return cotangent
    zeros: Any = np.zeros if cotangent.dtype == jax.dtypes.float0 else jnp.zeros
    return zeros(cotangent.shape, cotangent.dtype)
