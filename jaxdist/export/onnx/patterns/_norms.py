"""Patterns for means, softmax, layer norm and RMS norm."""

import math
from collections.abc import Sequence

import numpy as np

from jaxdist.export.onnx.patterns._algebra import factors, scalar
from jaxdist.export.onnx.patterns._inference import (
    ELEMENTWISE,
    REDUCTIONS,
    Shape,
    at_least,
    axes_of,
    is_known,
)
from jaxdist.export.onnx.patterns._terms import Term, make

_MAX_DEPTH = 8


def _ones(shape: Shape) -> list[bool]:
    return [size == 1 for size in shape]


def _is_statistic(term: Term, shape: Shape, depth: int = _MAX_DEPTH) -> bool:
    """Whether `term` is arithmetic on reductions that would have this shape with their axes."""
    if term.kind in REDUCTIONS and len(term.inputs) > 1 and term.inputs[0].shape is not None:
        axes = axes_of(term)
        kept = tuple(1 if a in axes else size for a, size in enumerate(term.inputs[0].shape))
        return _ones(kept) == _ones(shape)
    parts = [x for x in term.inputs if x and x.shape != ()]
    if term.kind not in ELEMENTWISE or not depth or not parts:
        return False
    return all(_is_statistic(x, shape, depth - 1) for x in parts)


def kept_axes(term: Term) -> Term | None:
    """JAX drops the axes that it reduces and adds them again, where ONNX keeps them."""
    if term.kind != "Unsqueeze" or term.shape is None:
        return None

    def kept(x: Term) -> Term:
        if x.kind in REDUCTIONS:
            return make(x.kind, *x.inputs, keepdims=1)
        return x.remade(*(each if each.shape == () else kept(each) for each in x.inputs))

    return kept(term.inputs[0]) if _is_statistic(term.inputs[0], term.shape) else None


def mean(term: Term) -> Term | None:
    if term.kind != "Div" or term.dtype != np.float32 or term.inputs[0].kind != "ReduceSum":
        return None
    total, divisor = term.inputs
    if divisor.shape != () or total.inputs[0].shape is None or len(total.inputs) < 2:
        return None
    sizes = [total.inputs[0].shape[axis] for axis in axes_of(total)]
    count = (divisor.inputs[0].entries or [None])[0] if divisor.kind == "Cast" else divisor.number
    if not (sizes and is_known(sizes) and at_least(math.prod(sizes), 1)):
        return None
    if isinstance(count, float):
        count = int(count) if count.is_integer() else None
    keepdims = total.attributes["keepdims"]
    return (
        make("ReduceMean", *total.inputs, keepdims=keepdims) if count == math.prod(sizes) else None
    )


def _reduced(term: Term, kind: str) -> tuple[Term, list[int]] | None:
    """Returns what is reduced, and along which axes, if those are kept."""
    if term.kind == kind and term.attributes["keepdims"] and term.inputs[0].shape is not None:
        return term.inputs[0], axes_of(term)
    return None


def _maximum(term: Term) -> Term | None:
    """Returns the `ReduceMax` of a maximum, to which the rule adds 0 or, if there is one, a NaN."""
    for plain, guard in term.orders("Add"):
        for total, zero in guard.orders("Mul"):
            if (plain.kind, total.kind, scalar(zero)) == ("ReduceMax", "ReduceSum", 0):
                clipped, *axes = total.inputs
                is_guard = clipped.kind == "Clip" and (clipped.inputs[0], *axes) == plain.inputs
                return plain if is_guard and axes and total.shape == plain.shape else None
    return None


def _viewed(term: Term) -> tuple[Term, list[int | None]]:
    """Returns what `term` rearranges, and the axis of it that each axis is, or None for size 1."""
    shape, source = term.shape or (), term.inputs[0] if term.inputs else term
    if term.kind not in ("Squeeze", "Transpose", "Unsqueeze") or source.shape is None:
        return term, [None if size == 1 else axis for axis, size in enumerate(shape)]
    source, axes = _viewed(source)
    if term.kind == "Transpose":
        return source, [axes[axis] for axis in term.attributes["perm"]]
    long = (axis for axis in axes if axis is not None)
    return source, [None if size == 1 else next(long, None) for size in shape]


def _unshifted(shifted: Term, axes: Sequence[int]) -> Term | None:
    """Returns `x` in `x - max(x)`. Without that shift, JAX would overflow where ONNX does not.

    Under `vmap`, the maximum may be taken with the axes in another order.
    """
    if shifted.kind != "Sub" or len(axes) != 1 or shifted.dtype != np.float32:
        return None
    (source, ours), (largest, places) = map(_viewed, shifted.inputs)
    if not (plain := _maximum(largest)) or plain.inputs[0].shape is None:
        return None
    (other, theirs), reduced = _viewed(plain.inputs[0]), axes_of(plain)
    if other is not source or len(places) != len(ours) or len(reduced) != 1:
        return None
    kept = [a for i, a in enumerate(theirs) if plain.attributes["keepdims"] or i not in reduced]
    found = [None if place is None else kept[place] for place in places]
    is_flat, found[axes[0]] = found[axes[0]] is None, theirs[reduced[0]]
    return shifted.inputs[0] if is_flat and found == ours else None


