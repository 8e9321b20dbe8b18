"""Patterns for arithmetic on sizes. Equal sizes become one term, however JAX computed them."""

from typing import Any

import numpy as np

from jaxdist.export.onnx.patterns._inference import at_least, is_known
from jaxdist.export.onnx.patterns._terms import Term


def known_sizes(term: Term) -> Term | None:
    if term.entries is None or not is_known(term.entries):
        return None
    return term.terms.sizes(term.entries, term.dtype, term.shape)


def _scalar(term: Term) -> Any:
    return term.entries[0] if term.entries and term.shape == () else None


def _unequal(term: Term, number: int) -> Term | None:
    """Returns `x` in `x != number`."""
    if term.kind == "Not" and term.inputs[0].kind == "Equal":
        x, other = term.inputs[0].inputs
        return x if other.number == number else None
    return None


def _divisor(a: Term, quotient: Term, lower: Term, rest: Term) -> Any:
    """Returns `b`, if these are `a / b` towards zero, that less 1, and the remainder."""
    if quotient.kind == "Div" and lower.kind == rest.kind == "Sub":
        b = quotient.inputs[1]
        fits = quotient.inputs[0] is rest.inputs[0] is a and lower.inputs[0] is quotient
        is_rest = (quotient, b) in rest.inputs[1].orders("Mul")
        return _scalar(b) if fits and is_rest and lower.inputs[1].number == 1 else None
    # Where `a` is known not to be negative, they have all become sizes by now.
    sizes = [_scalar(term) for term in (a, quotient, lower, rest)]
    if not is_known(sizes) or sizes[1] == 0 or not at_least(sizes[0], 0):
        return None
    b = (sizes[0] - sizes[3]) // sizes[1]
    if not (isinstance(b, int) and b > 0):
        return None
    return b if sizes[1:] == [sizes[0] // b, sizes[1] - 1, sizes[0] - b * sizes[1]] else None


def floor_division(term: Term) -> Term | None:
    """JAX writes `a // b` as the quotient towards zero, less 1 if that is inexact and negative."""
    if term.kind != "Where" or term.dtype not in (np.int32, np.int64):
        return None
    condition, lower, quotient = term.inputs
    for negative, inexact in condition.orders("And"):
        sign, rest = _unequal(negative, 1), _unequal(inexact, 0)
        if sign and rest and sign.kind == "Sign":
            (a,) = sign.inputs
            if _scalar(a) is not None and at_least(b := _divisor(a, quotient, lower, rest), 1):
                return term.terms.sizes([_scalar(a) // b], term.dtype, ())
    return None


PATTERNS = (known_sizes, floor_division)
