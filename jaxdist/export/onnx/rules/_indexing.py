"""Reading and writing at computed positions.

StableHLO moves a window that sticks out back inside the array, or for a scatter drops it. ONNX
raises instead, or counts from the end, so every index is made valid first. The indexed axes are
merged into one, whose elements are called rows here, and one Gather or ScatterElements does the
rest. ScatterND is not used: ONNX Runtime's threads lose updates where its indices repeat.
"""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence

import numpy as np
from jax.extend.mlir.dialects import stablehlo

from jaxdist.export.onnx import _arrays as arrays
from jaxdist.export.onnx._arrays import Size
from jaxdist.export.onnx._graph import Unsupported, Value, cast, node
from jaxdist.export.onnx._walk import HloOp, Region, Rule

_COMBINERS = {"add": "add", "maximum": "max", "minimum": "min", "multiply": "mul"}
_COMBINERS |= {"subtract": "add", "and": "min", "or": "max"}


def _clamp(start: Size, window: Size, size: Size) -> Size:
    return arrays.maximum(arrays.minimum(start, size - window), 0)


def _index(x: Value) -> Size:
    return arrays.as_index(x) if x.scalar is None else min(x.scalar, 2**62)


def _starts(
    indices: Value, axes: Sequence[int], batching: Mapping[int, int]
) -> tuple[dict[int, Value], list[Size]]:
    """Returns where the windows start along some of the operand's axes, and their batch's shape.

    Args:
        indices: Its last axis has an index for each of `axes`, and its others are the batch.
        axes: Axes of the operand.
        batching: For an axis of the operand, the axis of the batch that it runs along with.
    """
    *batch, _ = arrays.sizes(indices)
    columns = arrays.as_index(indices)
    starts = {axis: arrays.take(columns, i, axis=len(batch)) for i, axis in enumerate(axes)}
    for axis, other in batching.items():
        starts[axis] = arrays.along(arrays.arange(indices.graph, batch[other]), other, len(batch))
    return starts, batch


def _index_vector_last(indices: Value, axis: int) -> Value:
    if axis != indices.rank - 1:
        raise Unsupported("whose index vector is not the last axis")
    return indices


def _rows(
    x: Value, axes: Sequence[int], starts: Mapping[int, Size], windows: Mapping[int, Size]
) -> Value:
    """Returns row numbers, for `axes` merged: the starts' axes first, then one for each window."""
    rows: Value | None = None
    for axis in axes:
        position = arrays.scalar(x.graph, starts.get(axis, 0))
        position = arrays.unsqueeze(position, range(-len(windows), 0))
        if axis in windows:
            steps = arrays.arange(x.graph, windows[axis])
            position += arrays.along(steps, list(windows).index(axis), len(windows))
        rows = position if rows is None else rows * arrays.sizes(x)[axis] + position
    return rows or arrays.scalar(x.graph, 0)


def _gather(op: HloOp) -> Value:
    x, indices, *given = op.operands
    numbers = stablehlo.GatherDimensionNumbers(op.attribute("dimension_numbers"))
    window = arrays.elements(given[0]) if given else op.ints("slice_sizes")
    batching = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    indices = _index_vector_last(indices, numbers.index_vector_dim)
    starts, batch = _starts(indices, numbers.start_index_map, dict(batching))
    clamped = {a: _clamp(start, window[a], arrays.sizes(x)[a]) for a, start in starts.items()}

    dropped = [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]
    indexed = sorted({*starts, *dropped})
    windows = {axis: window[axis] for axis in indexed if axis not in dropped}
    plain = arrays.others(indexed, x.rank)
    before = [axis for axis in plain if indexed and axis < indexed[0]]
    behind = plain[len(before) :]
    rows = arrays.expand(_rows(x, indexed, clamped, windows), [*batch, *windows.values()])
    x = arrays.cut(x, {a: (0, window[a], 1) for a in plain if window[a] != x.dims[a]})
    table = arrays.merge(x, [*([axis] for axis in before), indexed, *([axis] for axis in behind)])
    result = node("Gather", table, rows, axis=len(before))

    place = dict(zip(arrays.others(dropped, x.rank), numbers.offset_dims, strict=True))
    batch_places = arrays.others(numbers.offset_dims, len(op.shape))
    places = [*(place[a] for a in before), *batch_places, *(place[a] for a in (*windows, *behind))]
    return arrays.sort_axes(result, places)


def _dynamic_slice(op: HloOp) -> Value:
    x, *indices = op.operands
    spans = {}
    for axis, window in enumerate(op.ints("slice_sizes")):
        if window != x.dims[axis]:
            start = _clamp(_index(indices[axis]), window, arrays.sizes(x)[axis])
            spans[axis] = (start, start + window, 1)
    return arrays.cut(x, spans)


