"""Watches and evaluates JAX's symbolic sizes."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, Protocol

import jax
import numpy as np
from jax._src import core
from jax._src.export.shape_poly import _DimExpr

_NUMPY: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "max": np.maximum,
    "min": np.minimum,
}
_EQUALS, _HASH = _DimExpr.__eq__, _DimExpr.__hash__


class Watcher(Protocol):
    """Answers for the sizes of one scope. `frame` is that of the code that asks."""

    def equal(self, a: Any, b: Any, frame: FrameType) -> bool: ...

    def hashed_as(self, size: Any, frame: FrameType) -> int | None: ...


_lock = threading.Lock()
_watchers: dict[Any, Watcher] = {}


def _answer(size: Any, other: Any, frame: FrameType) -> bool:
    if _EQUALS(size, other):
        return True
    watcher = _watchers.get(size.scope)
    if watcher and isinstance(other, float | np.floating | np.ndarray):  # As in `size in array`.
        numbers = np.ravel(other).tolist()
        whole = {int(n) for n in numbers if isinstance(n, int | float) and n % 1 == 0}
        return sum(watcher.equal(size, number, frame) for number in whole) > 0
    comparable = other.scope is size.scope if is_symbolic(other) else core.is_constant_dim(other)
    if watcher and comparable and is_symbolic(size - other):
        return watcher.equal(size, other, frame)
    return False


def _hash(size: Any) -> int:
    watcher = _watchers.get(size.scope)
    number = watcher.hashed_as(size, sys._getframe(1)) if watcher else None
    return _HASH(size) if number is None else hash(number)


_PATCHES = {
    "__eq__": lambda size, other: _answer(size, other, sys._getframe(1)),
    "__bool__": lambda size: not _answer(size, 0, sys._getframe(1)),
    "__hash__": _hash,
}
_ORIGINALS = {name: vars(_DimExpr)[name] for name in _PATCHES if name in vars(_DimExpr)}


class _Agreeable:
    def equal(self, a: Any, b: Any, frame: FrameType) -> bool:
        return True

    def hashed_as(self, size: Any, frame: FrameType) -> int | None:
        return 7 if frame.f_code is _check_patches.__code__ else None


def _check_patches() -> None:
    """Patches that JAX went around would let a wrong branch be saved without a word."""
    size: Any = jax.export.symbolic_shape("n")[0]
    _watchers[size.scope] = _Agreeable()
    try:
        answers = [size == 7, not (size != 7), not size, size in {7}]  # noqa: SIM202
    finally:
        del _watchers[size.scope]
    if not all(answers):
        raise RuntimeError(
            f"jaxdist cannot see how a model compares its dynamic sizes under JAX "
            f"{jax.__version__}. Upgrade jaxdist, or install an older JAX."
        )


def is_symbolic(size: Any) -> bool:
    return isinstance(size, _DimExpr)


@contextlib.contextmanager
def watching(scope: Any, watcher: Watcher) -> Iterator[None]:
    """Lets `watcher` answer each `a == b`, `if a` and `hash(a)` that depends on the sizes."""
    try:
        with _lock:
            _watchers[scope] = watcher
            for name, patch in _PATCHES.items():
                setattr(_DimExpr, name, patch)
            _check_patches()
        yield
    finally:
        with _lock:
            del _watchers[scope]
            for name in () if _watchers else _PATCHES:
                if name in _ORIGINALS:
                    setattr(_DimExpr, name, _ORIGINALS[name])
                else:
                    delattr(_DimExpr, name)


def names_in(size: Any) -> set[str]:
    return size._get_vars() if is_symbolic(size) else set()


def symbol(name: str, like: Any) -> Any:
    """Returns the size of this name, in the scope of the size `like`."""
    return jax.export.symbolic_shape(name, scope=like.scope)[0]


def value_at(size: Any, sizes: Mapping[str, Any], operations: Mapping[str, Any] = _NUMPY) -> Any:
    """Returns a size's value, given for its names whatever the `operations` take."""
    if not is_symbolic(size):
        return size

    def factor(f: Any) -> Any:
        if f.var is not None:
            return sizes[f.var]
        with np.errstate(divide="ignore"):
            return operations[f.operation](*(value_at(x, sizes, operations) for x in f.operands))

    def product(term: Any, times: int) -> Any:
        factors = (factor(f) for f, power in term._factors for _ in range(power))
        return functools.reduce(operations["mul"], factors, times)

    return functools.reduce(operations["add"], (product(*pair) for pair in size._sorted_terms))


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
