"""Finds the inputs of a jaxpr whose NaN or infinity is sure to reach an output."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp

from jaxdist._compat.tracing import CALLS
from jaxdist.jaxprs._origins import is_copy
from jaxdist.jaxprs._walk import bodies_with_places, opened

# What any operand that is not finite makes not finite. 0 * inf is NaN.
_PASSING = ("add", "add_any", "sub", "mul", "neg", "abs", "sqrt", "square", "reduce_sum")


def always_spoiling(jaxpr: Any) -> list[bool]:
    """Says of each input whether an output is sure not to be finite if that input is not."""
    count = len(opened(jaxpr)[0].invars)
    reached = _any(_follow(jaxpr, [1 << i for i in range(count)]))
    return [bool(reached >> i & 1) for i in range(count)]


def _any(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def _follow(jaxpr: Any, inputs: Sequence[int]) -> list[int]:
    """Gives each value the set of outermost inputs that spoil it, as bits."""
    inner, _ = opened(jaxpr)
    known = dict(zip(map(id, inner.invars), inputs, strict=True))
    for eqn in inner.eqns:
        operands = [known.get(id(var), 0) for var in eqn.invars]
        if any(operands):
            known.update(zip(map(id, eqn.outvars), _results(eqn, operands), strict=False))
    return [known.get(id(var), 0) for var in inner.outvars]


def _results(eqn: Any, operands: Sequence[int]) -> Iterable[int]:
    name = eqn.primitive.name
    if name in CALLS or name == "cond":
        found = (_follow(body, [operands[i] for i in at]) for body, at in bodies_with_places(eqn))
        return [functools.reduce(operator.and_, branches) for branches in zip(*found, strict=True)]
    if name == "select_n":
        return [functools.reduce(operator.and_, operands[1:])]
    if name in _PASSING or (name == "integer_pow" and eqn.params["y"] > 0):
        return [_any(operands)]
    if name == "div" or (is_copy(eqn) and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact)):
        return operands[:1]
    return []