def _leading(x: Value, window: Sequence[Size | None], moved: Sequence[int] = ()) -> range:
    """Returns the fewest first axes such that a window is known to fill all the later ones."""
    partial = [axis for axis, size in enumerate(x.dims) if size is None or size != window[axis]]
    return range(max([*partial, *moved], default=-1) + 1)


def write_rows(x: Value, axes: range, rows: Value, updates: Value, reduction: str) -> Value:
    """Writes into `x` with `axes` merged. Where rows repeat, their updates are taken in order."""
    shape = arrays.sizes(x)
    width = arrays.product(shape[len(axes) :])
    block = [node("Size", rows), width]
    table = arrays.reshape(x, [arrays.product(shape[: len(axes)]), width])
    rows = arrays.expand(arrays.reshape(rows, [block[0], 1]), block)
    result = node(
        "ScatterElements", table, rows, arrays.reshape(updates, block), reduction=reduction
    )
    return arrays.reshape(result, shape)


def block_rows(x: Value, block: Value, indices: Sequence[Value]) -> tuple[range, Value]:
    """Returns the axes to merge, and the rows that `dynamic_update_slice` writes `block` to."""
    axes, window = _leading(x, block.dims), arrays.sizes(block)
    starts = {a: _clamp(_index(indices[a]), window[a], arrays.sizes(x)[a]) for a in axes}
    rows = _rows(x, axes, starts, {axis: window[axis] for axis in axes})
    return axes, rows.shaped(block.dims[: len(axes)])


def _dynamic_update_slice(op: HloOp) -> Value:
    x, block, *indices = op.operands
    result = write_rows(x, *block_rows(x, block, indices), block, "none")
    return dataclasses.replace(result, written=(x, block, indices))


def _reduction(region: Region, dtype: np.dtype) -> str:
    if region.returns_argument(0, 1):
        return "none"
    kind = region.combiner
    if kind not in _COMBINERS or (kind in ("and", "or") and dtype != np.bool_):
        raise Unsupported("with a function other than set, add, subtract, multiply, min or max")
    return _COMBINERS[kind]


def _scatter(op: HloOp) -> Value:
    if len(op.operands) != 3:
        raise Unsupported("into several arrays")
    x, indices, updates = op.operands
    numbers = stablehlo.ScatterDimensionNumbers(op.attribute("scatter_dimension_numbers"))
    batching = zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    indices = _index_vector_last(indices, numbers.index_vector_dim)
    starts, batch = _starts(indices, numbers.scattered_dims_to_operand_dims, dict(batching))

    window: list[Size] = [1] * x.rank
    kept = arrays.others([*numbers.inserted_window_dims, *numbers.input_batching_dims], x.rank)
    for axis, place in zip(kept, numbers.update_window_dims, strict=True):
        window[axis] = arrays.sizes(updates)[place]
    axes = _leading(x, window, list(starts))
    rows = _rows(x, axes, starts, {axis: window[axis] for axis in axes})
    rows = arrays.expand(rows, [*batch, *window[: len(axes)]])
    batch_places = arrays.others(numbers.update_window_dims, updates.rank)
    updates = arrays.merge(updates, [batch_places, numbers.update_window_dims])

    tests = ((at >= 0) & (at <= arrays.sizes(x)[a] - window[a]) for a, at in starts.items())
    inside = functools.reduce(operator.and_, tests, op.graph.constant(True, np.bool_))
    inside = arrays.reshape(arrays.expand(inside, batch), [arrays.product(batch)])
    rows = arrays.merge(rows, [range(len(batch)), range(len(batch), rows.rank)])
    rows, updates = (node("Compress", value, inside, axis=0) for value in (rows, updates))
    return _combine(op.regions[0], x, axes, rows, updates)


def _combine(region: Region, x: Value, axes: range, rows: Value, updates: Value) -> Value:
    reduction = _reduction(region, x.dtype)
    widen = arrays.ordered if reduction in ("max", "min") else arrays.wide
    target, updates = widen(x), widen(updates)
    if region.combiner == "subtract":
        updates = node("Neg", updates)
    result = write_rows(target, axes, rows, updates, reduction)
    if reduction in ("max", "min") and x.dtype.kind == "f":  # ONNX Runtime's skip a NaN.
        result = write_rows(result, axes, rows, node("Sign", updates) * 0, "add")
    return cast(result, x.dtype)


RULES: dict[str, Rule] = {
    "dynamic_gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": _scatter,
}
