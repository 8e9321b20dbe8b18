"""Works out a term's shape, and its elements where those are arithmetic on sizes.

ONNX's own inference has names for sizes but no expressions, so it loses a size at the first
stride or reshape. JAX's symbolic sizes are expressions, and know the program's constraints.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

Shape = tuple[Any, ...]

MAX_ENTRIES = 64
_MAX_FACTOR = 2**20  # Arithmetic with larger numbers may be meant to wrap around.
_ELEMENTWISE = """
Abs Add And Atan BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Clip Cos Div Equal
Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid IsNaN LeakyRelu Less LessOrEqual Log Max Min
Mod Mul Neg Not Or Pow Reciprocal Relu Round Sigmoid Sign Sin Sqrt Sub Tan Tanh Where Xor
"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())
REDUCTIONS = frozenset({"ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"})
RESHAPES = frozenset({"Reshape", "Squeeze", "Unsqueeze"})


def at_least(a: Any, b: Any) -> bool:
    """Whether `a >= b` at all sizes."""
    with contextlib.suppress(jax.errors.InconclusiveDimensionOperation):
        return a is not None and b is not None and bool(a >= b)
    return False


def is_known(sizes: Sequence[Any] | None) -> bool:
    return sizes is not None and all(size is not None for size in sizes)


def merged(a: Shape | None, b: Shape | None) -> Any:
    """Returns the most that two descriptions of one shape tell."""
    if a is None or b is None:
        return b if a is None else a
    pairs = zip(a, b, strict=True)
    return tuple(n if m is None or isinstance(n, int) else m for m, n in pairs)


