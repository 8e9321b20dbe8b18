"""The constants of a spec: how they compare, and how they pass through `jit`."""

import dataclasses
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxdist.program import mlir, trees


def _hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


@dataclasses.dataclass(frozen=True, eq=False)
class _Immutable:
    """A JAX array. Its values are read only if it is compared with another one."""

    array: Any

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Immutable):
            return False
        pair = self.array, other.array
        if pair[0] is pair[1] or any(isinstance(x, jax.core.Tracer) for x in pair):
            return pair[0] is pair[1]
        a, b = (snapshot(np.asarray(mlir.to_physical(x))) for x in pair)
        return a == b


def snapshot(value: Any, outer: tuple[int, ...] = ()) -> Any:
    """Returns plain data that is equal for equal values, and that later changes leave alone."""
    if id(value) in outer:  # It contains itself.
        return outer.index(id(value)), ...
    inner = functools.partial(snapshot, outer=(*outer, id(value)))
    if isinstance(value, jax.Array):
        return _Immutable(value)
    if isinstance(value, np.ndarray):
        content = inner(value.tolist()) if value.dtype == object else value.tobytes()
        return np.ndarray, value.dtype, value.shape, content
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, Mapping):
        return {key: inner(item) for key, item in value.items()}
    if isinstance(value, set):
        return frozenset(value)
    if trees.is_dataclass_instance(value):
        return type(value), [inner(getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    if _hashable(value):  # That may go by its identity, which stays when an array in it changes.
        held = getattr(value, "__dict__", {}).values()
        return value, [inner(item) for item in held if isinstance(item, jax.Array | np.ndarray)]
    try:
        parts = value.__reduce_ex__(2)  # All that a copy of it would be made from.
    except TypeError:
        return type(value), id(value)
    return type(value), [inner(list(p) if isinstance(p, Iterator) else p) for p in parts[1:]]


def compatible(a: Any, b: Any) -> bool:
    """Compares by value, down to the arrays that an object holds.

    Examples:
        >>> compatible([1, 2], (1, 2)), compatible([1, 2], [2, 1])
        (True, False)
    """
    try:
        return a is b or bool(snapshot(a) == snapshot(b))
    except (TypeError, ValueError):  # An object's own `==` met an array.
        return False


@jax.tree_util.register_static
class _Opaque:
    """A value that `jit` compiles for. One that cannot be hashed may change, so never matches."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = (type(value), value) if _hashable(value) else object()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Opaque) and self._key == other._key


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Fields:
    """A dataclass that is not a pytree, opened so that `jit` can return it."""

    values: dict[str, Any]
    cls: type = dataclasses.field(metadata={"static": True})


def is_stateful(node: Any) -> bool:
    """Whether this is an NNX object, whose changes only `nnx.jit` carries back."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Pytree | nnx.Variable)


def pack(tree: Any, *, result: bool = False) -> Any:
    """Hides all but the arrays from `jit`. In a `result`, numbers become arrays as usual."""
    dynamic = (jax.Array, np.ndarray, np.generic, *((int, float, complex) if result else ()))

    def wrap(leaf: Any) -> Any:
        if isinstance(leaf, dynamic) or is_stateful(leaf):
            return leaf
        if result and trees.is_dataclass_instance(leaf):
            fields = {f.name: getattr(leaf, f.name) for f in dataclasses.fields(leaf)}
            return _Fields(pack(fields, result=True), type(leaf))
        return _Opaque(leaf)

    return jax.tree.map(wrap, tree, is_leaf=is_stateful)


def unpack(tree: Any) -> Any:
    def unwrap(leaf: Any) -> Any:
        if isinstance(leaf, _Fields):
            instance: Any = object.__new__(leaf.cls)
            for name, value in unpack(leaf.values).items():
                object.__setattr__(instance, name, value)
            return instance
        return leaf.value if isinstance(leaf, _Opaque) else leaf

    return jax.tree.map(
        unwrap,
        tree,
        is_leaf=lambda node: isinstance(node, _Opaque | _Fields) or is_stateful(node),
    )
