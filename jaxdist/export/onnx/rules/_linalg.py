"""LU and Cholesky decompositions and triangular solves, on which `inv`, `det` and `solve` stand.

ONNX has none of them. Each is a loop over the columns, which is meant for small matrices.
"""

import functools

import numpy as np

from jaxdist.export.onnx import _arrays as arrays
from jaxdist.export.onnx._arrays import equal, take, unsqueeze, where
from jaxdist.export.onnx._graph import Value, cast, node
from jaxdist.export.onnx._walk import HloOp, Rule


def _swapped(a: Value) -> Value:
    return arrays.transpose(a, [*range(a.rank - 2), a.rank - 1, a.rank - 2])


def _row(a: Value, k: Value) -> Value:
    return take(a, unsqueeze(k, [0]), axis=-2)


def _column(a: Value, k: Value) -> Value:
    return take(a, unsqueeze(k, [0]), axis=-1)


def _grid(a: Value) -> tuple[Value, Value]:
    """Returns the row numbers as a column, and the column numbers as a row."""
    rows, columns = (arrays.arange(a.graph, size) for size in arrays.sizes(a)[-2:])
    return unsqueeze(rows, [1]), columns


def _letter(op: HloOp, name: str) -> str:
    return chr(op.attribute("mhlo.backend_config")[name].value)


def _lu(op: HloOp) -> list[Value]:
    """Eliminates with partial pivoting. The pivots count from 1, as LAPACK's do."""
    a = op.operands[0]
    shape, (rows, columns) = arrays.sizes(a), _grid(a)
    count = arrays.scalar(op.graph, arrays.minimum(*shape[-2:]))

    def eliminate(k: Value, a: Value, pivots: Value) -> list[Value]:
        candidates = where(rows >= k, node("Abs", _column(a, k)), -1)
        best = node("ArgMax", candidates, axis=-2, dtype=np.int64)
        order = where(equal(rows, k), best, where(equal(rows, best), k, rows))
        a = node("GatherElements", a, arrays.expand(order, shape), axis=-2)
        pivot = _column(_row(a, k), k)
        factors = _column(a, k) / where(equal(pivot, 0), 1, pivot)
        below = where(equal(columns, k), factors, a - factors * _row(a, k))
        chosen = equal(arrays.arange(op.graph, count), k)
        return [
            where((rows > k) & (columns >= k), below, a),
            where(chosen, take(best, 0, -1), pivots),
        ]

    none = arrays.expand(op.graph.constant(0, np.int64), [*shape[:-2], count])
    factors, pivots = arrays.repeat(count, eliminate, a, none)
    status = arrays.expand(op.graph.constant(0, np.int32), shape[:-2])  # A zero pivot is no error.
    return [factors, cast(pivots + 1, np.int32), status]


def _cholesky(op: HloOp) -> list[Value]:
    """The other triangle is left as it comes, since JAX masks it."""
    flip = _swapped if _letter(op, "uplo") == "U" else lambda a: a
    a = flip(op.operands[0])
    shape, (rows, columns) = arrays.sizes(a), _grid(a)

    def eliminate(k: Value, a: Value) -> list[Value]:
        pivot = _column(_row(a, k), k)
        column = _column(a, k) / node("Sqrt", where(pivot > 0, pivot, np.nan))
        rest = a - column * _swapped(column.shaped([*a.dims[:-1], 1]))
        return [where(equal(columns, k), column, where((columns > k) & (rows > k), rest, a))]

    (factor,) = arrays.repeat(arrays.scalar(op.graph, shape[-1]), eliminate, a)
    last = take(take(factor, -1, axis=-1), -1, axis=-1)  # A failure anywhere spreads to it.
    return [flip(factor), cast(arrays.is_nan(last), np.int32)]


def _substitute(a: Value, b: Value, *, lower: bool, unit: bool) -> Value:
    size, (rows, _) = arrays.scalar(a.graph, arrays.sizes(a)[-1]), _grid(a)

    def solve_row(step: Value, x: Value) -> list[Value]:
        k = step if lower else size - 1 - step
        row = _row(x, k) if unit else _row(x, k) / _column(_row(a, k), k)
        is_open = rows > k if lower else rows < k
        return [where(equal(rows, k), row, where(is_open, x - _column(a, k) * row, x))]

    return arrays.repeat(size, solve_row, b)[0]


def _triangular_solve(op: HloOp) -> Value:
    """`x @ a = b` is solved as `a.T @ x.T = b.T`."""
    a, b = op.operands[:2]
    left = _letter(op, "side") == "L"
    swaps = (_letter(op, "trans_x") == "N") != left
    lower, unit = (_letter(op, "uplo") == "L") != swaps, _letter(op, "diag") == "U"
    solve = functools.partial(_substitute, _swapped(a) if swaps else a, lower=lower, unit=unit)
    return solve(b) if left else _swapped(solve(_swapped(b)))


RULES: dict[str, Rule] = {
    f"lapack_{precision}{name}_ffi": rule
    for precision in "sd"
    for name, rule in (("getrf", _lu), ("potrf", _cholesky), ("trsm", _triangular_solve))
}
