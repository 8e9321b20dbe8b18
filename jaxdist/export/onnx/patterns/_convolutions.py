"""Patterns that keep the channels first between convolutions, and fold into them what follows."""

from typing import Any

import jax
import numpy as np

from jaxdist.export.onnx.patterns._inference import ELEMENTWISE, REDUCTIONS, axes_of, is_known
from jaxdist.export.onnx.patterns._terms import Term, make
from jaxdist.export.onnx.patterns._tidying import moves_only_ones, reshaped, transposed

# These give finite results for finite operands, short of an overflow.
_FINITE = {"Add", "Clip", "Concat", "Gelu", "LeakyRelu", "MaxPool", "Mul", "Relu", "Sigmoid"}
_FINITE |= {"HardSigmoid", "Pad", "Slice", "Sub", "Tanh", "Transpose", "LayerNormalization"}
_MAX_DEPTH = 10


def _channels_last(term: Term | None) -> list[int] | None:
    """Returns the order of a transpose that moves the second axis to the end."""
    order = term.attributes["perm"] if term and term.kind == "Transpose" else []
    return order if len(order) > 2 and order == [0, *range(2, len(order)), 1] else None


def _channels_first(x: Term, order: list[int]) -> Term | None:
    """Undoes the transpose `order` on an operand, if that costs nothing."""
    if x.shape == ():
        return x
    if x.shape is None:
        return None
    shape, back = (1,) * (len(order) - len(x.shape)) + x.shape, np.argsort(order).tolist()
    if _channels_last(x) == order or x.is_fixed:
        return transposed(reshaped(x, shape), back)
    return (
        reshaped(x, tuple(shape[axis] for axis in back)) if moves_only_ones(shape, back) else None
    )


def late_transpose(term: Term) -> Term | None:
    """Moves a convolution's transpose behind the next operator, until it meets its inverse."""
    order = next(filter(None, map(_channels_last, term.inputs)), None)
    if order is None or term.shape is None:
        return None
    x = term.inputs[0].inputs[0] if _channels_last(term.inputs[0]) else None
    if term.kind in ELEMENTWISE | {"Concat"} and len(term.shape) == len(order):
        inputs = [_channels_first(each, order) for each in term.inputs]
        axis = {"axis": order[term.attributes["axis"]]} if term.kind == "Concat" else {}
        return transposed(term.remade(*inputs, **axis), order) if all(inputs) else None
    if x and term.kind in REDUCTIONS and len(term.inputs) > 1:
        axes = [order[axis] for axis in axes_of(term)]
        kept = [axis for axis in order if term.attributes["keepdims"] or axis not in axes]
        return transposed(term.remade(x, sorted(axes)), np.argsort(np.argsort(kept)).tolist())
    if x and term.kind == "Gather" and len(term.inputs[1].shape or ()) == 1:
        axis = order[term.attributes.get("axis", 0)]
        return transposed(term.remade(x, term.inputs[1], axis=axis), order)
    if x and term.kind == "Slice":
        _, starts, stops, _, steps = term.inputs
        axes = [order[axis] for axis in axes_of(term, 3)]
        return transposed(term.remade(x, starts, stops, axes, steps), order)
    if x and term.kind == "Pad" and len(term.inputs) == 3 and is_known(term.inputs[1].entries):
        amounts = term.inputs[1].entries
        moved = [amounts[side + axis] for side in (0, len(order)) for axis in np.argsort(order)]
        return transposed(term.remade(x, moved, term.inputs[2]), order)
    return None


def _per_channel(term: Term, rank: int) -> Any:
    """Returns a constant as a vector or a number, if it differs only between channels."""
    if term.kind != "constant" or term.array.ndim > rank or not np.isfinite(term.array).all():
        return None
    shape = (1,) * (rank - term.array.ndim) + term.array.shape
    return term.array.ravel().astype(np.float64) if shape[1] == term.array.size else None


