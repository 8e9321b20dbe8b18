"""The constants of a spec: how they compare, and how they pass through `jit`."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxdist.program import tracing, trees


def _hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def compatible(a: Any, b: Any) -> bool:
    """Compares by value. Two objects that can be neither hashed nor compared count as equal.

    Examples:
        >>> compatible([1, 2], (1, 2)), compatible([1, 2], [2, 1])
        (True, False)
    """
    if a is b:
        return True
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(compatible, a, b))
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(compatible(a[key], b[key]) for key in a)
    if tracing.is_spec(a) or tracing.is_spec(b):
        return False
    if type(a).__eq__ is not object.__eq__ or type(b).__eq__ is not object.__eq__:
        try:
            return bool(a == b)
        except (TypeError, ValueError):
            pass
    return not (_hashable(a) or _hashable(b))


@jax.tree_util.register_static
class _Static:
    """A value that `jit` compiles for. One that cannot be hashed may change, so never matches."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = (type(value), value) if _hashable(value) else object()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key == other._key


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
        return _Static(leaf)

    return jax.tree.map(wrap, tree, is_leaf=is_stateful)


def unpack(tree: Any) -> Any:
    def unwrap(leaf: Any) -> Any:
        if isinstance(leaf, _Fields):
            instance: Any = object.__new__(leaf.cls)
            for name, value in unpack(leaf.values).items():
                object.__setattr__(instance, name, value)
            return instance
        return leaf.value if isinstance(leaf, _Static) else leaf

    return jax.tree.map(
        unwrap, tree, is_leaf=lambda node: isinstance(node, _Static | _Fields) or is_stateful(node)
    )
