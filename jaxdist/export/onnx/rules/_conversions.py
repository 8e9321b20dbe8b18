"""Constants, and changes of dtype."""

import dataclasses
import re
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdist.export.onnx._arrays import equal, expand, is_nan, is_negative, maximum, minimum, where
from jaxdist.export.onnx._graph import Unsupported, Value, cast, node
from jaxdist.export.onnx._walk import Op, Rule, is_half
from jaxdist.program.mlir import shape_and_dtype

_MAX_REPEATS = 64  # A larger constant of equal elements is stored as one of them.


def floats_of(op: Op, dtype: Any) -> np.ndarray:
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


def _constant(op: Op) -> Value:
    attribute, declared = op.attribute("value"), shape_and_dtype(op.mlir.result.type)[1]
    if not attribute.is_splat:
        values = floats_of(op, declared) if declared == jnp.bfloat16 else np.array(attribute)
        return op.graph.constant(values.reshape(op.sizes), op.dtype)
    element = np.array(attribute.get_splat_value().value).astype(op.dtype)
    if len(attribute) <= _MAX_REPEATS:
        return op.graph.constant(np.full(op.sizes, element), op.dtype)
    compact = op.graph.constant(element, op.dtype)
    return dataclasses.replace(expand(compact, op.sizes), compact=compact)


def _saturate(x: Value, dtype: np.dtype) -> Value:
    """XLA takes NaN to 0 and the too large to the limit, where ONNX leaves both undefined."""
    limits = np.iinfo(dtype)
    too_large = x >= float(limits.max)
    safe = where(is_nan(x) | too_large, 0, maximum(x, float(limits.min)))
    return where(too_large, limits.max, cast(safe, dtype))


def _convert(op: Op) -> Value:
    (x,), declared = op.operands, shape_and_dtype(op.mlir.result.type)[1]
    if is_half(declared):
        return cast(cast(x, declared), op.dtype)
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


def _bits_from_float(x: Value, dtype: np.dtype) -> Value:
    """Encodes the bits, for `copysign` and `jax.random.normal`. Every NaN gives the same ones."""
    info, x = jnp.finfo(dtype), cast(cast(x, dtype), np.float64)
    size = minimum(node("Abs", x), 2.0**info.maxexp)  # The bits of that are those of infinity.
    size = where(is_nan(x), 1.5 * 2.0**info.maxexp, size)
    nearest = node("Round", node("Log", maximum(size, 2.0**info.minexp)) / np.log(2))
    exponent = maximum(nearest - cast(size < node("Pow", 2, nearest), np.float64), info.minexp)
    steps = exponent - info.minexp + size / node("Pow", 2, exponent)
    sign = cast(is_negative(x), np.float64) * 2.0 ** (info.bits - 1)
    return cast(sign + steps * 2.0**info.nmant, np.int64)


def _bitcast(op: Op) -> Value:
    (x,) = op.operands
    source, target = (shape_and_dtype(v.type)[1] for v in (*op.mlir.operands, op.mlir.result))
    if source.itemsize != target.itemsize or np.float64 in (x.dtype, op.dtype):
        raise Unsupported(f"from {source} to {target}")
    bits = _bits_from_float(x, source) if x.dtype.kind == "f" else x
    return _float_from_bits(bits, target) if op.dtype.kind == "f" else cast(bits, target)


RULES: dict[str, Rule] = {"bitcast_convert": _bitcast, "constant": _constant, "convert": _convert}
