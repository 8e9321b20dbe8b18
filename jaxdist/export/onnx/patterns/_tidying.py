"""Patterns that fold constants and remove what changes nothing, so that layers can be seen."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator

from jaxdist.export.onnx._graph import OPSET
from jaxdist.export.onnx.patterns._inference import (
    ELEMENTWISE,
    REDUCTIONS,
    RESHAPES,
    Shape,
    broadcast,
    is_known,
)
from jaxdist.export.onnx.patterns._terms import Term, make

_SMALL_BYTES = 1024  # A larger constant is not made from smaller ones.
_FOLDED = ELEMENTWISE - {"BitShift", "Gelu", "Mod"} | {"Concat", "Expand", "Gather", "Range"}
_FOLDED |= {"Slice", "Transpose"} | REDUCTIONS
_NEUTRAL = {"Add": 0, "And": True, "Max": -np.inf, "Min": np.inf, "Mul": 1, "Or": False}
_NEUTRAL_SECOND = {"Div": 1, "Sub": 0}


def evaluated(kind: str, arrays: Sequence[Any], attributes: Mapping[str, Any]) -> np.ndarray:
    names = [f"x{i}" for i in range(len(arrays))]
    evaluator = ReferenceEvaluator(helper.make_node(kind, names, ["y"], **attributes), {"": OPSET})
    with np.errstate(all="ignore"):
        return np.asarray(evaluator.run(None, dict(zip(names, arrays, strict=True)))[0])  # type: ignore[index]


def constant_folding(term: Term) -> Term | None:
    if term.kind not in _FOLDED or any(x.kind != "constant" for x in term.inputs):
        return None
    if term.shape is None or not is_known(term.shape) or any(0 in x.shape for x in term.inputs):
        return None
    name = max(term.inputs, key=lambda x: (bool(x.name), x.array.size)).name
    source = term.inputs[0]
    if term.kind == "Cast" and name and term.dtype.itemsize > source.dtype.itemsize:
        if not (term.terms.widen and source.dtype.itemsize == 2):
            return None  # A weight of 16 or 8 bits keeps its size in the file.
    elif term.dtype.itemsize * math.prod(term.shape) > max(
        _SMALL_BYTES, sum(x.array.nbytes for x in term.inputs)
    ):
        return None
    array = evaluated(term.kind, [x.array for x in term.inputs], term.attributes)
    return term.terms.constant(array, term.dtype, name)


def _long(shape: Shape) -> list[Any]:
    return [size for size in shape if size != 1]


def _added_ones(short: Shape, long: Shape) -> list[int] | None:
    """Returns the axes of size 1 that `long` has besides those of `short`, if that is all."""
    added, rest = [], list(short)
    for axis, size in enumerate(long):
        if rest and rest[0] == size:
            rest.pop(0)
        elif size == 1:
            added.append(axis)
        else:
            return None
    return None if rest else added


def reshaped(x: Term, shape: Shape) -> Term:
    """Reshapes in the plainest way. An unknown size must only move among axes of size 1."""
    peeled = RESHAPES if is_known(shape) else RESHAPES - {"Reshape"}
    while x.kind in peeled and x.inputs[0].shape is not None:
        x = x.inputs[0]
    if not is_known(shape) and len(_long(shape)) == len(_long(x.shape or ())):
        sizes = iter(_long(x.shape or ()))
        shape = tuple(1 if size == 1 else next(sizes) for size in shape)
    if x.shape == shape:
        return x
    if x.kind == "constant":
        original = x.attributes.get("original", x)  # So that a weight gets its name back.
        if original.shape == shape:
            return original
        result = x.terms.constant(x.array.reshape(shape), name=x.name)
        result.attributes = {"original": original} if x.name else {}
        return result
    if x.kind == "Cast" and x.is_fixed:
        return x.remade(reshaped(x.inputs[0], shape))
    if x.shape is not None and (axes := _added_ones(x.shape, shape)):
        return make("Unsqueeze", x, axes, known=shape)
    if x.shape is not None and (axes := _added_ones(shape, x.shape)):
        return make("Squeeze", x, axes, known=shape)
    if is_known(shape):
        return make("Reshape", x, list(shape), allowzero=1)
    axes = [axis for axis, size in enumerate(x.shape or ()) if size == 1]
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    return make("Unsqueeze", make("Squeeze", x, axes), ones, known=shape)


def plain_reshape(term: Term) -> Term | None:
    if term.kind not in RESHAPES or term.shape is None:
        return None
    x = term.inputs[0]
    if term.kind == "Reshape":
        if not term.attributes.get("allowzero") and set(term.inputs[1].entries or [1]) == {0}:
            return x
        if not is_known(term.shape):
            return None
        if is_known(x.shape) and x.kind == "constant" and x.array.size != math.prod(term.shape):
            return None  # A check that always fails.
    if x.shape is None:
        return None
    is_told = is_known(term.shape) or len(_long(x.shape)) == len(_long(term.shape))
    return reshaped(x, term.shape) if is_told else None


def transposed(x: Term, order: Sequence[int]) -> Term:
    return make("Transpose", x, perm=[int(axis) for axis in order])


def plain_transpose(term: Term) -> Term | None:
    if term.kind != "Transpose":
        return None
    (x,), order = term.inputs, term.attributes["perm"]
    if order == sorted(order):
        return x
    if x.kind == "Transpose":
        return transposed(x.inputs[0], [x.attributes["perm"][axis] for axis in order])
    return x.remade(transposed(x.inputs[0], order)) if x.kind == "Cast" and x.is_fixed else None


def moves_only_ones(shape: Shape, order: Sequence[int]) -> bool:
    moved = [axis for axis in order if shape[axis] != 1]
    return moved == sorted(moved)


def transpose_of_ones(term: Term) -> Term | None:
    """Reshaping copies nothing. This comes last, since it hides where the channels are."""
    if term.kind != "Transpose" or term.shape is None or not is_known(term.shape):
        return None
    (x,) = term.inputs
    is_free = x.shape is not None and moves_only_ones(x.shape, term.attributes["perm"])
    return reshaped(x, term.shape) if is_free else None


def _repeats(shape: Shape, whole: Shape) -> bool:
    pairs = zip(shape, whole, strict=False)
    return len(shape) < len(whole) or any(
        a != b and (a == 1 or isinstance(b, int)) for a, b in pairs
    )


def no_change(term: Term) -> Term | None:
    if not term.inputs or (x := term.inputs[0]) is None or None in (x.shape, term.shape):
        return None
    shape: Any = term.shape
    if term.kind == "Expand":
        return None if _repeats(x.shape, shape) else x
    if term.kind == "Slice":
        return (
            x
            if is_known(shape) and x.shape == shape and set(term.inputs[4].entries or [0]) == {1}
            else None
        )
    if term.kind == "Pad":
        return x if term.inputs[1].number == 0 else None
    if term.kind in REDUCTIONS:
        return reshaped(x, shape) if len(_long(x.shape)) == len(_long(shape)) else None
    if term.kind == "Gather" and term.inputs[1].shape == () and term.inputs[1].number == 0:
        return reshaped(x, shape) if x.shape[term.attributes.get("axis", 0)] == 1 else None
    if term.kind == "Cast":
        return x if x.dtype == term.dtype else None
    kept = None
    if term.kind == "Where" and x.number is not None:
        kept = term.inputs[1 if x.number else 2]
    elif term.kind in _NEUTRAL_SECOND and term.inputs[1].number == _NEUTRAL_SECOND[term.kind]:
        kept = x
    elif term.kind in _NEUTRAL:
        pairs = term.orders(term.kind)
        kept = next((a for a, b in pairs if b.number == _NEUTRAL[term.kind]), None)
    return kept if kept and not _repeats(kept.shape, shape) else None


def false_conjunction(term: Term) -> Term | None:
    return next((b for _, b in term.orders("And") if b.number is False and term.shape == ()), None)


def undone_cast(term: Term) -> Term | None:
    """A value that was widened without loss can be cast from where it was."""
    if term.kind != "Cast" or (wide := term.inputs[0]).kind != "Cast":
        return None
    (x,) = wide.inputs
    is_exact = x.dtype == np.bool_ or np.can_cast(x.dtype, wide.dtype)
    same_kind = wide.dtype.kind != "f" or x.dtype.kind not in "iu"
    return (
        term.remade(x)
        if is_exact and same_kind and (x.dtype == term.dtype or wide.dtype.kind != "f")
        else None
    )


def _compact(x: Term) -> Term:
    """Returns the least that broadcasts to `x`."""
    while x.kind == "Expand" and x.inputs[0].shape is not None:
        x = x.inputs[0]
    if x.is_fixed and x.shape:
        if x.number is not None:
            return x.terms.constant(x.array.flat[0], x.dtype)
        first = next((axis for axis, size in enumerate(x.shape) if size != 1), len(x.shape))
        return reshaped(x, x.shape[first:])
    return x


def late_broadcast(term: Term) -> Term | None:
    """Element-wise operators broadcast by themselves, so whatever is left is repeated after."""
    if term.kind not in ELEMENTWISE or term.shape is None or term.is_fixed:
        return None
    if any(x.shape is None for x in term.inputs):
        return None
    compact = tuple(map(_compact, term.inputs))
    if compact == term.inputs:
        return None
    if not _repeats(broadcast(*(x.shape for x in compact)), term.shape):  # type: ignore[arg-type]
        return term.remade(*compact)
    if not is_known(term.shape):
        return None
    result = term.remade(*compact)
    if _long(result.shape or ()) == _long(term.shape):
        return reshaped(result, term.shape)
    return make("Expand", result, list(term.shape))


def single_broadcast(term: Term) -> Term | None:
    """Moves a broadcast behind a change of axes, where the operators that read it can absorb it."""
    if term.kind not in ("Expand", "Squeeze", "Transpose", "Unsqueeze") or not is_known(term.shape):
        return None
    x, shape = term.inputs[0], term.shape or ()
    if x.kind != "Expand" or (small := x.inputs[0]).shape is None:
        return None
    if term.kind == "Squeeze" and small.shape:
        return None
    if term.kind != "Expand" and small.shape:
        padded = reshaped(small, (1,) * (len(x.shape) - len(small.shape)) + small.shape)
        small = term.remade(padded, *term.inputs[1:])
    return make("Expand", small, list(shape))


PATTERNS = (
    constant_folding,
    no_change,
    plain_reshape,
    plain_transpose,
    undone_cast,
    false_conjunction,
    late_broadcast,
    single_broadcast,
)
