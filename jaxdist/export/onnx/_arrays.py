"""Array functions on a graph's values, from which the rules are made."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdist.export.onnx._graph import OnnxGraph, Unsupported, Value, cast, node

Size = int | Value  # A size or an index: a number, or an int64 scalar that the graph computes.


def wide(x: Value) -> Value:
    """Returns `x` as int32, int64 or a float: the types that all of ONNX Runtime's kernels take."""
    if x.dtype.kind == "f" or x.dtype == np.int32:
        return x
    return cast(x, np.int32 if x.dtype.itemsize < 4 else np.int64)


def ordered(x: Value) -> Value:
    """As `wide`, for a caller that needs the values' order, and not only their bits."""
    if x.dtype == np.uint64:
        raise Unsupported("of uint64")
    return wide(x)


def total_order(x: Value) -> Value:
    """Returns keys that sort as JAX sorts `x`: with NaN above infinity."""
    if x.dtype.kind != "f":
        return ordered(x)
    finite = node("Min", cast(x, np.float64), np.finfo(np.float64).max)
    return where(is_nan(x), np.inf, finite)


def where(condition: Value, a: Any, b: Any) -> Value:
    dtype = (a if isinstance(a, Value) else b).dtype
    a, b = (v if isinstance(v, Value) else condition.graph.constant(v, dtype) for v in (a, b))
    if dtype == np.bool_:
        return (condition & a) | (~condition & b)
    return cast(node("Where", condition, wide(a), wide(b), dtype=wide(a).dtype), dtype)


def equal(a: Any, b: Any) -> Value:
    return node("Equal", a, b)


def is_nan(x: Value) -> Value:
    return node("IsNaN", x)


def is_negative(x: Value) -> Value:
    return (x < 0) | (1 / x < 0)  # The second is for -0.


def maximum(a: Any, b: Any) -> Any:
    return node("Max", a, b) if isinstance(a, Value) or isinstance(b, Value) else max(a, b)


def minimum(a: Any, b: Any) -> Any:
    return node("Min", a, b) if isinstance(a, Value) or isinstance(b, Value) else min(a, b)


def as_index(x: Value) -> Value:
    """Returns integers as int64, where those too large for it stay large."""
    return cast(minimum(x, 2**62) if x.dtype == np.uint64 else x, np.int64)


def scalar(graph: OnnxGraph, size: Size) -> Value:
    return size if isinstance(size, Value) else graph.constant(size, np.int64)


def vector(graph: OnnxGraph, items: Iterable[Size]) -> Value:
    items = list(items)
    if not any(isinstance(item, Value) for item in items):
        return graph.constant(items, np.int64)
    parts = (unsqueeze(i, [0]) if isinstance(i, Value) else [i] for i in items)
    return node("Concat", *parts, axis=0)


def take(x: Value, index: Size, axis: int = 0) -> Value:
    return node("Gather", x, scalar(x.graph, index), axis=axis)


def elements(x: Value) -> list[Size]:
    """Returns the flat elements of a small integer array, as numbers where they are known."""
    entries = x.entries or [None] * math.prod(size or 0 for size in x.dims)
    flat = as_index(x) if x.rank == 1 else reshape(as_index(x), [-1])
    return [take(flat, i) if entry is None else entry for i, entry in enumerate(entries)]


def sizes(x: Value) -> list[Size]:
    shape = node("Shape", x, dtype=np.int64)
    return [take(shape, axis) if size is None else size for axis, size in enumerate(x.dims)]


def static(shape: Iterable[Size]) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in shape]


def product(shape: Sequence[Size]) -> Size:
    return functools.reduce(lambda a, b: a * b, shape) if shape else 1


def arange(graph: OnnxGraph, stop: Size) -> Value:
    return node("Range", 0, scalar(graph, stop), 1).shaped(static([stop]))


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    if x.shape == tuple(shape):
        return x
    return node("Reshape", x, vector(x.graph, shape), allowzero=1).shaped(static(shape))


def expand(x: Value, shape: Sequence[Size]) -> Value:
    return node("Expand", x, vector(x.graph, shape)).shaped(static(shape))


def unsqueeze(x: Value, axes: Iterable[int]) -> Value:
    return node("Unsqueeze", x, listed) if (listed := list(axes)) else x


def along(x: Value, axis: int, rank: int) -> Value:
    """Returns a vector with that rank, lying along `axis`."""
    return unsqueeze(x, others([axis], rank))


def others(axes: Sequence[int], rank: int) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def transpose(x: Value, order: Sequence[int]) -> Value:
    if list(order) == sorted(order):
        return x
    result = node("Transpose", x, perm=list(order))
    return result if x.shape is None else result.shaped(x.shape[axis] for axis in order)


def sort_axes(x: Value, places: Sequence[int]) -> Value:
    """Orders the axes by their `places`, which undoes `transpose(x, places)`."""
    return transpose(x, np.argsort(places).tolist())


def merge(x: Value, groups: Sequence[Sequence[int]]) -> Value:
    """Returns an array with one axis for each group of the axes of `x`."""
    moved = transpose(x, [axis for group in groups for axis in group])
    if all(len(group) == 1 for group in groups):
        return moved
    return reshape(moved, [product([sizes(x)[axis] for axis in group]) for group in groups])


