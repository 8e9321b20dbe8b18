"""Matrix products and convolutions."""

from collections.abc import Sequence

from jax.extend.mlir.dialects import stablehlo

from jaxdist.export.onnx import _arrays as arrays
from jaxdist.export.onnx._arrays import Size
from jaxdist.export.onnx._graph import Unsupported, Value, cast, node
from jaxdist.export.onnx._walk import Op, Rule


def _dot_general(op: Op) -> Value:
    a, b = (arrays.wide(cast(x, op.dtype)) for x in op.operands)
    numbers = stablehlo.DotDimensionNumbers(op.attribute("dot_dimension_numbers"))
    a_batch, a_summed = numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions
    b_batch, b_summed = numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions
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
    return cast(result, op.dtype)


def _pad_spatial(x: Value, low: Sequence[Size], high: Sequence[Size]) -> Value:
    return arrays.pad(x, x.graph.constant(0, x.dtype), [0, 0, *low], [0, 0, *high])


def _plain(op: Op, x: Value, kernel: Value, padding: Sequence[Size]) -> Value:
    low, high, ones = padding[::2], padding[1::2], [1] * (x.rank - 2)
    settings = {
        "dilations": op.ints("rhs_dilation", ones),
        "group": op.attribute("feature_group_count").value,
        "strides": op.ints("window_strides", ones),
    }
    if all(isinstance(amount, int) and amount >= 0 for amount in padding):
        return node("Conv", x, kernel, pads=[*low, *high], **settings)
    return node("Conv", _pad_spatial(x, low, high), kernel, **settings)


def _transposed(op: Op, x: Value, kernel: Value, padding: Sequence[Size]) -> Value:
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


def _convolution(op: Op) -> Value:
    x, kernel, *given = op.operands
    if op.attribute("batch_group_count").value != 1:
        raise Unsupported("with batch groups")
    if x.rank == 2 or any(op.ints("window_reversal")):
        raise Unsupported("with a reversed window or none")
    d = stablehlo.ConvDimensionNumbers(op.attribute("dimension_numbers"))
    x_axes = [d.input_batch_dimension, d.input_feature_dimension, *d.input_spatial_dimensions]
    features = [d.kernel_output_feature_dimension, d.kernel_input_feature_dimension]
    x = arrays.transpose(cast(x, op.dtype), x_axes)
    kernel = arrays.transpose(cast(kernel, op.dtype), [*features, *d.kernel_spatial_dimensions])
    padding = arrays.elements(given[0]) if given else op.ints("padding", [0, 0] * (x.rank - 2))
    convolve = _transposed if set(op.ints("lhs_dilation", [1])) != {1} else _plain
    places = [d.output_batch_dimension, d.output_feature_dimension, *d.output_spatial_dimensions]
    return arrays.sort_axes(convolve(op, x, kernel, padding), places)


RULES: dict[str, Rule] = {
    "convolution": _convolution,
    "dot_general": _dot_general,
    "dynamic_conv": _convolution,
}
