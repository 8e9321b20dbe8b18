"""Watches and evaluates JAX's symbolic sizes."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax._src import core
from jax._src.export.shape_poly import _DimExpr

_OPERATIONS: dict[str, np.ufunc] = {
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "max": np.maximum,
    "min": np.minimum,
}
_EQUALS = _DimExpr.__eq__

_lock = threading.Lock()
_watchers: dict[Any, Callable[[Any, Any], None]] = {}


def _equals(size: Any, other: Any) -> bool:
    if _EQUALS(size, other):
        return True
    note = _watchers.get(size.scope)
    comparable = other.scope is size.scope if is_symbolic(other) else core.is_constant_dim(other)
    if note and comparable and is_symbolic(size - other):
        note(size, other)
    return False


def is_symbolic(size: Any) -> bool:
    return isinstance(size, _DimExpr)


@contextlib.contextmanager
def watching(scope: Any, note: Callable[[Any, Any], None]) -> Iterator[None]:
    """Calls `note(a, b)` for each `a == b` or `if a` that JAX answers without knowing the sizes."""
    patched: Any = _DimExpr
    with _lock:
        _watchers[scope] = note
        patched.__eq__, patched.__bool__ = _equals, lambda size: not _equals(size, 0)
    try:
        yield
    finally:
        with _lock:
            del _watchers[scope]
            if not _watchers:
                patched.__eq__ = _EQUALS
                del patched.__bool__


def names_in(size: Any) -> set[str]:
    return size._get_vars() if is_symbolic(size) else set()


def value_at(size: Any, sizes: Mapping[str, Any]) -> Any:
    """Returns a size's value, given numbers or NumPy arrays for its names."""
    if not is_symbolic(size):
        return size

    def factor(f: Any) -> Any:
        if f.var is not None:
            return sizes[f.var]
        with np.errstate(divide="ignore"):
            return _OPERATIONS[f.operation](*(value_at(x, sizes) for x in f.operands))

    return sum(
        functools.reduce(np.multiply, (factor(f) ** power for f, power in term._factors), times)
        for term, times in size._sorted_terms
    )


def bounds_of(scope: Any) -> list[Any]:
    """Returns the scope's constraints as sizes that must not be negative."""
    found = []
    for constraint in scope._explicit_constraints:
        found += [constraint.diff, *[-constraint.diff] * ("==" in constraint.debug_str)]
    return found


def can_be_zero(size: Any) -> bool:
    with contextlib.suppress(jax.errors.InconclusiveDimensionOperation):
        if size >= 1:
            return False
    with contextlib.suppress(jax.errors.InconclusiveDimensionOperation):
        if size <= -1:
            return False
    return True


def magnitude(size: Any) -> Any:
    return core.max_dim(size, -size)
