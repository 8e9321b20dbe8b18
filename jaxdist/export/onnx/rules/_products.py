"""Matrix products and convolutions."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.mlir.dialects import stablehlo

from jaxdist.export.onnx import _arrays as arrays
from jaxdist.export.onnx._arrays import Size
from jaxdist.export.onnx._graph import Unsupported, Value, cast, node
from jaxdist.export.onnx._walk import HloOp, Rule


def _dot_general(op: HloOp) -> Value:
    a, b = (arrays.wide(cast(x, op.dtype)) for x in op.operands)
    numbers = stablehlo.DotDimensionNumbers(op.attribute("dot_dimension_numbers"))
    left = a, numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions
    right = b, numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions
    is_stored = [x.name in op.graph.arrays for x in (a, b)]
    is_matrix = a.rank == 2 and not left[1] and len(left[2]) == 1
    if not (is_matrix and (b.rank > 2 or is_stored[0]) and not is_stored[1]):
        return cast(_matmul(*left, *right), op.dtype)
    # Equinox writes `weight @ x`, but runtimes and quantizers look for a weight on the right.
    last = len(op.shape) - 1
    return cast(arrays.transpose(_matmul(*right, *left), [last, *range(last)]), op.dtype)


def _matmul(
    a: Value,
    a_batch: list[int],
    a_summed: list[int],
    b: Value,
    b_batch: list[int],
    b_summed: list[int],
) -> Value:
    a_free = arrays.others([*a_batch, *a_summed], a.rank)
    b_free = arrays.others([*b_batch, *b_summed], b.rank)
    # Against a plain matrix, MatMul takes any number of leading axes.
    a_rows = [a_free] if a_batch or not a_free else [[axis] for axis in a_free]
    left = arrays.merge(a, [*([axis] for axis in a_batch), *a_rows, a_summed])
    right = arrays.merge(b, [*([axis] for axis in b_batch), b_summed, b_free])
    result = node("MatMul", left, right)
    if any(len(group) != 1 for group in (*a_rows, b_free)):
        shape = [arrays.sizes(a)[axis] for axis in (*a_batch, *a_free)]
        result = arrays.reshape(result, [*shape, *(arrays.sizes(b)[axis] for axis in b_free)])
    return result


def _pad_spatial(x: Value, low: Sequence[Size], high: Sequence[Size]) -> Value:
    return arrays.pad(x, x.graph.constant(0, x.dtype), [0, 0, *low], [0, 0, *high])


def _integer_conv(x: Value, kernel: Value, **settings: Any) -> Value:
    """Both go in as uint8: with signed bytes, ONNX Runtime's sums saturate on some processors."""
    zeros = [x.graph.constant(128 * (v.dtype == np.int8), np.uint8) for v in (x, kernel)]
    shifted = (
        cast(cast(v, np.int32) + z.scalar, np.uint8)
        for v, z in zip((x, kernel), zeros, strict=True)
    )
    return node("ConvInteger", *shifted, *zeros, dtype=np.int32, **settings)


def _plain(op: HloOp, x: Value, kernel: Value, padding: Sequence[Size]) -> Value:
    low, high, ones = padding[::2], padding[1::2], [1] * (x.rank - 2)
    if not all(isinstance(amount, int) and amount >= 0 for amount in padding):
        x, low, high = _pad_spatial(x, low, high), [0] * len(ones), [0] * len(ones)
    dilations, strides = op.ints("rhs_dilation", ones), op.ints("window_strides", ones)
    operator: Any = _integer_conv if x.dtype.itemsize == 1 else functools.partial(node, "Conv")
    settings = {"dilations": dilations, "strides": strides, "pads": [*low, *high]}
    settings["group"] = op.attribute("feature_group_count").value
    window = arrays.sizes(kernel)[2:]
    reach = [(size - 1) * step + 1 for size, step in zip(window, dilations, strict=True)]
    added = [a + b for a, b in zip(low, high, strict=True)]
    result = arrays.over_windows(
        x, lambda y: operator(y, kernel, **settings), reach, strides, added
    )
    return cast(result, op.dtype)


def _transposed(op: HloOp, x: Value, kernel: Value, padding: Sequence[Size]) -> Value:
    """ConvTranspose gives every position at which the kernel touches the spread-out input."""
    groups, ones = op.attribute("feature_group_count").value, [1] * (x.rank - 2)
    dilations, spatial = op.ints("rhs_dilation", ones), range(2, x.rank)
    _, inputs, *window = arrays.sizes(kernel)
    kernel = arrays.reshape(arrays.flip(kernel, spatial), [groups, -1, inputs, *window])
    kernel = arrays.transpose(kernel, [0, 2, 1, *range(3, x.rank + 1)])
    kernel = arrays.reshape(kernel, [groups * inputs, -1, *window])
    full = node(
        "ConvTranspose",
        x,
        kernel,
        dilations=dilations,
        group=groups,
        strides=op.ints("lhs_dilation"),
    )
    reach = [(size - 1) * dilation for size, dilation in zip(window, dilations, strict=True)]
    low, high = ([a - b for a, b in zip(padding[i::2], reach, strict=True)] for i in (0, 1))
    result = _pad_spatial(full.shaped([None] * x.rank), low, high)
    strides = zip(spatial, op.ints("window_strides", ones), strict=True)
    return arrays.cut(result, {axis: (0, 2**62, step) for axis, step in strides if step != 1})


def _convolution(op: HloOp) -> Value:
    x, kernel, *given = op.operands
    if op.attribute("batch_group_count").value != 1:
        raise Unsupported("with batch groups")
    if x.rank == 2 or any(op.ints("window_reversal")):
        raise Unsupported("with a reversed window or none")
    d = stablehlo.ConvDimensionNumbers(op.attribute("dimension_numbers"))
    x_axes = [d.input_batch_dimension, d.input_feature_dimension, *d.input_spatial_dimensions]
    features = [d.kernel_output_feature_dimension, d.kernel_input_feature_dimension]
    spread = set(op.ints("lhs_dilation", [1])) != {1}
    if spread or op.dtype.kind == "f" or not {x.dtype.name, kernel.dtype.name} <= {"int8", "uint8"}:
        x, kernel = cast(x, op.dtype), cast(kernel, op.dtype)
    x = arrays.transpose(x, x_axes)
    kernel = arrays.transpose(kernel, [*features, *d.kernel_spatial_dimensions])
    padding = arrays.elements(given[0]) if given else op.ints("padding", [0, 0] * (x.rank - 2))
    convolve = _transposed if spread else _plain
    places = [d.output_batch_dimension, d.output_feature_dimension, *d.output_spatial_dimensions]
    return arrays.sort_axes(convolve(op, x, kernel, padding), places)


RULES: dict[str, Rule] = {
    "convolution": _convolution,
    "dot_general": _dot_general,
    "dynamic_conv": _convolution,
}
