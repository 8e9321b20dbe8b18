"""Which operations keep the rows apart.

A rule gets the `Rows` of each operand, or None for one without rows. It raises if rows meet, and
else returns the results' `inner`. Their row axis needs no rule: it is the one that grows.
"""

import math
from collections.abc import Callable, Iterable, Sequence

from jaxdist.jaxprs.rows import _indexing
from jaxdist.jaxprs.rows._operation import Operation
from jaxdist.jaxprs.rows._tags import MixesError, Rows, common_inner, require

Operands = Sequence[Rows | None]
Rule = Callable[[Operation, Operands], int | None]

_ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e bitcast_convert_type cbrt ceil clamp clz complex conj
    convert_element_type copy cos cosh cospi digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1
    expm1 floor fma fmuladd ge gt igamma igammac imag integer_pow is_finite le le_to lgamma log
    log1p log2 log2p1 logistic lt lt_to max min mul mulhi name ne neg nextafter not
    one_minus_square or polygamma polynomial population_count pow real reduce_precision
    regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square stage stop_gradient sub tan tanh tanpi xor
    zeta random_clone random_fold_in random_seed random_unwrap random_wrap
"""
_MOVING = "broadcast_in_dim empty empty2 squeeze stack transpose"
_REDUCTIONS = """
    argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor
"""
_RUNNING = "cumlogsumexp cummax cummin cumprod cumsum top_k unstack"
_WINDOWS = """
    reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add
    select_and_scatter_add
"""
_MATRICES = "cholesky eigh qr svd triangular_solve"
DRAWS = ("random_bits", "random_split")


def _apart(op: Operation, rows: Operands) -> int | None:
    return common_inner(*(tag.inner for tag in rows if tag))


def _only(rows: Operands) -> Rows:
    if rows[0] is None:
        raise MixesError("depends on the batch size")
    return rows[0]


def _across(axes: Callable[[Operation], Iterable[int]]) -> Rule:
    """Returns the rule of an operation that combines elements along some axes only."""

    def rule(op: Operation, rows: Operands) -> int | None:
        for i, tag in enumerate(rows):
            require(not tag or tag.axis not in {axis % len(op.shape(i)) for axis in axes(op)})
        return _apart(op, rows)

    return rule


def _windows(op: Operation) -> list[int]:
    ones = (1,) * len(op.shape())
    names = ("window_dimensions", "window_strides", "base_dilation")
    settings = zip(op.params["padding"], *(op.params.get(n, ones) for n in names), strict=True)
    return [axis for axis, (pad, *sizes) in enumerate(settings) if any(pad) or set(sizes) != {1}]


def _reshape(op: Operation, rows: Operands) -> int | None:
    tag, axes = _only(rows), op.result_grows()
    require(len(axes) == 1 and op.params["dimensions"] is None)
    before, after = (
        math.prod(shape[axis + 1 :])
        for shape, axis in ((op.shape(), tag.axis), (op.result_shape(), axes[0]))
    )
    if before == after and op.shape()[tag.axis] == op.result_shape()[axes[0]]:
        return tag.inner
    stride = op.definite(tag) * before
    require(after and stride and stride % after == 0)
    return stride // after


def _tile(op: Operation, rows: Operands) -> int | None:
    if rows[0]:
        return rows[0].inner
    repeated = op.shape()[op.rows(None).axis]
    return None if repeated == 1 else repeated


def _concatenate(op: Operation, rows: Operands) -> int | None:
    axis = op.params["dimension"]
    if all(tag and tag.axis == axis for tag in rows):  # Such as two views of the batch.
        return common_inner(*(op.definite(tag, i) for i, tag in enumerate(rows) if tag))
    require(not any(tag and tag.axis == axis for tag in rows))
    return _apart(op, rows)


def _slice(op: Operation, rows: Operands) -> int | None:
    tag = _only(rows)
    starts = zip(op.params["start_indices"], op.twin.params["start_indices"], strict=True)
    for axis, (first, second) in enumerate(starts):
        if axis == tag.axis:  # It may pick whole views.
            view, other = map(divmod, (first, second), (n * (tag.inner or 1) for n in op.sizes))
            require(view == other and view[1] == 0)
            require(not op.params["strides"] or op.params["strides"][axis] == 1)
        else:
            require(first == second, "depends on the batch size")
    return tag.inner


def _dot(op: Operation, rows: Operands) -> int | None:
    contracted, _ = op.params["dimension_numbers"]
    require(not any(tag and tag.axis in axes for tag, axes in zip(rows, contracted, strict=True)))
    return _apart(op, rows)


def _convolution(op: Operation, rows: Operands) -> int | None:
    images, kernel = rows
    require(images and images.axis == op.params["dimension_numbers"].lhs_spec[0])
    require(not kernel and op.params["batch_group_count"] == 1)
    return _apart(op, rows)


def _draw(op: Operation, rows: Operands) -> int | None:
    (keys,) = rows
    if keys:
        return keys.inner
    # Every row gets numbers of its own. `with_own_draws` keeps that true across replicas.
    return op.result_shape()[op.rows(None).axis] // op.sizes[0]


def _fused_attention(op: Operation, rows: Operands) -> int | None:
    require(all(rows[:3]) and all(tag.axis == 0 for tag in rows if tag))
    require(not op.params["dropout_rate"], "would drop the same places on every replica")
    return _apart(op, rows)


RULES: dict[str, Rule] = {
    **dict.fromkeys((_ELEMENTWISE + _MOVING).split(), _apart),
    **dict.fromkeys(_REDUCTIONS.split(), _across(lambda op: op.params["axes"])),
    **dict.fromkeys(_RUNNING.split(), _across(lambda op: [op.params["axis"]])),
    **dict.fromkeys(_WINDOWS.split(), _across(_windows)),
    **dict.fromkeys(_MATRICES.split(), _across(lambda op: [-1, -2])),
    **dict.fromkeys(("rev", "reduce"), _across(lambda op: op.params["dimensions"])),
    **dict.fromkeys(DRAWS, _draw),
    "sort": _across(lambda op: [op.params["dimension"]]),
    "fft": _across(lambda op: range(-len(op.params["fft_lengths"]), 0)),
    "pad": _across(lambda op: [i for i, p in enumerate(op.params["padding_config"]) if any(p)]),
    "split": _apart,  # Each part must hold whole views, which `Operation.rows` checks.
    "iota": _apart,
    "reshape": _reshape,
    "tile": _tile,
    "concatenate": _concatenate,
    "slice": _slice,
    "dynamic_slice": _indexing.whole_row_axis,
    "dynamic_update_slice": _indexing.whole_row_axis,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "dot_product_attention_fwd_wrapper": _fused_attention,
    "dot_product_attention_bwd_wrapper": _fused_attention,
}
