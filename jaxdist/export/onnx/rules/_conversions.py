"""Constants, and changes of dtype."""

import dataclasses
import re
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdist.export.onnx._arrays import equal, expand, is_nan, is_negative, maximum, minimum, where
from jaxdist.export.onnx._graph import Unsupported, Value, cast, node
from jaxdist.export.onnx._walk import HloOp, Rule, is_half, rounded
from jaxdist.program.mlir import shape_and_dtype

_MAX_REPEATS = 64  # A larger constant of equal elements is stored as one of them.


def floats_of(op: HloOp, dtype: Any) -> np.ndarray:
    """Reads `dense<...>`: MLIR's bindings give bfloat16 and complex arrays in no other form."""
    text = op.mlir.get_asm(use_local_scope=True, assume_verified=True)
    bits = np.dtype(f"u{np.dtype(dtype).itemsize}").type
    content = text[text.index("<") + 1 : text.index(">")]
    if content.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(content[3:-1]), dtype)
    numbers = re.findall(r"[-+.\w]+", content)  # NaN and infinity are written as their bits.
    return np.array(
        [bits(int(n, 16)).view(dtype) if "x" in n else float(n) for n in numbers], dtype
    )


def _constant(op: HloOp) -> Value:
    attribute, declared = op.attribute("value"), shape_and_dtype(op.mlir.result.type)[1]
    shape = [size or 0 for size in op.shape]
    if not attribute.is_splat:
        values = floats_of(op, declared) if declared == jnp.bfloat16 else np.array(attribute)
        return op.graph.constant(values.reshape(shape), op.dtype)
    element = np.array(attribute.get_splat_value().value).astype(op.dtype)
    if len(attribute) <= _MAX_REPEATS:
        return op.graph.constant(np.full(shape, element), op.dtype)
    compact = op.graph.constant(element, op.dtype)
    return dataclasses.replace(expand(compact, op.sizes), compact=compact)


def _saturate(x: Value, dtype: np.dtype) -> Value:
    """XLA takes NaN to 0 and the too large to the limit, where ONNX leaves both undefined."""
    limits = np.iinfo(dtype)
    too_large = x >= float(limits.max)
    safe = where(is_nan(x) | too_large, 0, maximum(x, float(limits.min)))
    return where(too_large, limits.max, cast(safe, dtype))


def _convert(op: HloOp) -> Value:
    (x,), declared = op.operands, shape_and_dtype(op.mlir.result.type)[1]
    if is_half(declared):
        return rounded(x, declared)
    if op.dtype.kind == "f":  # XLA skips a rounding to bfloat16 that is widened again at once.
        x = x.unrounded or x
    if x.dtype.kind == "f" and op.dtype.kind in "iu":
        return _saturate(x, op.dtype)
    if x.dtype.kind == op.dtype.kind == "i" and x.entries:
        entries = (e if e is None else np.array(e).astype(op.dtype).item() for e in x.entries)
        return dataclasses.replace(cast(x, op.dtype), entries=tuple(entries))
    return cast(x, op.dtype)


def _float_from_bits(x: Value, dtype: np.dtype) -> Value:
    """Opset 18 cannot reinterpret bits, which `jax.random.uniform` does, so this decodes them."""
    info, bits = jnp.finfo(dtype), cast(cast(x, f"u{dtype.itemsize}"), np.int64)
    fraction = cast(node("Mod", bits, 2**info.nmant), np.float64) / 2**info.nmant
    exponent = cast(node("Mod", bits / 2**info.nmant, 2**info.nexp), np.float64)
    scale = node("Pow", 2, maximum(exponent, 1) + (info.minexp - 1))
    size = (fraction + cast(exponent > 0, np.float64)) * scale
    special = where(fraction > 0, np.nan, fraction + np.inf)
    size = where(equal(exponent, 2**info.nexp - 1), special, size)
    return cast(size * (1 - 2 * cast(bits >= 2 ** (info.bits - 1), np.float64)), np.float32)


def _exponent(size: Value, least: int) -> Value:
    """Returns that of the largest power of two within `size`, which is a float64."""
    nearest = node("Round", node("Log", maximum(size, 2.0**least)) / np.log(2))
    return maximum(nearest - cast(size < node("Pow", 2, nearest), np.float64), least)


def _bits_from_float(x: Value, dtype: np.dtype) -> Value:
    """Encodes the bits, for `copysign` and `jax.random.normal`. Every NaN gives the same ones."""
    info, x = jnp.finfo(dtype), cast(cast(x, dtype), np.float64)
    size = minimum(node("Abs", x), 2.0**info.maxexp)  # The bits of that are those of infinity.
    size = where(is_nan(x), 1.5 * 2.0**info.maxexp, size)
    exponent = _exponent(size, info.minexp)
    steps = exponent - info.minexp + size / node("Pow", 2, exponent)
    # The sum comes last, because ONNX Runtime merges two casts into one that does not wrap around.
    sign = cast(is_negative(x), np.int64) * 2 ** (info.bits - 1)
    return cast(steps * 2.0**info.nmant, np.int64) + sign


def _reduce_precision(op: HloOp) -> Value:
    """Rounds to the nearest, with ties to even. A narrower exponent has no subnormal numbers."""
    (x,), info = op.operands, jnp.finfo(shape_and_dtype(op.mlir.result.type)[1])
    exponent_bits, digits = (op.attribute(f"{n}_bits").value for n in ("exponent", "mantissa"))
    if digits == 0:
        raise Unsupported("to no mantissa")
    y = cast(x, np.float64)
    if digits < info.nmant:
        size = minimum(node("Abs", y), float(info.max))
        step = node("Pow", 2, _exponent(size, info.minexp) - digits)
        y = node("Round", y / step) * step
    if exponent_bits < info.nexp:
        bias, size = 2 ** (exponent_bits - 1) - 1, node("Abs", y)
        y = where(size < 2.0 ** (1 - bias), y * 0, where(size >= 2.0 ** (bias + 1), y * np.inf, y))
    return cast(y, x.dtype)


def _bitcast(op: HloOp) -> Value:
    (x,) = op.operands
    source, target = (shape_and_dtype(v.type)[1] for v in (*op.mlir.operands, op.mlir.result))
    if source.itemsize != target.itemsize or np.float64 in (x.dtype, op.dtype):
        raise Unsupported(f"from {source} to {target}")
    bits = _bits_from_float(x, source) if x.dtype.kind == "f" else x
    return _float_from_bits(bits, target) if op.dtype.kind == "f" else cast(bits, target)


RULES: dict[str, Rule] = {
    "bitcast_convert": _bitcast,
    "constant": _constant,
    "convert": _convert,
    "reduce_precision": _reduce_precision,
}
