"""Sorting, and the largest elements. ONNX's TopK puts equal elements in their first order."""

import numpy as np

from jaxdist.export.onnx import _arrays as arrays
from jaxdist.export.onnx._arrays import Size
from jaxdist.export.onnx._graph import Unsupported, Value, cast, node
from jaxdist.export.onnx._walk import HloOp, Rule
from jaxdist.export.onnx.rules._elementwise import direction


def _order(x: Value, count: Size, axis: int, *, largest: bool) -> Value:
    keys = arrays.total_order(x)
    inputs = [keys, arrays.vector(x.graph, [count])]
    return x.graph.add("TopK", inputs, [keys.dtype, np.int64], axis=axis, largest=int(largest))[1]


def _top_k(op: HloOp) -> list[Value]:
    x, *given = op.operands
    order = _order(x, arrays.as_index(given[0]) if given else op.shape[-1] or 0, -1, largest=True)
    return [node("GatherElements", x, order, axis=-1), cast(order, op.dtypes[1])]


def _approximate_top_k(op: HloOp) -> list[Value]:
    """The exact answer meets any target of recall, and is what XLA gives on a CPU."""
    axis = op.attribute("mhlo.backend_config")["reduction_dim"].value
    count = op.sizes[axis]
    order = _order(op.operands[0], count, axis, largest=direction(op.regions[0].ops[0]) == "GT")
    return [node("GatherElements", x, order, axis=axis) for x in op.operands[:2]]


def _sort(op: HloOp) -> list[Value]:
    """JAX sorts upwards by its first operands in turn, and its comparison reads only those."""
    (region,), axis = op.regions, op.attribute("dimension").value
    tests = {direction(inner) for inner in region.ops if inner.name == "stablehlo.compare"}
    if not tests <= {"LT", "EQ", "NE"}:
        raise Unsupported("in an order of its own")
    read = [any(True for _ in argument.uses) for argument in list(region.block.arguments)[::2]]
    values, length = list(op.operands), arrays.sizes(op.operands[0])[axis]
    for key in np.flatnonzero(read)[::-1]:
        order = _order(values[key], length, axis, largest=False)
        values = [node("GatherElements", value, order, axis=axis) for value in values]
    return values


RULES: dict[str, Rule] = {
    "ApproxTopK": _approximate_top_k,
    "chlo.top_k": _top_k,
    "dynamic_approx_top_k": _approximate_top_k,
    "dynamic_top_k": _top_k,
    "sort": _sort,
}
