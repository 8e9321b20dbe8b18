"""Reductions over whole axes, and running totals."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdist.export.onnx import _arrays as arrays
from jaxdist.export.onnx._graph import Unsupported, Value, cast, node
from jaxdist.export.onnx._walk import HloOp, Region, Rule
from jaxdist.export.onnx.rules._elementwise import direction

_ARG_EXTREME = ["compare", "compare", "or", "compare", "compare", "and", "or", "select", "select"]


def _identity(kind: str | None, dtype: np.dtype) -> Any:
    """Returns the value that changes nothing when it is combined with another, if one is known."""
    if kind in ("maximum", "minimum") and dtype.kind != "b":
        low, high = (-np.inf, np.inf) if dtype.kind == "f" else _integer_range(dtype)
        return low if kind == "maximum" else high
    all_ones = np.array(-1).astype(dtype).item()
    return {"add": 0, "or": 0, "xor": 0, "multiply": 1, "and": all_ones}.get(kind or "")


def _integer_range(dtype: np.dtype) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def is_identity(initial: Value, region: Region) -> bool:
    neutral = _identity(region.combiner, initial.dtype)
    return neutral is not None and initial.scalar == neutral


def running(x: Value, initial: Value, region: Region, axis: int) -> Value:
    """Returns each element combined with all before it along `axis`."""
    if region.combiner == "add" and x.dtype != np.bool_:
        sums = node("CumSum", arrays.wide(x), arrays.scalar(x.graph, axis))
        return cast(sums, x.dtype).shaped(x.dims)
    length = arrays.scalar(x.graph, arrays.sizes(x)[axis])
    distances = x.graph.constant(2 ** np.arange(32), np.int64)

    def double_reach(step: Value, y: Value) -> list[Value]:
        low: list[arrays.Size] = [0] * x.rank
        low[axis] = arrays.take(distances, step)
        earlier = arrays.cut(arrays.pad(y, initial, low, [0] * x.rank), {axis: (0, length, 1)})
        return region(earlier.shaped(x.dims), y)

    steps = node("ReduceSum", cast(distances < length, np.int64), keepdims=0)
    return arrays.repeat(steps, double_reach, x)[0]


def _reduce_as_running(x: Value, initial: Value, region: Region, axes: Sequence[int]) -> Value:
    """Serves any function. Integers need it too: ONNX Runtime's sums of them do not wrap around."""
    kept = arrays.others(axes, x.rank)
    flat = arrays.merge(x, [*([axis] for axis in kept), axes])
    flat = arrays.pad(flat, initial, [*[0] * len(kept), 1], [0] * flat.rank)
    return arrays.take(running(flat, initial, region, len(kept)), -1, axis=len(kept))


def _operator(kind: str | None, dtype: np.dtype) -> str | None:
    if dtype == np.bool_:
        return {"or": "ReduceMax", "and": "ReduceMin"}.get(kind or "")
    sums = {"add": "ReduceSum", "multiply": "ReduceProd"} if dtype.kind == "f" else {}
    return {"maximum": "ReduceMax", "minimum": "ReduceMin", **sums}.get(kind or "")


def reduce(x: Value, initial: Value, region: Region, axes: Sequence[int]) -> Value:
    kind = _operator(region.combiner, x.dtype)
    if kind is None or any(x.dims[axis] == 0 for axis in axes):
        return _reduce_as_running(x, initial, region, axes)
    settings = {"keepdims": 0, "noop_with_empty_axes": 1}
    result = node(kind, arrays.ordered(x), list(axes), **settings)
    if x.dtype.kind == "f" and kind in ("ReduceMax", "ReduceMin"):  # ONNX Runtime's skip a NaN.
        result += node("ReduceSum", node("Clip", x, -1, 1), list(axes), **settings) * 0
    result = result > 0 if x.dtype == np.bool_ else cast(result, x.dtype)
    result = result.shaped(x.dims[axis] for axis in arrays.others(axes, x.rank))
    return result if is_identity(initial, region) else region(result, initial)[0]


def _arg_extreme(op: HloOp) -> list[Value]:
    """Serves `argmax` and `argmin`, which choose the first NaN, or else the first extreme."""
    x, positions = op.operands[:2]
    (axis,), is_max = op.ints("dimensions"), direction(op.regions[0].ops[0]) == "GT"
    keys = arrays.ordered(x)
    index = node("ArgMax" if is_max else "ArgMin", keys, axis=axis, dtype=np.int64)
    if x.dtype.kind == "f":
        nans = cast(arrays.is_nan(x), np.uint8)
        first = node("ArgMax", nans, axis=axis, dtype=np.int64)
        index = arrays.where(node("GatherElements", nans, first, axis=axis) > 0, first, index)
    chosen = (node("GatherElements", value, index, axis=axis) for value in (x, positions))
    return [node("Squeeze", value, [axis]) for value in chosen]


def _reduce(op: HloOp) -> Value | list[Value]:
    (region,) = op.regions
    if len(op.operands) == 2:
        x, initial = op.operands
        return reduce(x, initial, region, op.ints("dimensions"))
    if region.kinds == _ARG_EXTREME and len(op.ints("dimensions")) == 1:
        return _arg_extreme(op)
    raise Unsupported("of several arrays at once")


RULES: dict[str, Rule] = {"reduce": _reduce}
