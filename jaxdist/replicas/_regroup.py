"""Turns one tree for each replica into one tree of per-replica values, and back.

`jax.tree.map` would sort keys, take None for a container, and stop at subclasses and proxies.
"""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
from jax.tree_util import DictKey, KeyPath, SequenceKey, keystr

from jaxdist.replicas._values import (
    Distributed,
    Mirrored,
    PerReplica,
    is_distributed_variable,
    owner_of,
)

_BUILT_IN = (list, tuple, dict, collections.OrderedDict, collections.defaultdict)


class _Node(NamedTuple):
    kind: Any  # Equal for containers that may stand for each other.
    children: dict[Any, Any]  # By path entry.
    rebuild: Callable[[list[Any]], Any]


def _open(value: Any) -> _Node | None:
    """Returns one level of a container, or None for a leaf."""
    if value is None:
        return None
    named = isinstance(value, tuple) and hasattr(value, "_fields")
    if type(value) not in _BUILT_IN and not named:
        treedef: Any
        items, treedef = jax.tree.flatten_with_path(value, is_leaf=lambda x: x is not value)
        if not items or items[0][1] is not value:
            return _Node(treedef, {path[0]: child for path, child in items}, treedef.unflatten)
    cls = value.__class__  # Unlike type(), this sees through a proxy.
    if isinstance(value, list | tuple):
        children: dict[Any, Any] = {SequenceKey(i): child for i, child in enumerate(value)}
        return _Node(
            list if isinstance(value, list) else tuple, children, cls._make if named else cls
        )
    if isinstance(value, Mapping):
        factory = [value.default_factory] if isinstance(value, collections.defaultdict) else []
        return _Node(
            Mapping,
            {DictKey(key): child for key, child in value.items()},
            lambda new: cls(*factory, dict(zip(value, new, strict=True))),
        )
    return None


def _describe(value: Any, node: _Node | None) -> str:
    name = value.__class__.__name__
    if node is None:
        return f"a leaf ({name})"
    if node.kind is Mapping:
        return f"a {name} with keys {list(value)}"
    if node.kind in (list, tuple):
        return f"a {name} of length {len(value)}"
    return str(node.kind)


def _structure(node: _Node | None) -> Any:
    return node and (node.kind, node.children.keys())


def regroup(
    values: Iterable[Any],
    wrap_class: Callable[[tuple[Any, ...]], Any] = PerReplica,
    always_wrap: bool = False,
) -> Any:
    """Merges one tree for each replica into one tree whose leaves hold a value for each replica.

    Lists, tuples, mappings and registered pytree nodes are containers; all else, None included,
    is a leaf. The result has replica 0's key order and mapping classes.

    Args:
        values: The trees, all of one structure.
        wrap_class: Makes a leaf from the tuple of the replicas' values.
        always_wrap: Also wrap a leaf that is the same object on every replica, which otherwise
            stays bare. A `MirroredVariable` is never wrapped, and its `values` give it back.

    Raises:
        ValueError: If there are no trees, or their structures differ. It names the path.

    Examples:
        >>> regroup([{"x": 1, "mode": None}, {"x": 2, "mode": None}])
        {'x': PerReplica((1, 2)), 'mode': None}
    """

    def merge(path: KeyPath, group: tuple[Any, ...]) -> Any:
        nodes = [_open(value) for value in group]
        first = nodes[0]
        for replica, node in enumerate(nodes):
            if _structure(node) != _structure(first):
                raise ValueError(
                    f"The replicas differ at tree{keystr(path)}: replica 0 has "
                    f"{_describe(group[0], first)} and replica {replica} has "
                    f"{_describe(group[replica], node)}. Give all replicas one structure."
                )
        if first is None:
            return merge_leaves(path, group)
        children = [
            merge((*path, key), tuple(node.children[key] for node in nodes if node))
            for key in first.children
        ]
        if first.kind in (list, tuple) and not hasattr(group[0], "_fields"):
            return first.kind(children)  # As in TensorFlow, a subclass becomes the plain class.
        return first.rebuild(children)

    def merge_leaves(path: KeyPath, group: tuple[Any, ...]) -> Any:
        owner = owner_of(group[0])
        if any(owner_of(value) is not owner for value in group):
            raise ValueError(
                f"At tree{keystr(path)} some replicas hold a copy of a variable that others do "
                "not. Pass the `values` of one variable, or the variable itself."
            )
        if owner is not None and list(map(id, group)) == list(map(id, owner.values)):
            return owner
        same = all(value is group[0] for value in group)
        if same and (not always_wrap or is_distributed_variable(group[0])):
            return group[0]
        return wrap_class(group)

    trees = tuple(values)
    if not trees:
        raise ValueError("regroup got no values. Pass one tree for each replica.")
    return merge((), trees)


def _select(replica_id: int, value: Any, path: KeyPath, allowed: type[Distributed]) -> Any:
    if isinstance(value, Distributed):
        if not isinstance(value, allowed):
            raise TypeError(
                f"tree{keystr(path)} is a {type(value).__name__}, not Mirrored. Reduce it first, "
                "or use select_replica."
            )
        count = len(value.values)
        if not -count <= replica_id < count:
            raise IndexError(f"There is no replica {replica_id}: tree{keystr(path)} has {count}.")
        return value.values[replica_id]
    node = _open(value)
    if node is None:
        return value
    return node.rebuild(
        [_select(replica_id, child, (*path, key), allowed) for key, child in node.children.items()]
    )


def select_replica(replica_id: int, structured: Any) -> Any:
    """Returns one replica's tree. Bare leaves and variables pass through.

    Examples:
        >>> select_replica(1, {"x": PerReplica([1, 2]), "mode": "train"})
        {'x': 2, 'mode': 'train'}
    """
    return _select(replica_id, structured, (), Distributed)


def select_replica_mirrored(replica_id: int, structured: Any) -> Any:
    """Like `select_replica`, but raises TypeError, naming the leaf, if one is a `PerReplica`."""
    return _select(replica_id, structured, (), Mirrored)
