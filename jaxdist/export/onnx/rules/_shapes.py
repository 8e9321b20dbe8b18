"""Operations that move elements about: reshaping, broadcasting, slicing, joining and padding.

Each has a static form, and a dynamic one that takes its sizes as operands. JAX builds those from
scalars, so the rules pass on which `entries` of a small array are known.
"""

import dataclasses
import math

from jaxdist.export.onnx import _arrays as arrays
from jaxdist.export.onnx._graph import Value, cast, node
from jaxdist.export.onnx._walk import HloOp, Rule

_MAX_ENTRIES = 64


def _count(shape: tuple[int | None, ...]) -> int:
    """Returns the number of elements of a small array, and otherwise 0."""
    count = math.prod(size or 0 for size in shape)
    return count if count <= _MAX_ENTRIES else 0


def _reshape(op: HloOp) -> Value:
    x = op.operands[0]
    return dataclasses.replace(arrays.reshape(x, op.sizes), entries=x.entries)


def _broadcast(op: HloOp) -> Value:
    x, places = op.operands[0], op.ints("broadcast_dimensions")
    new_axes = arrays.others(places, len(op.shape))
    ones = [
        axis for axis in range(len(op.shape)) if axis in new_axes or x.dims[places.index(axis)] == 1
    ]
    if all(op.shape[axis] == 1 for axis in ones) and not x.compact:  # Nothing is repeated.
        result = arrays.unsqueeze(arrays.sort_axes(x, places), new_axes)
        return dataclasses.replace(result, entries=x.entries if x.rank < 2 else None)
    # ONNX lines shapes up at their ends, so axes in front need no place of their own.
    first = min(places, default=len(op.shape))
    compact = arrays.sort_axes(x, places)
    compact = arrays.unsqueeze(compact, (axis - first for axis in new_axes if axis > first))
    if x.compact and x.compact.shape == ():
        compact = x.compact
    entries = x.entries * _count(op.shape) if x.entries and len(x.entries) == 1 else None
    result = arrays.expand(compact, op.sizes)
    return dataclasses.replace(result, compact=compact, entries=entries or None)


def _iota(op: HloOp) -> Value:
    axis, shape = op.attribute("iota_dimension").value, op.sizes
    steps = cast(arrays.arange(op.graph, shape[axis]), op.dtype)
    compact = arrays.along(steps, axis, len(shape))
    return dataclasses.replace(arrays.expand(compact, shape), compact=compact)


def _concatenate(op: HloOp) -> Value:
    axis = op.attribute("dimension").value
    result = node("Concat", *op.operands, axis=axis)
    if axis != 0 or not _count(op.shape):
        return result
    parts = (x.entries or (None,) * _count(x.dims) for x in op.operands)
    return dataclasses.replace(result, entries=tuple(entry for part in parts for entry in part))


def _slice(op: HloOp) -> Value:
    (x,) = op.operands
    spans = zip(*map(op.ints, ("start_indices", "limit_indices", "strides")), strict=True)
    return arrays.cut(x, {i: span for i, span in enumerate(spans) if span != (0, x.dims[i], 1)})


def _real_dynamic_slice(op: HloOp) -> Value:
    x, *bounds = op.operands
    spans = zip(*map(arrays.elements, bounds), strict=True)
    return arrays.cut(x, {i: span for i, span in enumerate(spans) if span != (0, x.dims[i], 1)})


def _pad(op: HloOp) -> Value:
    x, fill = op.operands
    names = ("edge_padding_low", "edge_padding_high", "interior_padding")
    return arrays.pad(x, fill, *map(op.ints, names))


def _dynamic_pad(op: HloOp) -> Value:
    x, fill, *amounts = op.operands
    return arrays.pad(x, fill, *map(arrays.elements, amounts))


def _dimension_size(op: HloOp) -> Value:
    size = arrays.sizes(op.operands[0])[op.attribute("dimension").value]
    return cast(size, op.dtype) if isinstance(size, Value) else op.graph.constant(size, op.dtype)


RULES: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "dynamic_broadcast_in_dim": _broadcast,
    "dynamic_iota": _iota,
    "dynamic_pad": _dynamic_pad,
    "dynamic_reshape": _reshape,
    "get_dimension_size": _dimension_size,
    "iota": _iota,
    "pad": _pad,
    "real_dynamic_slice": _real_dynamic_slice,
    "reshape": _reshape,
    "reverse": lambda op: arrays.flip(op.operands[0], op.ints("dimensions")),
    "slice": _slice,
    "transpose": lambda op: arrays.transpose(op.operands[0], op.ints("permutation")),
}
