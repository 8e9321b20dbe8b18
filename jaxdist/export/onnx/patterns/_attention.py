"""Patterns for matrix products, and for the scale and mask of attention."""

import math
from collections.abc import Sequence

import numpy as np

from jaxdist.export.onnx.patterns._algebra import factors, scalar
from jaxdist.export.onnx.patterns._inference import ELEMENTWISE, RESHAPES, axes_of, is_known
from jaxdist.export.onnx.patterns._terms import Term, make
from jaxdist.export.onnx.patterns._tidying import reshaped, transposed

_MOVES = RESHAPES | {"Transpose"}
_ABSORBING = -1e30  # Adding any score leaves a float32 this far below zero as it is.


def _swap(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def _moves_last_axis_up(term: Term) -> bool:
    order = term.attributes["perm"] if term.kind == "Transpose" else []
    return len(order) > 2 and order[-2] == len(order) - 1


def _without(x: Term, axes: Sequence[int], rank: int) -> Term:
    """Drops axes of size 1, which are counted as if `x` had been broadcast to `rank`."""
    first = rank - len(x.shape or ())
    return reshaped(x, tuple(n for axis, n in enumerate(x.shape or (), first) if axis not in axes))


def _renumbered(axis: int, dropped: Sequence[int]) -> int:
    return axis - sum(other < axis for other in dropped)


def early_squeeze(term: Term) -> Term | None:
    """`jax.nn.dot_product_attention` gives the heads a group axis, mostly of size 1."""
    if term.kind != "Squeeze" or (moved := term.inputs[0]).kind != "Transpose" or not term.shape:
        return None
    (x,), order = moved.inputs, moved.attributes["perm"]
    dropped = [order[axis] for axis in axes_of(term)]
    if moved.uses > 1 or x.shape is None:
        return None
    rest = [_renumbered(axis, dropped) for axis in order if axis not in dropped]
    return transposed(_without(x, dropped, len(order)), rest)


def late_unsqueeze(term: Term) -> Term | None:
    """Moves that axis on, until it meets the operator that drops it."""
    if term.kind not in ELEMENTWISE | {"Softmax", "Transpose"} or term.shape is None:
        return None
    if any(x.shape is None for x in term.inputs):
        return None
    rank = len(term.shape)
    for x in term.inputs:
        if x.kind != "Unsqueeze" or x.uses > 1 or x.inputs[0].shape is None:
            continue
        added = axes_of(x)
        if term.kind == "Transpose":
            rest = [_renumbered(a, added) for a in term.attributes["perm"] if a not in added]
            return reshaped(transposed(x.inputs[0], rest), term.shape)
        if x.shape == term.shape and term.attributes.get("axis") not in added:
            axis = {k: _renumbered(n, added) for k, n in term.attributes.items() if k == "axis"}
            inputs = (_without(each, added, rank) for each in term.inputs)
            return reshaped(term.remade(*inputs, **axis), term.shape)
    return None


def early_softmax(term: Term) -> Term | None:
    """Lets the transposes meet that `vmap` puts around a softmax."""
    if term.kind != "Softmax" or (moved := term.inputs[0]).kind != "Transpose" or moved.uses > 1:
        return None
    order, axis = moved.attributes["perm"], term.attributes["axis"]
    return transposed(term.remade(moved.inputs[0]), order) if order[axis] == axis else None


def swapped_product(term: Term) -> Term | None:
    """`einsum` may compute `(v.T @ p.T).T`, which transposes the largest array of attention."""
    if term.kind != "MatMul" or term.shape is None:
        return None
    a, b = term.inputs
    if not (_moves_last_axis_up(a) and _moves_last_axis_up(b) and len(a.shape) == len(b.shape)):
        return None
    order = _swap(len(term.shape))
    return transposed(make("MatMul", transposed(b, order), transposed(a, order)), order)


def early_bias(term: Term) -> Term | None:
    """Adds a bias before its product is split into heads, so that a runtime can join the two."""
    for split, bias in term.orders("Add"):
        if split.kind in RESHAPES and split.uses < 2 and bias.is_fixed and bias.shape:
            product, count = split.inputs[0], math.prod(bias.shape)
            fits = (split.shape or ())[-len(bias.shape) :] == bias.shape
            if fits and product.kind == "MatMul" and (product.shape or [0])[-1] == count:
                added = make("Add", product, reshaped(bias, (count,)))
                return split.remade(added, *split.inputs[1:])
    return None


def _moved(term: Term) -> tuple[list[Term], Term]:
    """Returns the changes of axes that lead to `term`, innermost first, and where they start."""
    moves: list[Term] = []
    while term.kind in _MOVES and term.uses < 2:
        moves, term = [term, *moves], term.inputs[0]
    return moves, term


def _replayed(moves: list[Term], x: Term) -> Term:
    for move in moves:
        x = move.remade(x, *move.inputs[1:])
    return x


def _scaled(term: Term) -> tuple[Term, float] | None:
    """Returns `x` and the number in `x * number` or `x / number`."""
    product = factors(term, depth=1)
    is_scaled = len(product.above) == 1 and not product.below and product.number != 1
    return (product.above[0], product.number) if is_scaled else None


def _is_between_activations(term: Term) -> bool:
    return term.kind == "MatMul" and not any(x.is_fixed for x in term.inputs)


def scale_beside_product(term: Term) -> Term | None:
    """A runtime scales within a product if the two are next to each other."""
    if found := _scaled(term):
        moves, product = _moved(found[0])
        if moves and _is_between_activations(product):
            return _replayed(moves, make("Mul", product, found[1]))
    for i, operand in enumerate(term.inputs if _is_between_activations(term) else ()):
        moves, start = _moved(operand)
        if start.uses < 2 and (found := _scaled(start)):
            inputs = [*term.inputs[:i], _replayed(moves, found[0]), *term.inputs[i + 1 :]]
            return make("Mul", term.remade(*inputs), found[1])
    return None


def _origin(term: Term) -> Term:
    """Returns what `term` was made from by moves, weights and numbers alone."""
    while term.kind in _MOVES | {"Add", "Div", "Gather", "MatMul", "Mul", "Slice"}:
        if not all(x.is_fixed or x.kind == "sizes" for x in term.inputs[1:]):
            break
        term = term.inputs[0]
    return term


def added_mask(term: Term) -> Term | None:
    """Adds the mask of self-attention, which is three times as quick as selecting by it.

    Selecting also hides a NaN among the scores. That changes nothing where queries, keys and values
    have one origin: the values then have the NaN too, and a weight of 0 does not hide it.
    """
    if term.kind != "MatMul" or term.dtype != np.float32:
        return None
    moves, weights = _moved(term.inputs[0])
    if weights.kind != "Softmax" or weights.uses > 1 or weights.inputs[0].kind != "Where":
        return None
    visible, scores, fill = weights.inputs[0].inputs
    product, values = _origin(scores), term.inputs[1]
    if product.kind != "MatMul" or not (scalar(fill) or 0) <= _ABSORBING:
        return None
    if any(_origin(x) is not _origin(values) for x in product.inputs):
        return None
    masked = make("Add", scores, make("Where", visible, 0, fill, dtype=term.dtype))
    return term.remade(_replayed(moves, weights.remade(masked)), values)


def _time_major(heads: Term) -> tuple[Term, Term] | None:
    """Returns the tokens that `heads` projects, and the same heads made with time before batch."""
    if heads.kind != "Transpose" or heads.attributes["perm"] not in ([0, 2, 1, 3], [0, 2, 3, 1]):
        return None
    if (split := heads.inputs[0]).kind != "Reshape" or not is_known(split.shape):
        return None
    (batch, time, *rest), added = split.shape, split.inputs[0]
    product, bias = next((p for p in added.orders("Add") if p[1].is_fixed), (added, None))
    if product.kind != "MatMul" or any(each.uses > 1 for each in (split, added, product)):
        return None
    x, kernel = product.inputs
    if product.shape != (batch, time, math.prod(rest)) or added.shape != product.shape:
        return None
    if not kernel.is_fixed or len(kernel.shape) != 2 or (bias and len(bias.shape) > 1):
        return None
    y = make("MatMul", transposed(x, [1, 0, 2]), kernel)
    y = make("Reshape", make("Add", y, bias) if bias else y, [time, batch, *rest], allowzero=1)
    return x, transposed(y, [1 - axis if axis < 2 else axis for axis in heads.attributes["perm"]])


def time_major_heads(term: Term) -> Term | None:
    """Transposes the tokens of self-attention once, in place of its queries, keys and values.

    ONNX Runtime's product reads heads where they lie, if time is their first axis.
    """
    if term.kind != "MatMul" or term.dtype != np.float32:
        return None
    first, second = term.inputs
    if not (right := _time_major(second)):
        return None
    if left := _time_major(first):
        return term.remade(left[1], right[1]) if left[0] is right[0] else None
    while first.kind in ("Add", "Mul", "Softmax", "Where"):
        first = first.inputs[first.kind == "Where"]
    is_moved = first.kind == "MatMul" and first.inputs[0].attributes.get("perm") == [1, 2, 0, 3]
    return term.remade(term.inputs[0], right[1]) if is_moved else None


def dense_layer(term: Term) -> Term | None:
    """A static quantizer rounds the result of a `Gemm` once, and of a product and a sum twice."""
    for product, bias in term.orders("Add") if term.dtype == np.float32 else ():
        if product.kind == "MatMul" and product.uses < 2 and len(product.shape or ()) == 2:
            x, kernel = product.inputs
            is_stored = kernel.kind == bias.kind == "constant" and kernel.array.size
            if is_stored and bias.shape == kernel.shape[1:]:
                return make("Gemm", x, kernel, bias, known=term.shape)
    return None


PRODUCTS = (early_squeeze, late_unsqueeze, early_softmax, swapped_product, early_bias)
PATTERNS = (scale_beside_product, added_mask)
SPELLINGS = (time_major_heads, dense_layer)