def softmax(term: Term) -> Term | None:
    if term.kind != "Div" or (powers := term.inputs[0]).kind != "Exp":
        return None
    total = _reduced(term.inputs[1], "ReduceSum")
    if not (total and (x := _unshifted(powers.inputs[0], total[1]))):
        return None
    summed = total[0]
    if summed.kind == x.kind == "Where" and summed.inputs[0] is x.inputs[0]:  # From `where=`.
        is_zero_anyway = scalar(summed.inputs[2]) == 0 and scalar(x.inputs[2]) == -np.inf
        summed = summed.inputs[1] if is_zero_anyway else summed
    return make("Softmax", x, axis=total[1][0]) if summed is powers else None


def log_softmax(term: Term) -> Term | None:
    if term.kind != "Sub" or term.inputs[1].kind != "Log":
        return None
    shifted, total = term.inputs[0], _reduced(term.inputs[1].inputs[0], "ReduceSum")
    if total and total[0].kind == "Exp" and total[0].inputs[0] is shifted:
        return (x := _unshifted(shifted, total[1])) and make("LogSoftmax", x, axis=total[1][0])
    return None


def _squared(term: Term) -> Term | None:
    if term.kind == "Pow" and scalar(term.inputs[1]) == 2:
        return term.inputs[0]
    return term.inputs[0] if term.kind == "Mul" and term.inputs[0] is term.inputs[1] else None


def _mean_square(term: Term) -> tuple[Term, list[int]] | None:
    found = _reduced(term, "ReduceMean")
    return (x, found[1]) if found and (x := _squared(found[0])) else None


def _centred(term: Term) -> tuple[Term, list[int]] | None:
    """Returns `x` and the axes in `x - mean(x)`."""
    found = _reduced(term.inputs[1], "ReduceMean") if term.kind == "Sub" else None
    return found if found and found[0] is term.inputs[0] else None


def _variance(term: Term) -> tuple[Term, list[int]] | None:
    """Returns `x` and the axes, for `mean((x - mean(x))**2)` or `mean(x**2) - mean(x)**2`."""
    term = term.inputs[0] if term.kind == "Relu" else term
    if term.kind == "Sub" and (average := _squared(term.inputs[1])):
        found = _mean_square(term.inputs[0])
        return found if found == _reduced(average, "ReduceMean") else None
    found = _mean_square(term)
    return _centred(found[0]) if found and (_centred(found[0]) or [0, 0])[1] == found[1] else None


def norm(term: Term) -> Term | None:
    """Finds a layer norm or an RMS norm over the last axes. Scale and bias join it later."""
    product = factors(term)
    for root in product.below:
        for spread, epsilon in root.inputs[0].orders("Add") if root.kind == "Sqrt" else ():
            if not (scalar(epsilon) or 0) > 0:
                continue
            if found := _variance(spread):
                kind = "LayerNormalization"
                top = next((x for x in product.above if _centred(x) == found), None)
            elif found := _mean_square(spread):
                kind, top = "RmsNorm", found[0]
            else:
                continue
            x, axes = found
            shape = x.shape or ()
            sizes = shape[-len(axes) :]
            rest = top and factors(term, keep=top).without([top], [root])
            is_last = sorted(axes) == list(range(len(shape) - len(axes), len(shape)))
            if rest and is_last and all(isinstance(size, int) for size in sizes):
                ones = x.terms.constant(np.ones(sizes, np.float32))
                return rest.applied_to(make(kind, x, ones, axis=-len(axes), epsilon=epsilon.number))
    return None


def _takes(x: Term, weight: Term) -> bool:
    """Whether `x` is a norm without a bias that only one operator reads, and `weight` fits it."""
    is_bare = x.kind in ("LayerNormalization", "RmsNorm") and len(x.inputs) == 2 and x.uses < 2
    return is_bare and weight.is_fixed and weight.shape == x.inputs[1].shape


def scale_and_bias(term: Term) -> Term | None:
    for x, scale in term.orders("Mul"):
        if _takes(x, scale) and x.inputs[1].number == 1:
            return x.remade(x.inputs[0], scale)
    for x, bias in term.orders("Add"):
        if _takes(x, bias) and x.kind == "LayerNormalization":
            return x.remade(*x.inputs, bias)
    return None


def spelled_rms_norm(term: Term) -> Term | None:
    """Opset 18 has none. ONNX Runtime fuses this spelling."""
    if term.kind != "RmsNorm":
        return None
    (x, scale), settings = term.inputs, term.attributes
    spread = make("ReduceMean", make("Pow", x, 2), list(range(settings["axis"], 0)), keepdims=1)
    root = make("Sqrt", make("Add", spread, settings["epsilon"]))
    return make("Mul", make("Div", x, root), scale)


def summed_residual(term: Term) -> Term | None:
    """ONNX Runtime fuses `Add` and a layer norm into a kernel that is slower on a CPU than both."""
    if term.kind != "LayerNormalization" or (total := term.inputs[0]).kind != "Add":
        return None
    if total.uses > 1 or len(total.shape) != 3 or any(x.is_fixed for x in total.inputs):
        return None
    return term.remade(make("Sum", *total.inputs, known=total.shape), *term.inputs[1:])


STATISTICS = (kept_axes, mean)
PATTERNS = (softmax, log_softmax, norm, scale_and_bias)
SPELLINGS = (spelled_rms_norm, summed_residual)
