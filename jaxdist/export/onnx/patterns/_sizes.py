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


def _inexact(term: Term) -> Term | None:
    """Returns `x` in `x != 0`."""
    if term.kind == "Not" and term.inputs[0].kind == "Equal":
        x, zero = term.inputs[0].inputs
        return x if zero.number == 0 else None
    return None


def _is_remainder(term: Term | None, quotient: Term) -> bool:
    a, b = quotient.inputs
    if term is None or term.kind != "Sub" or term.inputs[0] is not a:
        return False
    return (quotient, b) in term.inputs[1].orders("Mul")


def floor_division(term: Term) -> Term | None:
    """JAX writes `a // b` as the quotient towards zero, less 1 if that is inexact and negative."""
    if term.kind != "Where" or term.dtype not in (np.int32, np.int64):
        return None
    condition, lower, quotient = term.inputs
    if quotient.kind != "Div" or lower.kind != "Sub" or lower.inputs[0] is not quotient:
        return None
    a, b = map(_scalar, quotient.inputs)
    if a is None or not at_least(b, 1) or lower.inputs[1].number != 1:
        return None
    for signs, inexact in condition.orders("And"):
        if signs.kind == "Not" and _is_remainder(_inexact(inexact), quotient):
            for sign, one in signs.inputs[0].orders("Equal"):
                if sign.kind == "Sign" and sign.inputs == quotient.inputs[:1] and one.number == 1:
                    return term.terms.sizes([a // b], term.dtype, ())
    return None


PATTERNS = (known_sizes, floor_division)