def cut(x: Value, spans: Mapping[int, tuple[Size, Size, Size]]) -> Value:
    """Slices the given axes, each by its start, stop and step."""
    if not spans:
        return x
    starts, stops, steps = (vector(x.graph, part) for part in zip(*spans.values(), strict=True))
    result = node("Slice", x, starts, stops, list(spans), steps)
    if x.shape is None:
        return result
    return result.shaped(None if axis in spans else size for axis, size in enumerate(x.shape))


def flip(x: Value, axes: Iterable[int]) -> Value:
    result = cut(x, dict.fromkeys(axes, (-1, -(2**63), -1)))
    return result if x.shape is None else result.shaped(x.shape)


def _spread(x: Value, fill: Value, axis: int, gap: Size) -> Value:
    """Puts `gap` elements between the neighbours along an axis."""
    shape = sizes(x)
    spaced = node("Pad", unsqueeze(x, [axis + 1]), vector(x.graph, [0, gap]), fill, [axis + 1])
    shape[axis] *= gap + 1
    return cut(reshape(spaced, shape), {axis: (0, maximum(shape[axis] - gap, 0), 1)})


def pad(
    x: Value,
    fill: Value,
    low: Sequence[Size],
    high: Sequence[Size],
    gaps: Sequence[Size] = (),
    *,
    mode: str = "constant",
) -> Value:
    """Pads each axis, or crops it by a negative amount, after putting `gaps` between elements."""
    if all(amount == 0 for amount in (*low, *high, *gaps)):
        return x
    y, fill = wide(x), wide(fill)
    for axis, gap in enumerate(gaps):
        y = y if gap == 0 else _spread(y, fill, axis, gap)
    padded = [(axis, a, b) for axis, (a, b) in enumerate(zip(low, high, strict=True)) if a or b]
    if padded:
        amounts = vector(x.graph, (maximum(amount, 0) for amount in (*low, *high)))
        shape = list(y.dims)
        for axis, _, _ in padded:
            shape[axis] = None
        y = node("Pad", y, amounts, fill, mode=mode).shaped(shape)
    # Cropping comes last, since it may reach into what the other side added.
    spans = {
        axis: (maximum(0 - a, 0), sizes(y)[axis] + minimum(b, 0), 1)
        for axis, a, b in padded
        if not all(isinstance(amount, int) and amount >= 0 for amount in (a, b))
    }
    return cast(cut(y, spans), x.dtype)


def repeat(count: Value, step: Callable[..., Sequence[Value]], *xs: Value) -> list[Value]:
    """Applies `xs = step(i, *xs)` for each `i` below `count`."""
    graph = count.graph

    def shaped(values: Iterable[Value]) -> list[Value]:
        return [value.shaped(x.dims) for value, x in zip(values, xs, strict=True)]

    with graph.scope():
        i, go = graph.parameter(np.int64, ()), graph.parameter(np.bool_, ())
        carried = [graph.parameter(x.dtype, x.dims) for x in xs]
        body = graph.body([i, go, *carried], [go, *shaped(step(i, *carried))])
    return shaped(graph.add("Loop", [count, None, *xs], [x.dtype for x in xs], body=body))


def over_windows(
    x: Value,
    slide: Callable[[Value], Value],
    reach: Sequence[Size],
    strides: Sequence[Size],
    padding: Sequence[Size],
) -> Value:
    """Applies a pooling or convolution along the axes after the first two.

    Where no window fits, JAX gives no frame, and ONNX Runtime one frame or an error. So a short
    axis is lengthened, and the frame that this gives is cut off.

    Args:
        x: Its input.
        slide: The operator.
        reach: For each of those axes, the elements from a window's start to its end.
        strides: For each of them.
        padding: For each of them, all that `slide` adds itself.
    """
    lacking: list[Size] = [0] * x.rank
    spans = {}
    for axis, (span, stride, added) in enumerate(zip(reach, strides, padding, strict=True), 2):
        spare = sizes(x)[axis] + (added - span)
        if isinstance(spare, Value) or spare < 0:
            lacking[axis] = maximum(0 - spare, 0)
            frames = where(spare < 0, 0, spare / stride + 1) if isinstance(spare, Value) else 0
            spans[axis] = (0, frames, 1)
    return cut(slide(pad(x, x.graph.constant(0, x.dtype), [0] * x.rank, lacking)), spans)


def check(holds: Value, message: str, earlier: Value | None = None) -> Value:
    """Returns `[0]` as `earlier` checks did, by a node named `message` that fails unless `holds`.

    ONNX has no assertion, but no runtime reshapes one element into two.
    """
    graph, label = holds.graph, holds.graph.label
    size = unsqueeze(where(holds, scalar(graph, 1), 2), [0])
    graph.label = message
    zero = node("Reshape", earlier or [0], size)
    graph.label = label
    return zero


def after(zero: Value, x: Value) -> Value:
    """Returns `x`, once the `check` that gave `zero` has passed."""
    same_shape = node("Gather", zero, [0] * x.rank)  # To Reshape, a size of 0 means "as it is".
    return node("Reshape", x, same_shape).shaped(x.dims)
