"""Turns a model into named arrays and back, so that a weight has one name everywhere.

A name is the dotted path to the array: `blocks.0.kernel` in an NNX module or a pytree, and
`params.Dense_0.kernel` in linen variables.
"""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

_ARRAY_TYPES = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, float, complex)


def _nnx() -> Any:
    """Returns `flax.nnx` if it is loaded. If not, no value can be an NNX module."""
    return sys.modules.get("flax.nnx")


def _is_module(node: Any) -> bool:
    return _nnx() is not None and isinstance(node, _nnx().Module)


def _is_box(node: Any) -> bool:
    """Whether this is one of flax's wrappers around a weight, which add nothing to its name."""
    meta = sys.modules.get("flax.core.meta")
    return (_nnx() is not None and isinstance(node, _nnx().Variable)) or (
        meta is not None and isinstance(node, meta.AxisMetadata)
    )


def modules(model: Any) -> list[Any]:
    """Returns the outermost NNX modules: the model itself, or those that it contains."""
    return [node for node in jax.tree.leaves(model, is_leaf=_is_module) if _is_module(node)]


def leaf_names(tree: Any) -> list[str]:
    """Returns a distinct dotted name for each of `jax.tree.leaves(tree)`.

    Examples:
        >>> leaf_names({"head": [1.0, 2.0], "bias": 3.0})
        ['bias', 'head.0', 'head.1']
    """
    names: dict[str, None] = {}
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_box):
        inner = [p[1:] for p, _ in jax.tree.leaves_with_path(node)]
        for rest in inner:
            name = jax.tree_util.keystr((*path, *rest), simple=True, separator=".") or "value"
            while name in names:  # {"a.b": x, "a": {"b": y}} spells two paths alike.
                name += "'"
            names[name] = None
    return list(names)


def named_leaves(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of a pytree, in order, under their dotted names."""
    names = (prefix + name for name in leaf_names(tree))
    return dict(zip(names, jax.tree.leaves(tree), strict=True))


def refill(tree: Any, leaves: Mapping[str, Any], prefix: str = "") -> Any:
    """Undoes `named_leaves`: returns a pytree like `tree` that holds `leaves`."""
    ordered = [leaves[prefix + name] for name in leaf_names(tree)]
    return jax.tree.unflatten(jax.tree.structure(tree), ordered)


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """All of a model but its arrays."""

    kind: Literal["nnx", "linen", "pytree"]
    graphdef: Any  # None unless the kind is "nnx".
    treedef: Any
    names: tuple[str, ...]  # One for each leaf of `treedef`.
    constants: tuple[tuple[str, Any], ...]  # Leaves that are no arrays: ints, strings, functions.
    params: frozenset[str]  # What is trained by default.
    streams: frozenset[str]  # The keys and counters of NNX's random streams.

    def merge(self, arrays: Mapping[str, Any]) -> Any:
        """Returns a new model that holds `arrays`."""
        leaves = {**dict(self.constants), **arrays}
        tree = self.treedef.unflatten(leaves[name] for name in self.names)
        return _nnx().merge(self.graphdef, tree, copy=True) if self.kind == "nnx" else tree

    def param_tree(self, arrays: Mapping[str, Any]) -> Any:
        """Returns the tree that an optimizer expects, with None for names not in `arrays`."""
        tree = self.treedef.unflatten(arrays.get(name) for name in self.names)
        if self.kind == "nnx":
            return _nnx().filter_state(tree, _nnx().Param)
        return tree["params"] if self.kind == "linen" else tree


def split(model: Any) -> tuple[Skeleton, dict[str, Any]]:
    """Splits an NNX module, linen variables or any pytree. A tied NNX weight appears once.

    Examples:
        >>> skeleton, arrays = split({"w": np.ones(2), "act": "relu"})
        >>> arrays
        {'w': array([1., 1.])}
        >>> skeleton.merge({"w": np.zeros(2)})
        {'act': 'relu', 'w': array([0., 0.])}
    """
    kind: Literal["nnx", "linen", "pytree"] = "pytree"
    graphdef, tree = None, model
    if modules(model):
        kind = "nnx"
        graphdef, tree = _nnx().split(model)
    elif isinstance(model, Mapping) and "params" in model:
        kind = "linen"
    named, treedef = named_leaves(tree), jax.tree.structure(tree)
    names = tuple(named)

    eligible, streams = set(names), set()
    if kind == "nnx":
        boxes = [n for n in jax.tree.leaves(tree, is_leaf=_is_box) for _ in jax.tree.leaves(n)]
        box_of = dict(zip(names, boxes, strict=True))
        eligible = {name for name in names if isinstance(box_of[name], _nnx().Param)}
        streams = {name for name in names if isinstance(box_of[name], _nnx().RngState)}
    elif kind == "linen":
        eligible = set(jax.tree.leaves(jax.tree.unflatten(treedef, names)["params"]))

    # In a flax variable a Python int is a counter; in a plain pytree it is a setting.
    array_types = _ARRAY_TYPES if kind == "pytree" else (*_ARRAY_TYPES, int)
    arrays = {
        name: leaf if hasattr(leaf, "dtype") else np.asarray(leaf, jnp.result_type(leaf))
        for name, leaf in named.items()
        if isinstance(leaf, array_types)
    }
    constants = tuple(item for item in named.items() if item[0] not in arrays)
    params = frozenset(
        name for name in eligible & set(arrays) if jnp.issubdtype(arrays[name].dtype, jnp.inexact)
    )
    return Skeleton(kind, graphdef, treedef, names, constants, params, frozenset(streams)), arrays


def in_eval_mode(model: Any) -> Any:
    """Returns a copy whose NNX modules are in eval mode. It shares the arrays."""
    skeleton, arrays = split(model)
    copy = skeleton.merge(arrays)
    for module in modules(copy):
        module.eval()
    return copy
