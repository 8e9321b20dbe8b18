"""Reductions over sliding windows: pooling, and cumulative sums and their kin."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from jaxdist.export.onnx import _arrays as arrays
from jaxdist.export.onnx._arrays import Size
from jaxdist.export.onnx._graph import Unsupported, Value, cast, node
from jaxdist.export.onnx._walk import HloOp, Region, Rule
from jaxdist.export.onnx.rules._reductions import is_identity, reduce, running


@dataclasses.dataclass(frozen=True)
class _Window:
    """How the window moves along one axis."""

    size: Size = 1
    stride: Size = 1
    input_dilation: Size = 1
    dilation: Size = 1
    low: Size = 0
    high: Size = 0


def _cumulative(x: Value, initial: Value, region: Region, axis: int, window: _Window) -> Value:
    """JAX writes a running total as a window of the axis's length, with padding on one side."""
    length, backwards = arrays.sizes(x)[axis], window.low == 0
    if isinstance(window.size, Value):  # Only a run can tell whether it is that length.
        padding = window.low + window.high
        holds = arrays.equal(window.size, length) & arrays.equal(window.size, padding + 1)
        message = "A window of dynamic size that is padded on one side must span its axis"
        x = arrays.after(arrays.check(holds, message), x)
    flipped = [axis] if backwards else []
    return arrays.flip(running(arrays.flip(x, flipped), initial, region, axis), flipped)


def _is_cumulative(window: _Window, length: int | None) -> bool:
    one_sided = (window.low == 0) != (window.high == 0)
    if not one_sided or (window.stride, window.input_dilation, window.dilation) != (1, 1, 1):
        return False
    if isinstance(window.size, Value):
        return True
    return window.size == length and window.size - 1 in (window.low, window.high)


def _pool_axes(x: Value, windows: Sequence[_Window]) -> tuple[list[int], list[int]]:
    """Returns an order of axes that starts with a batch and channels, and those that it drops."""
    still = [axis for axis, window in enumerate(windows) if window == _Window()]
    if len(still) < 2:
        return [], []
    first, *between, last = still
    dropped = [axis for axis in between if x.dims[axis] == 1]
    return [first, last, *arrays.others([first, last, *dropped], x.rank)], dropped


def _pool(x: Value, kind: str, windows: Sequence[_Window]) -> Value:
    order, dropped = _pool_axes(x, windows)
    kept = [arrays.others(dropped, x.rank).index(axis) for axis in order]
    if dropped:
        x = node("Squeeze", x, dropped).shaped(x.dims[axis] for axis in sorted(order))
    x, spatial = arrays.transpose(x, kept), [windows[axis] for axis in order[2:]]
    shape = [size or 0 for size in arrays.static(window.size for window in spatial)]
    strides = [window.stride for window in spatial]
    pads = [*(window.low for window in spatial), *(window.high for window in spatial)]
    is_own = all(isinstance(n, int) and 0 <= n < k for n, k in zip(pads, shape * 2, strict=True))
    own, extra = (pads, [0] * len(pads)) if is_own else ([0] * len(pads), pads)
    added = [window.low + window.high if is_own else 0 for window in spatial]

    def pool(operator: str, y: Value, mode: str = "constant", **more: int) -> Value:
        sides = [0, 0, *extra[: len(shape)]], [0, 0, *extra[len(shape) :]]
        y = arrays.pad(y.shaped(x.dims), x.graph.constant(0, x.dtype), *sides, mode=mode)
        slide = functools.partial(
            node, operator, kernel_shape=shape, strides=strides, pads=own, **more
        )
        return arrays.over_windows(y, slide, shape, strides, added)

    if kind == "add":
        sums = pool("AveragePool", x, count_include_pad=1) * math.prod(shape)
        return arrays.unsqueeze(arrays.sort_axes(sums, kept), dropped)
    # ONNX Runtime's MaxPool skips a NaN, and never gives -inf. `missed` is those, and else 0.
    marks = arrays.where(arrays.is_nan(x), x, cast(x > -np.inf, x.dtype))
    missed = node("Log", node("Sign", pool("AveragePool", marks)))
    # A repeated edge changes no maximum, while -inf would leave a quantizer with no finite range.
    return arrays.unsqueeze(arrays.sort_axes(pool("MaxPool", x, "edge") + missed, kept), dropped)


def _is_pool(x: Value, kind: str | None, windows: Sequence[_Window]) -> bool:
    return (
        kind in ("add", "maximum")
        and x.dtype == np.float32
        and 3 <= len(_pool_axes(x, windows)[0]) <= 5
        and 0 not in x.dims
        and all(isinstance(w.size, int) and isinstance(w.stride, int) for w in windows)
        and all(window.dilation == window.input_dilation == 1 for window in windows)
    )


def _slide(x: Value, initial: Value, region: Region, axis: int, window: _Window) -> Value:
    """Lays out the windows along one axis side by side, and reduces each."""
    graph, reach = x.graph, (window.size - 1) * window.dilation
    stop = arrays.scalar(graph, arrays.sizes(x)[axis] - reach)
    starts = arrays.unsqueeze(node("Range", 0, stop, window.stride), [1])
    positions = starts + arrays.arange(graph, window.size) * window.dilation
    shape = [*x.dims[:axis], None, *arrays.static([window.size]), *x.dims[axis + 1 :]]
    result = reduce(arrays.take(x, positions, axis).shaped(shape), initial, region, [axis + 1])
    return result.shaped(shape[: axis + 1] + shape[axis + 2 :])


def _reduce_windows(
    op: HloOp, settings: Sequence[Sequence[Size]], padding: Sequence[Size]
) -> Value:
    if len(op.mlir.results) != 1:
        raise Unsupported("of several arrays at once")
    (x, initial), (region,) = op.operands[:2], op.regions
    windows = [_Window(*row) for row in zip(*settings, padding[::2], padding[1::2], strict=True)]
    moving = [axis for axis, window in enumerate(windows) if window != _Window()]
    neutral = is_identity(initial, region)
    if not neutral and region.combiner in ("add", "multiply"):
        raise Unsupported("whose initial value changes the result")
    if len(moving) == 1 and _is_cumulative(windows[moving[0]], x.dims[moving[0]]):
        result = _cumulative(x, initial, region, moving[0], windows[moving[0]])
        return result if neutral else region(result, initial)[0]
    if neutral and _is_pool(x, region.combiner, windows):
        return _pool(x, region.combiner or "", windows)
    gaps = [window.input_dilation - 1 for window in windows]
    x = arrays.pad(x, initial, padding[::2], padding[1::2], gaps)
    for axis in moving:
        x = _slide(x, initial, region, axis, windows[axis])
    return x if moving or neutral else region(x, initial)[0]


def _reduce_window(op: HloOp) -> Value:
    rank = op.operands[0].rank
    names = ("window_dimensions", "window_strides", "base_dilations", "window_dilations")
    settings = [op.ints(name, [1] * rank) for name in names]
    return _reduce_windows(op, settings, op.ints("padding", [0, 0] * rank))


def _dynamic_reduce_window(op: HloOp) -> Value:
    *settings, padding = map(arrays.elements, op.operands[-5:])
    return _reduce_windows(op, settings, padding)


RULES: dict[str, Rule] = {
    "dynamic_reduce_window": _dynamic_reduce_window,
    "reduce_window": _reduce_window,
}
