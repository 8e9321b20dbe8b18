"""Turns a model into named arrays and back, so that a weight has one name everywhere.

A name is the dotted path to the array: `blocks.0.kernel` in an NNX module or a pytree, and
`params.Dense_0.kernel` in linen variables.
"""

import collections
import dataclasses
import enum
import itertools
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

_ARRAY_TYPES = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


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


class Role(enum.Enum):
    """What an array is to its model."""

    PARAMETER = enum.auto()
    STATE = enum.auto()  # Such as batch statistics.
    STREAM = enum.auto()  # A key or counter of NNX's random streams.
    OVERWRITTEN = enum.auto()  # One of flax's FP8 scales, whose gradient is its next value.
    BARE = enum.auto()  # It stands beside a module or beside "params", so it may be either.


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """All of a model but its arrays."""

    kind: Literal["nnx", "linen", "pytree"]
    graphdef: Any  # None unless the kind is "nnx".
    treedef: Any
    names: tuple[str, ...]  # One for each leaf of `treedef`.
    constants: tuple[tuple[str, Any], ...]  # Leaves that are no arrays: ints, strings, functions.
    params: frozenset[str]  # What is trained by default.
    streams: frozenset[str]
    overwritten: frozenset[str]
    bare: frozenset[str]

    def merge(self, arrays: Mapping[str, Any]) -> Any:
        """Returns a new model that holds `arrays`."""
        leaves = {**dict(self.constants), **arrays}
        tree = self.treedef.unflatten(leaves[name] for name in self.names)
        return _nnx().merge(self.graphdef, tree, copy=True) if self.kind == "nnx" else tree

    def param_tree(self, arrays: Mapping[str, Any]) -> Any:
        """Returns the tree that an optimizer expects, with None for names not in `arrays`."""
        tree = self.treedef.unflatten(arrays.get(name) for name in self.names)
        if self.kind == "nnx":
            return _nnx().filter_state(
                tree, lambda _, node: isinstance(node, _nnx().Param) or jax.tree.leaves(node)
            )
        return tree["params"] if self.kind == "linen" and self.bare.isdisjoint(arrays) else tree

    def boxes(self, arrays: Mapping[str, Any]) -> dict[str, tuple[tuple[Any, ...], Any]]:
        """Returns each array's path, and the flax variable around it or else the array."""
        tree = self.treedef.unflatten(self.names)
        found = {}
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_box):
            if all(name in arrays for name in jax.tree.leaves(node)):
                item = (_keys(path), jax.tree.map(arrays.__getitem__, node))
                found.update(dict.fromkeys(jax.tree.leaves(node), item))
        return found


