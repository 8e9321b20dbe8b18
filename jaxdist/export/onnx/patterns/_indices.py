"""Patterns for looking rows up, which JAX surrounds with tests of each index."""

import math
from typing import Any

import numpy as np

from jaxdist.export.onnx.patterns._algebra import scalar
from jaxdist.export.onnx.patterns._inference import RESHAPES, at_least, is_known
from jaxdist.export.onnx.patterns._terms import Term, make
from jaxdist.export.onnx.patterns._tidying import reshaped

_INDEX_TYPES = (np.int32, np.int64)
# Whether the first operand is to be the larger, and by how much.
_COMPARISONS = {
    "Greater": (True, 1),
    "GreaterOrEqual": (True, 0),
    "Less": (False, 1),
    "LessOrEqual": (False, 0),
}


def _bounds(term: Term) -> tuple[Any, Any] | None:
    """Returns the least and the greatest element of a number, or of positions along an axis."""
    if term.dtype not in _INDEX_TYPES:
        return None
    if term.kind in RESHAPES | {"Cast", "Expand"}:
        return _bounds(term.inputs[0]) if term.inputs[0].kind != "constant" else None
    if term.kind == "Range" and is_known(term.shape):  # Then it counts from 0 in ones.
        start, _, step = term.inputs
        return (0, (term.shape or ())[0] - 1) if (start.number, step.number) == (0, 1) else None
    return None if scalar(term) is None else (term.number, term.number)


def positions_in_range(term: Term) -> Term | None:
    """Drops the tests and clamps that `arange(size)` always passes, given the constraints."""
    if term.kind not in (*_COMPARISONS, "Max", "Min") or not is_known(term.shape):
        return None
    if not ((a := _bounds(term.inputs[0])) and (b := _bounds(term.inputs[1]))):
        return None
    if term.kind in ("Max", "Min"):
        keeps = at_least(a[0], b[1]) if term.kind == "Max" else at_least(b[0], a[1])
        return term.inputs[0] if keeps and term.inputs[0].shape == term.shape else None
    is_first, margin = _COMPARISONS[term.kind]
    larger, smaller = (a, b) if is_first else (b, a)
    holds = at_least(larger[0], smaller[1] + margin)
    if not (holds or at_least(smaller[0] + margin - 1, larger[1])):
        return None
    return make("Expand", term.terms.constant(holds), list(term.shape or ()))


def uncounted_truth(term: Term) -> Term | None:
    """`all` and `any` count in integers, even over one element."""
    if term.kind != "Greater" or scalar(term.inputs[1]) != 0 or term.shape is None:
        return None
    count = term.inputs[0]
    count = count.inputs[0] if count.kind == "Squeeze" else count
    if count.kind == "Cast" and count.inputs[0].dtype == np.bool_:
        return reshaped(count.inputs[0], term.shape)
    return None


def filled_rows(term: Term) -> Term | None:
    """`jnp.take` selects NaN for an index out of range. Adding it is several times as quick."""
    if term.kind != "Where" or term.inputs[1].kind != "Gather":
        return None
    valid, rows, fill = term.inputs
    if not math.isnan(scalar(fill) or 0):
        return None
    return make("Add", rows, make("Where", valid, 0, fill, dtype=term.dtype))


PATTERNS = (positions_in_range, uncounted_truth)
