"""Complex numbers and Fourier transforms. ONNX Runtime has no such dtype, so each is two floats."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.mlir.dialects import stablehlo

from jaxdist.export.onnx._arrays import cut, expand, sizes, take, unsqueeze
from jaxdist.export.onnx._graph import Unsupported, Value, cast, node
from jaxdist.export.onnx._walk import HloOp, Rule
from jaxdist.export.onnx.rules import _elementwise, _indexing, _products, _reductions, _shapes
from jaxdist.export.onnx.rules._conversions import floats_of

_BY_PARTS = (
    "add broadcast_in_dim concatenate dynamic_broadcast_in_dim dynamic_gather dynamic_reshape "
    "dynamic_pad dynamic_slice dynamic_update_slice gather negate pad real_dynamic_slice reshape "
    "reverse select slice subtract transpose"
)


def _joined(real: Value, imaginary: Value) -> Value:
    return dataclasses.replace(real, imaginary=imaginary, written=None)


def _real(z: Value) -> Value:
    return dataclasses.replace(z, imaginary=None)


def _imaginary(z: Value) -> Value:
    if z.imaginary is None:
        raise Unsupported("of complex numbers that a loop carries")
    return z.imaginary.shaped(z.dims)


def _by_parts(rule: Callable[[HloOp], Value]) -> Rule:
    """Serves an operation that treats both parts alike. Other operands, such as indices, stay."""

    def apply(op: HloOp) -> Value:
        operands = ([part(x) if x.imaginary else x for x in op.operands] for part in _PARTS)
        return _joined(*(rule(dataclasses.replace(op, operands=each)) for each in operands))

    return apply


def _constant(op: HloOp) -> Value:
    pairs, shape = floats_of(op, np.float32).reshape(-1, 2), [size or 0 for size in op.shape]
    return _joined(*(op.graph.constant(np.resize(part, shape), np.float32) for part in pairs.T))


def _as_complex(x: Value) -> Value:
    if x.imaginary:
        return x
    return _joined(cast(x, np.float32), expand(x.graph.constant(0, np.float32), sizes(x)))


def _convert(op: HloOp) -> Value:
    (x,) = op.operands
    if "complex" not in str(op.mlir.result.type):
        raise Unsupported("from complex numbers")
    return _as_complex(x)


def _linear(rule: Callable[[HloOp], Any]) -> Rule:
    """Serves a reduction or scatter, if it adds or overwrites."""

    def apply(op: HloOp) -> Any:
        if op.regions[0].combiner != "add" and not op.regions[0].returns_argument(0, 1):
            raise Unsupported("of complex numbers, other than a sum")
        return _by_parts(rule)(op)

    return apply


def _product(rule: Callable[[HloOp], Any]) -> Rule:
    """Serves an operation that is linear in each of its two operands."""

    def apply(op: HloOp) -> Value:
        def times(x: Value, y: Value) -> Value:
            return rule(dataclasses.replace(op, operands=[x, y]))

        (a, b), (c, d) = ((_real(z), _imaginary(z)) for z in map(_as_complex, op.operands))
        return _joined(times(a, c) - times(b, d), times(a, d) + times(b, c))

    return apply


def _wide_parts(z: Value) -> list[Value]:
    """In float64, the squares of the parts neither overflow nor vanish."""
    return [cast(part(z), np.float64) for part in _PARTS]


def _divide(op: HloOp) -> Value:
    (a, b), (c, d) = map(_wide_parts, op.operands)
    parts = (part / (c * c + d * d) for part in (a * c + b * d, b * c - a * d))
    return _joined(*(cast(part, np.float32) for part in parts))


def _absolute(op: HloOp) -> Value:
    a, b = _wide_parts(op.operands[0])
    return cast(node("Sqrt", a * a + b * b), np.float32)


def _fft(op: HloOp) -> Value:
    """ONNX's DFT takes one axis, the parts along a last axis, and a batch in front."""
    (z,), kind = op.operands, stablehlo.FftTypeAttr(op.attribute("fft_type")).value
    lengths, last = op.ints("fft_length"), z.rank
    parts = [part(z) for part in _PARTS] if z.imaginary else [z]
    # In float32, ONNX Runtime loses digits at a length that is no power of two.
    dtype = np.float64 if any(n & (n - 1) for n in lengths) else np.float32
    x = cast(node("Concat", *(unsqueeze(part, [0, -1]) for part in parts), axis=-1), dtype)
    axes, inverse = range(last - len(lengths) + 1, last + 1), kind.startswith("I")
    for axis in axes if inverse else reversed(axes):
        if kind == "IRFFT" and axis == last:  # The other half is the conjugate of this one.
            mirror = cut(x, {axis: ((lengths[-1] - 1) // 2, 0, -1)})
            x = node("Concat", x, mirror * op.graph.constant([1, -1], dtype), axis=axis)
        half = int(kind == "RFFT" and axis == last)
        x = node("DFT", x, axis=axis, inverse=int(inverse), onesided=half)
    real, imaginary = (take(node("Squeeze", cast(x, np.float32), [0]), i, -1) for i in (0, 1))
    return real if kind == "IRFFT" else _joined(real, imaginary)


def _exponential(op: HloOp) -> Value:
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
    "abs": _absolute,
    "divide": _divide,
    "dot_general": _product(_products.RULES["dot_general"]),
    "fft": _fft,
    "multiply": _product(lambda op: op.operands[0] * op.operands[1]),
    "reduce": _linear(_reductions.RULES["reduce"]),
    "scatter": _linear(_indexing.RULES["scatter"]),
    "real": lambda op: _real(op.operands[0]),
}
RULES = {f"{name}:complex64": rule for name, rule in _RULES.items()}
