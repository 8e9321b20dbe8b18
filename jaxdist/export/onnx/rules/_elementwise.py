"""Arithmetic, logic and comparisons."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir.dialects import stablehlo

from jaxdist.export.onnx._arrays import equal, is_negative, ordered, total_order, where, wide
from jaxdist.export.onnx._graph import Unsupported, Value, cast, node
from jaxdist.export.onnx._walk import HloOp, Rule

_SAME = {
    "abs": "Abs",
    "add": "Add",
    "ceil": "Ceil",
    "chlo.erf": "Erf",
    "cosine": "Cos",
    "exponential": "Exp",
    "floor": "Floor",
    "log": "Log",
    "multiply": "Mul",
    "round_nearest_even": "Round",
    "sign": "Sign",
    "sine": "Sin",
    "sqrt": "Sqrt",
    "subtract": "Sub",
    "tan": "Tan",
    "tanh": "Tanh",
}
_DIRECTIONS = {"LT": "Less", "LE": "LessOrEqual", "GT": "Greater", "GE": "GreaterOrEqual"}


def _unexpanded(operands: Sequence[Value]) -> list[Value]:
    """Leaves broadcasting to ONNX's operators, as long as one operand has the result's shape."""
    whole = max(operands, key=lambda x: (x.rank, x.compact is None))
    return [x if x is whole else x.compact or x for x in operands]


def _rule(function: Callable[..., Value]) -> Rule:
    return lambda op: function(*_unexpanded(op.operands))


def _extreme(kind: str, a: Value, b: Value) -> Value:
    return cast(node(kind, ordered(a), ordered(b)), a.dtype)


def _logic(kind: str, *operands: Value) -> Value:
    return node(kind if operands[0].dtype == np.bool_ else f"Bitwise{kind}", *operands)


def _divide(a: Value, b: Value) -> Value:
    """Integers round towards zero. Dividing them by 0 or -1 can stop ONNX Runtime, but not XLA."""
    if a.dtype.kind == "f" or (b.entries and all(entry and entry > 0 for entry in b.entries)):
        return a / b
    all_ones = np.array(-1).astype(a.dtype).item()
    if a.dtype.kind == "u":
        return where(equal(b, 0), all_ones, a / where(equal(b, 0), 1, b))
    small = (b >= -1) & (b <= 1)
    return where(equal(b, 0), all_ones, where(small, a * b, a / where(small, 1, b)))


def _remainder(a: Value, b: Value) -> Value:
    return node("Mod", a, b, fmod=1) if a.dtype.kind == "f" else a - _divide(a, b) * b


def _power(a: Value, b: Value) -> Value:
    if a.dtype.kind != "f":
        raise Unsupported("of integers")
    return node("Pow", a, b)


def _log_plus_one(x: Value) -> Value:
    """The ratio undoes the rounding of `1 + x`, which would lose a small `x`."""
    rounded = 1 + x
    near_zero = where(equal(rounded, 1), x, node("Log", rounded) * (x / (rounded - 1)))
    return where(x < 1, near_zero, node("Log", rounded))


def _exponential_minus_one(x: Value) -> Value:
    power = node("Exp", x)
    return where(node("Abs", x) < 0.5, node("Tanh", x / 2) * (power + 1), power - 1)


def _atan2(y: Value, x: Value) -> Value:
    height, width = node("Abs", y), node("Abs", x)
    diagonal = cast(height > 0, y.dtype)  # Stands for 0/0 and inf/inf too.
    angle = node("Atan", where(equal(height, width), diagonal, height / width))
    angle = where(is_negative(x), np.pi - angle, angle)
    return where(is_negative(y), node("Neg", angle), angle)


def _round_away_from_zero(x: Value) -> Value:
    size = node("Abs", x)
    below = node("Floor", size)
    return node("Sign", x) * (below + cast(size - below >= 0.5, x.dtype))


def _shift(direction: str, x: Value, bits: Value) -> Value:
    unsigned, width = np.dtype(f"u{x.dtype.itemsize}"), 8 * x.dtype.itemsize
    bits = cast(bits, unsigned)
    shifted = node("BitShift", cast(x, unsigned), bits, direction=direction)
    return cast(shifted * cast(bits < width, unsigned), x.dtype)


def _shift_right_arithmetic(x: Value, bits: Value) -> Value:
    signed = cast(x, f"i{x.dtype.itemsize}")
    ones = 0 - cast(signed < 0, signed.dtype)  # Inverts a negative number before and after.
    shifted = _shift("RIGHT", _logic("Xor", signed, ones), bits)
    return cast(_logic("Xor", shifted, ones), x.dtype)


def direction(op: Any) -> str:
    """Returns what a comparison tests, such as `LT`."""
    return stablehlo.ComparisonDirectionAttr(op.attributes["comparison_direction"]).value


def _compare(op: HloOp) -> Value:
    operands, test = _unexpanded(op.operands), direction(op.mlir)
    if "compare_type" in op.mlir.attributes and "TOTALORDER" in str(op.attribute("compare_type")):
        operands = [total_order(x) for x in operands]
    if test in _DIRECTIONS:
        return node(_DIRECTIONS[test], *(wide(x) if x.dtype == np.bool_ else x for x in operands))
    return equal(*operands) if test == "EQ" else ~equal(*operands)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: functools.partial(node, kind) for name, kind in _SAME.items()},
    **{kind.lower(): functools.partial(_logic, kind) for kind in ("And", "Not", "Or", "Xor")},
    "atan2": _atan2,
    "cbrt": lambda x: node("Sign", x) * node("Pow", node("Abs", x), 1 / 3),
    "clamp": lambda low, x, high: _extreme("Min", _extreme("Max", x, low), high),
    "divide": _divide,
    "exponential_minus_one": _exponential_minus_one,
    "is_finite": lambda x: node("Abs", x) < np.inf,
    "log_plus_one": _log_plus_one,
    "maximum": functools.partial(_extreme, "Max"),
    "minimum": functools.partial(_extreme, "Min"),
    "negate": lambda x: cast(node("Neg", wide(x)), x.dtype),
    "power": _power,
    "remainder": _remainder,
    "round_nearest_afz": _round_away_from_zero,
    "rsqrt": lambda x: node("Reciprocal", node("Sqrt", x)),
    "select": where,
    "shift_left": functools.partial(_shift, "LEFT"),
    "shift_right_arithmetic": _shift_right_arithmetic,
    "shift_right_logical": functools.partial(_shift, "RIGHT"),
}
RULES: dict[str, Rule] = {"compare": _compare} | {k: _rule(f) for k, f in _FUNCTIONS.items()}