def folded_into_convolution(term: Term) -> Term | None:
    """Folds a bias, or each step of a batch norm, into the weights."""
    pairs = [*term.orders("Add"), *term.orders("Mul")]
    for conv, other in [term.inputs] if term.kind in ("Div", "Sub") else pairs:
        if conv.kind != "Conv" or conv.uses > 1 or conv.shape is None or conv.shape != term.shape:
            continue
        x, kernel, *bias = conv.inputs
        values = _per_channel(other, len(conv.shape))
        if values is None or any(each.kind != "constant" for each in (kernel, *bias)):
            continue
        if term.kind == "Add" and not bias and values.size == kernel.shape[0]:
            return conv.remade(x, kernel, reshaped(other, values.shape))
        old = bias[0].array if bias else np.zeros(kernel.shape[0])
        name = bias[0].name if bias else other.name
        if term.kind in ("Add", "Sub"):
            shifted = old + values if term.kind == "Add" else old - values
            return conv.remade(x, kernel, term.terms.constant(shifted, term.dtype, name))
        if term.kind == "Mul" or values.all():
            scale = values if term.kind == "Mul" else 1 / values
            scaled = term.terms.constant((kernel.array.T * scale).T, term.dtype, kernel.name)
            return conv.remade(
                x, scaled, *(term.terms.constant(old * scale, term.dtype, name) for _ in bias)
            )
    return None


def same_padding(term: Term) -> Term | None:
    """Leaves "SAME" padding to the operator, where a dynamic size made it a `Pad`."""
    if term.kind not in ("Conv", "MaxPool") or (pad := term.inputs[0]).kind != "Pad":
        return None
    x, amounts, fill = pad.inputs[:3]
    settings = dict(term.attributes)
    window = settings.get("kernel_shape") or (term.inputs[1].shape or ())[2:]
    is_neutral = (
        pad.attributes.get("mode") == "edge"
        if term.kind == "MaxPool"
        else fill.number == 0 and pad.attributes.get("mode") == "constant"
    )
    if not (is_neutral and is_known(x.shape) and is_known(amounts.entries) and is_known(window)):
        return None
    if any(settings.pop("pads", [1])) or set(settings.get("dilations", [1])) != {1}:
        return None
    if any(size < stride for size, stride in zip(window, settings["strides"], strict=True)):
        return None
    low, high = zip(
        *jax.lax.padtype_to_pads(x.shape[2:], window, settings["strides"], "SAME"), strict=True
    )
    if amounts.entries != (0, 0, *low, 0, 0, *high):
        return None
    return make(term.kind, x, *term.inputs[1:], auto_pad="SAME_UPPER", **settings)


def _is_finite(term: Term, depth: int = _MAX_DEPTH) -> bool:
    if term.kind == "constant":
        return bool(np.isfinite(term.array).all())
    if term.kind in ("Conv", "MatMul") or term.dtype.kind != "f":
        return True
    if term.kind == "Pad" and term.attributes.get("mode") == "edge":
        return False  # It stands for -inf, which a window may hold alone.
    return depth > 0 and term.kind in _FINITE and all(_is_finite(x, depth - 1) for x in term.inputs)


def bare_max_pool(term: Term) -> Term | None:
    """Drops what the rule adds for -inf and NaN, where the pool reads the output of a layer."""
    for frames, missed in term.orders("Add"):
        pool = frames.inputs[0] if frames.kind == "Slice" else frames
        is_mark = missed.kind == "Log" and missed.inputs[0].kind == "Sign"
        if pool.kind == "MaxPool" and is_mark and missed.label == pool.label == term.label:
            return frames if _is_finite(pool.inputs[0]) else None
    return None


def _is_cut(term: Term) -> bool:
    """Whether this is a convolution without the frames that a short input does not have."""
    is_sole = term.kind == "Slice" and term.uses < 2 and term.inputs[0].uses < 2
    return is_sole and term.inputs[0].kind == "Conv" and min(axes_of(term, 3)) > 1


def late_cut(term: Term) -> Term | None:
    """Lets a bias, a batch norm and a ReLU reach their convolution past that slice."""
    if term.kind not in ("Add", "Div", "Mul", "Relu", "Sub") or term.shape is None:
        return None
    cut, *others = sorted(term.inputs, key=lambda x: x.kind == "constant")
    if not _is_cut(cut) or any(_per_channel(x, len(term.shape)) is None for x in others):
        return None
    inner = term.remade(*(x.inputs[0] if x is cut else x for x in term.inputs))
    return cut.remade(inner, *cut.inputs[1:])


LAYOUT = (late_transpose, same_padding)
PATTERNS = (folded_into_convolution, late_cut, bare_max_pool)