def broadcast(*shapes: Shape) -> Shape:
    """JAX repeats only axes whose size is the number 1, so the others on one axis are equal."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    longs = ([(size,) for size in column if size != 1] or [(1,)] for column in columns)
    return tuple(functools.reduce(merged, sizes)[0] for sizes in longs)


def axes_of(term: Any, position: int = 1) -> list[int]:
    """Returns the axes that one of the inputs lists, counted from the front."""
    axes, rank = term.inputs[position].entries, len(term.inputs[0].shape)
    return [axis % (rank + len(axes) * (term.kind == "Unsqueeze")) for axis in axes]


def _lifted(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *sizes: function(*sizes) if is_known(sizes) else None


def _with(shape: Shape, axis: int, *sizes: Any) -> Shape:
    return (*shape[: axis % len(shape)], *sizes, *shape[axis % len(shape) + 1 :])


def _listed(term: Any) -> Shape:
    return term.entries or (None,) * term.shape[0]


def _reshape(term: Any, x: Shape) -> Shape:
    sizes = list(_listed(term.inputs[1]))
    if not term.attributes.get("allowzero"):
        sizes = [x[i] if size == 0 else size for i, size in enumerate(sizes)]
    if -1 in sizes:
        rest = _lifted(lambda *s: -math.prod(s))(*sizes)
        is_even = is_known(x) and isinstance(rest, int) and rest > 0
        sizes[sizes.index(-1)] = math.prod(x) // rest if is_even else None
    return tuple(sizes)


def _unsqueeze(term: Any, x: Shape) -> Shape:
    axes, rest = axes_of(term), iter(x)
    return tuple(1 if axis in axes else next(rest) for axis in range(len(x) + len(axes)))


def _reduce(term: Any, x: Shape) -> Shape:
    axes = axes_of(term) if len(term.inputs) > 1 else range(len(x))
    keeps = term.attributes.get("keepdims", term.kind != "Squeeze")
    return tuple(1 if a in axes else size for a, size in enumerate(x) if keeps or a not in axes)


def _span(size: Any, start: Any, stop: Any, step: Any) -> Any:
    if all(isinstance(n, int) for n in (size, start, stop, step)):
        return len(range(size)[start:stop:step])
    if (start, step) == (-1, -1) and stop == -(2**63):
        return size
    if not (isinstance(step, int) and step > 0 and at_least(start, 0) and at_least(stop, start)):
        return None
    stop = size if stop == 2**62 else stop
    return (stop - start + step - 1) // step if at_least(size, stop) else None


def _slice(term: Any, x: Shape) -> Shape:
    for start, stop, axis, step in zip(*map(_listed, term.inputs[1:]), strict=True):
        x = _with(x, axis, _lifted(_span)(x[axis], start, stop, step))
    return x


def _pad(term: Any, x: Shape) -> Shape:
    amounts = _listed(term.inputs[1])
    axes = axes_of(term, 3) if len(term.inputs) > 3 else range(len(x))
    for i, axis in enumerate(axes):
        x = _with(x, axis, _lifted(lambda *s: sum(s))(x[axis], *amounts[i :: len(axes)]))
    return x


def _windows(term: Any, x: Shape) -> Shape:
    settings, count = term.attributes, len(x) - 2
    kernel = term.inputs[1].shape if term.kind == "Conv" else (x[1], 1, *settings["kernel_shape"])

    def frames(size: Any, window: Any, dilation: int, stride: int, low: int, high: int) -> Any:
        if "auto_pad" in settings:
            return -(-size // stride)
        return (size + low + high - (window - 1) * dilation - 1) // stride + 1

    pads, ones = settings.get("pads", [0] * 2 * count), [1] * count
    columns = x[2:], kernel[2:], settings.get("dilations", ones), settings["strides"]
    return (x[0], kernel[0], *map(_lifted(frames), *columns, pads[:count], pads[count:]))


def _concat(term: Any, x: Shape) -> Shape:
    axis, shapes = term.attributes["axis"], [each.shape for each in term.inputs]
    common: Any = functools.reduce(merged, (_with(shape, axis, None) for shape in shapes))
    return _with(common, axis, _lifted(lambda *s: sum(s))(*(shape[axis] for shape in shapes)))


def _matmul(term: Any, a: Shape) -> Shape:
    b = term.inputs[1].shape
    return (*broadcast(a[:-2], b[:-2]), a[-2], b[-1])


def _range(term: Any, _: Shape) -> Shape:
    start, stop, step = ((each.entries or [None])[0] for each in term.inputs)
    return (stop if (start, step) == (0, 1) and at_least(stop, 0) else None,)


_SHAPES: dict[str, Callable[[Any, Shape], Shape]] = {
    **dict.fromkeys(ELEMENTWISE, lambda t, _: broadcast(*(x.shape for x in t.inputs))),
    **dict.fromkeys([*REDUCTIONS, "Squeeze"], _reduce),
    **dict.fromkeys(["AveragePool", "Conv", "MaxPool"], _windows),
    **dict.fromkeys(
        ["CumSum", "LayerNormalization", "LogSoftmax", "RmsNorm", "ScatterElements", "Softmax"],
        lambda _, x: x,
    ),
    "Concat": _concat,
    "Expand": lambda t, x: broadcast(x, _listed(t.inputs[1])),
    "Gather": lambda t, x: _with(x, t.attributes.get("axis", 0), *t.inputs[1].shape),
    "GatherElements": lambda t, _: t.inputs[1].shape,
    "MatMul": _matmul,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": lambda _, x: (len(x),),
    "Size": lambda *_: (),
    "Slice": _slice,
    "Transpose": lambda t, x: tuple(x[axis] for axis in t.attributes["perm"]),
    "Unsqueeze": _unsqueeze,
}


def shape_of(term: Any) -> Shape | None:
    if term.kind not in _SHAPES or any(x and x.shape is None for x in term.inputs):
        return None
    return _SHAPES[term.kind](term, term.inputs[0].shape)


def _decided(holds: bool, fails: bool) -> bool | None:
    return holds if holds or fails else None


def _quotient(a: Any, b: Any) -> Any:
    return a // b if at_least(a, 0) and at_least(b, 1) else None


def _product(a: Any, b: Any) -> Any:
    return None if any(isinstance(n, int) and abs(n) > _MAX_FACTOR for n in (a, b)) else a * b


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Div": _quotient,
    "Equal": lambda a, b: _decided(a == b, at_least(a, b + 1) or at_least(b, a + 1)),
    "Greater": lambda a, b: _decided(at_least(a, b + 1), at_least(b, a)),
    "GreaterOrEqual": lambda a, b: _decided(at_least(a, b), at_least(b, a + 1)),
    "Less": lambda a, b: _decided(at_least(b, a + 1), at_least(a, b)),
    "LessOrEqual": lambda a, b: _decided(at_least(b, a), at_least(a, b + 1)),
    "Max": jax.core.max_dim,
    "Min": jax.core.min_dim,
    "Mul": _product,
    "Neg": operator.neg,
    "Sub": operator.sub,
}


def entries_of(term: Any) -> Shape | None:
    """Returns the flat elements of a small array of sizes or truths, with None for the unknown."""
    shape, kind = term.shape, term.kind
    if term.dtype not in (np.int32, np.int64, np.bool_) or shape is None:
        return None
    if not all(isinstance(n, int) for n in shape) or not 0 < math.prod(shape) <= MAX_ENTRIES:
        return None
    count, source = math.prod(shape), term.inputs[0]
    if kind in ("Shape", "Size"):
        return (
            source.shape if kind == "Shape" else (_lifted(lambda *s: math.prod(s))(*source.shape),)
        )
    given = [x and x.entries for x in term.inputs]
    if kind == "Concat" and term.attributes["axis"] == 0:
        parts = (x.entries or (None,) * math.prod(x.shape) for x in term.inputs)
        return tuple(entry for part in parts for entry in part)
    if given[0] is None:
        return None
    if kind in RESHAPES or (kind == "Cast" and np.bool_ not in (term.dtype, source.dtype)):
        return given[0]
    if kind == "Expand" and len(given[0]) == 1:
        return given[0] * count
    if kind == "Gather" and len(source.shape) == 1 and term.inputs[1].kind == "constant":
        return tuple(given[0][i] for i in given[1])
    if kind in _ARITHMETIC and all(each and len(each) in (1, count) for each in given):
        columns = (each * (count // len(each)) for each in given)
        return tuple(map(_lifted(_ARITHMETIC[kind]), *columns))
    return None
