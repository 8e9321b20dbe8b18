"""Complex numbers, as rotary embeddings use them. ONNX Runtime has none, so each is two floats."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxdist.export.onnx._arrays import expand, sizes
from jaxdist.export.onnx._graph import Unsupported, Value, cast, node
from jaxdist.export.onnx._walk import Op, Rule
from jaxdist.export.onnx.rules import _elementwise, _indexing, _shapes
from jaxdist.export.onnx.rules._conversions import floats_of

_BY_PARTS = (
    "add broadcast_in_dim concatenate dynamic_broadcast_in_dim dynamic_gather dynamic_reshape "
    "dynamic_slice gather negate real_dynamic_slice reshape select slice subtract transpose"
)


def _joined(real: Value, imaginary: Value) -> Value:
    return dataclasses.replace(real, imaginary=imaginary)


def _real(z: Value) -> Value:
    return dataclasses.replace(z, imaginary=None)


def _imaginary(z: Value) -> Value:
    if z.imaginary is None:
        raise Unsupported("of complex numbers that a loop carries")
    return z.imaginary.shaped(z.dims)


def _by_parts(rule: Callable[[Op], Value]) -> Rule:
    """Serves an operation that treats both parts alike. Other operands, such as indices, stay."""

    def apply(op: Op) -> Value:
        operands = ([part(x) if x.imaginary else x for x in op.operands] for part in _PARTS)
        return _joined(*(rule(dataclasses.replace(op, operands=each)) for each in operands))

    return apply


def _constant(op: Op) -> Value:
    pairs, shape = floats_of(op, np.float32).reshape(-1, 2), [size or 0 for size in op.shape]
    return _joined(*(op.graph.constant(np.resize(part, shape), np.float32) for part in pairs.T))


def _convert(op: Op) -> Value:
    (x,) = op.operands
    if "complex" not in str(op.mlir.result.type):
        raise Unsupported("from complex numbers")
    zeros = expand(op.graph.constant(0, np.float32), sizes(_real(x)))
    return x if x.imaginary else _joined(cast(x, np.float32), zeros)


def _multiply(op: Op) -> Value:
    (a, b), (c, d) = ((_real(z), _imaginary(z)) for z in op.operands)
    return _joined(a * c - b * d, a * d + b * c)


def _exponential(op: Op) -> Value:
    size, angle = node("Exp", _real(op.operands[0])), _imaginary(op.operands[0])
    return _joined(size * node("Cos", angle), size * node("Sin", angle))


_PARTS = (_real, _imaginary)
_PLAIN: dict[str, Callable] = _elementwise.RULES | _indexing.RULES | _shapes.RULES
_RULES: dict[str, Rule] = {
    **{name: _by_parts(_PLAIN[name]) for name in _BY_PARTS.split()},
    "complex": lambda op: _joined(*op.operands),
    "constant": _constant,
    "convert": _convert,
    "exponential": _exponential,
    "imag": lambda op: _imaginary(op.operands[0]),
    "multiply": _multiply,
    "real": lambda op: _real(op.operands[0]),
}
RULES = {f"{name}:complex64": rule for name, rule in _RULES.items()}