def other_paths(model: Any, paths: Collection[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """Returns (one of `paths`, another path) for each further place that an NNX variable is in."""
    shared = _nnx().find_duplicates(model) if modules(model) else []
    pairs, pending = {(path, path) for path in paths}, [(path, path) for path in paths]
    while pending:
        own, path = pending.pop()
        for first, other in (pair for group in shared for pair in itertools.permutations(group, 2)):
            alias = (*other, *path[len(first) :])
            # A module that holds its own parent has endless paths.
            is_cycle = other[: len(first)] == first
            if path[: len(first)] == first and not is_cycle and (own, alias) not in pairs:
                pairs.add((own, alias))
                pending.append((own, alias))
    return sorted((pair for pair in pairs if pair[0] != pair[1]), key=str)


def _keys(path: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        next(
            (getattr(step, field) for field in ("key", "name", "idx") if hasattr(step, field)), step
        )
        for step in path
    )


def _children(node: Any) -> list[tuple[Any, Any]]:
    """Returns the keys and children of a pytree's root."""
    visits = itertools.count()
    pairs = jax.tree.leaves_with_path(node, is_leaf=lambda _: next(visits) > 0)
    return [(_keys(path)[0], child) for path, child in pairs if path]


def _roles(
    node: Any, path: tuple[Any, ...], role: Role | None, default: Role, in_field: bool
) -> Iterator[tuple[tuple[Any, ...], Role, bool]]:
    """Yields each leaf's path and role, and whether it is in a field of a custom pytree node.

    `role` is what a node further out has decided. NNX modules count as leaves.
    """
    if _is_module(node) or jax.tree_util.all_leaves([node]):
        yield path, Role.STATE if _is_module(node) else role or default, in_field
        return
    in_field = not _is_box(node) and (in_field or not isinstance(node, Mapping | list | tuple))
    named = getattr(node, "parameter_names", None) if isinstance(node, Mapping) else None
    for key, child in _children(node):
        own = role
        if named is not None and role in (None, Role.PARAMETER):  # A loaded model's variables.
            own = Role.PARAMETER if key in named else Role.STATE
        elif key == "_overwrite_with_gradient":
            own = Role.OVERWRITTEN
        elif role is None and isinstance(node, Mapping) and "params" in node:
            collection = Role.STATE if isinstance(child, Mapping) else Role.BARE
            own = Role.PARAMETER if key == "params" else collection
        yield from _roles(child, (*path, key), own, default, in_field)


def _nnx_roles(model: Any, state: Any) -> Iterator[Role]:
    """Yields the role of each leaf of the state that `nnx.split` makes of a model."""
    outside = {path: role for path, role, _ in _roles(model, (), None, Role.BARE, False)}
    for path, node in jax.tree.leaves_with_path(state, is_leaf=_is_box):
        keys = _keys(path)
        role = next((outside[keys[:n]] for n in range(len(keys) + 1) if keys[:n] in outside), None)
        if isinstance(node, _nnx().Variable):
            role = Role.PARAMETER if isinstance(node, _nnx().Param) else Role.STATE
            role = Role.STREAM if isinstance(node, _nnx().RngState) else role
        yield from [role or Role.BARE] * len(jax.tree.leaves(node))


def split(model: Any) -> tuple[Skeleton, dict[str, Any]]:
    """Splits an NNX module, linen variables or any pytree. A tied NNX weight appears once.

    Examples:
        >>> skeleton, arrays = split({"w": np.ones(2), "act": "relu"})
        >>> arrays
        {'w': array([1., 1.])}
        >>> skeleton.merge({"w": np.zeros(2)})
        {'act': 'relu', 'w': array([0., 0.])}
    """
    kind: Literal["nnx", "linen", "pytree"]
    if modules(model):
        kind, (graphdef, tree) = "nnx", _nnx().split(model)
        found = [(role, False) for role in _nnx_roles(model, tree)]
    else:
        is_linen = isinstance(model, Mapping) and "params" in model
        kind = "linen" if is_linen and not hasattr(model, "parameter_names") else "pytree"
        graphdef, tree = None, model
        found = [item[1:] for item in _roles(model, (), None, Role.PARAMETER, False)]
    named = named_leaves(tree)

    # In a flax variable a Python int is a counter; in a plain pytree it is a setting.
    numbers = (float, complex) if kind == "pytree" else (float, complex, int)
    arrays, roles = {}, collections.defaultdict(set)
    for (name, leaf), (role, in_field) in zip(named.items(), found, strict=True):
        if isinstance(leaf, _ARRAY_TYPES):
            arrays[name] = leaf
        elif isinstance(leaf, numbers) and not in_field:
            arrays[name] = np.asarray(leaf, jnp.result_type(leaf))
        if name in arrays and (
            role is Role.STREAM or jnp.issubdtype(arrays[name].dtype, jnp.inexact)
        ):
            roles[role].add(name)
    constants = tuple(item for item in named.items() if item[0] not in arrays)
    kinds = (Role.PARAMETER, Role.STREAM, Role.OVERWRITTEN, Role.BARE)
    chosen = (frozenset(roles[role]) for role in kinds)
    return Skeleton(
        kind, graphdef, jax.tree.structure(tree), tuple(named), constants, *chosen
    ), arrays


def with_floats_as_arrays(model: Any) -> Any:
    """Makes arrays of the floats beside NNX modules, which NNX would keep as settings."""
    if _is_module(model) or not modules(model):
        return model
    treedef: Any
    leaves, treedef = jax.tree.flatten(model, is_leaf=_is_module)
    pairs = zip(leaves, _roles(model, (), None, Role.BARE, False), strict=True)
    return treedef.unflatten(
        np.asarray(leaf, jnp.result_type(leaf))
        if isinstance(leaf, np.inexact) or (isinstance(leaf, float) and not in_field)
        else leaf
        for leaf, (_, _, in_field) in pairs
    )


def in_eval_mode(model: Any) -> Any:
    """Returns a copy whose NNX modules are in eval mode. It shares the arrays."""
    skeleton, arrays = split(model)
    copy = skeleton.merge(arrays)
    for module in modules(copy):
        module.eval()
    return copy
