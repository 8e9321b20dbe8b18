"""Describes nested inputs and outputs as plain data, so that a program needs none of their classes.

A layout is an int (the position of an array in the flat list), `{"constant": literal}`, or
`{"kind", "name", "keys", "children"}` for a container. Keys and constants are Python literals.
"""

import ast
import collections
import dataclasses
import enum
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

Layout = Any


def is_dataclass_instance(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _pytree_children(node: Any) -> list[tuple[Any, Any]]:
    return jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)


def children_of(node: Any) -> tuple[str, dict[Any, Any]] | None:
    """Returns a container's kind and children, or None for a leaf."""
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return "namedtuple", dict(zip(node._fields, node, strict=True))
    if isinstance(node, list | tuple):
        return "list" if isinstance(node, list) else "tuple", dict(enumerate(node))
    if isinstance(node, Mapping):
        return "dict", dict(node)
    if is_dataclass_instance(node):
        return "dataclass", {f.name: getattr(node, f.name) for f in dataclasses.fields(node)}
    children = _pytree_children(node)
    if node is None or (len(children) == 1 and children[0][1] is node):
        return None
    return "dict", {jax.tree_util.keystr(path, simple=True): child for path, child in children}


def _literal(value: Any, path: tuple[str, ...]) -> str:
    text = repr(value.value if isinstance(value, enum.Enum) else value)
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise ValueError(
            f"{text} in {'.'.join(path) or 'the output'} cannot be stored in a program. Use "
            "arrays, numbers and strings, in lists, tuples, dicts, namedtuples or dataclasses."
        ) from None
    return text


def _leaf_order(node: Any, children: dict[Any, Any]) -> list[Any]:
    """Returns the keys in the order of `jax.tree.leaves`, which sorts those of a plain dict."""
    try:
        paths = [path for path, _ in _pytree_children(node) if path]
    except (TypeError, ValueError):  # Keys that cannot be sorted.
        return list(children)
    first = [getattr(path[0], "key", getattr(path[0], "name", None)) for path in paths]
    return [key for key in dict.fromkeys([*first, *children]) if key in children]


def flatten(
    tree: Any, is_array: Callable[[Any], bool], *, keep_constants: bool = True
) -> tuple[list[tuple[tuple[str, ...], Any]], Layout]:
    """Returns the path and value of each array, and the layout.

    Without `keep_constants`, whatever holds no array is left out of the layout, and a dataclass
    that is not a pytree is a constant.
    """
    leaves: list[tuple[tuple[str, ...], Any]] = []

    def visit(node: Any, path: tuple[str, ...]) -> Layout:
        if is_array(node):
            leaves.append((path, node))
            return len(leaves) - 1
        items = (
            children_of(node) if keep_constants or not jax.tree_util.all_leaves([node]) else None
        )
        if items is None:
            return {"constant": _literal(node, path)} if keep_constants else None
        kind, children = items
        layouts = {k: visit(children[k], (*path, str(k))) for k in _leaf_order(node, children)}
        kept = [key for key in children if layouts[key] is not None]
        if not (kept or keep_constants):
            return None
        return {
            "kind": kind,
            "name": type(node).__name__ if kind in ("namedtuple", "dataclass") else kind,
            "keys": [] if kind in ("list", "tuple") else [_literal(key, path) for key in kept],
            "children": [layouts[key] for key in kept],
        }

    return leaves, visit(tree, ())


def sequence(count: int) -> Layout:
    """Returns the layout of one bare array, or of a tuple of several."""
    if count == 1:
        return 0
    return {"kind": "tuple", "name": "tuple", "keys": [], "children": list(range(count))}


def select(layout: Layout, kept: Sequence[int]) -> Layout:
    """Returns the layout of the kept arrays alone, renumbered. None if it holds none of them."""
    if isinstance(layout, int):
        return kept.index(layout) if layout in kept else None
    children = [select(child, kept) for child in layout.get("children", ())]
    if all(child is None for child in children):
        return None
    keys = [key for key, child in zip(layout["keys"], children, strict=False) if child is not None]
    return {**layout, "keys": keys, "children": [c for c in children if c is not None]}


@functools.cache
def _stand_in(kind: str, name: str, fields: tuple[str, ...]) -> Any:
    if kind == "namedtuple":
        return collections.namedtuple(name, fields, rename=True)
    cls = dataclasses.make_dataclass(name, fields, frozen=True)
    jax.tree_util.register_pytree_with_keys(
        cls,
        lambda value: ([(jax.tree_util.GetAttrKey(f), getattr(value, f)) for f in fields], None),
        lambda _, children: cls(*children),
    )
    return cls


def builder(layout: Layout) -> Callable[[Sequence[Any]], Any]:
    """Returns a function that nests a flat list of arrays as `layout` says."""
    if isinstance(layout, int):
        return operator.itemgetter(layout)
    if "constant" in layout:
        constant = ast.literal_eval(layout["constant"])
        return lambda leaves: constant
    kind, children = layout["kind"], [builder(child) for child in layout["children"]]
    keys = tuple(ast.literal_eval(key) for key in layout["keys"])
    if kind == "dict":
        items = list(zip(keys, children, strict=True))
        return lambda leaves: {key: build(leaves) for key, build in items}
    if kind in ("list", "tuple"):
        container = list if kind == "list" else tuple
        return lambda leaves: container([build(leaves) for build in children])
    cls = _stand_in(kind, layout["name"], keys)
    return lambda leaves: cls(*[build(leaves) for build in children])


_key = functools.lru_cache(maxsize=4096)(ast.literal_eval)  # Every call of a model reads its keys.


def match(layout: Layout, value: Any, where: str, found: dict[int, Any]) -> None:
    """Puts each array of an argument into `found`, under its position in the flat list."""
    if isinstance(layout, int):
        found[layout] = value
        return
    keys = [_key(key) for key in layout["keys"]]
    kind, given = children_of(value) or (type(value).__name__, {})
    if not keys or (kind in ("list", "tuple") and layout["kind"] != "dict"):
        expected: list[Any] = list(range(len(layout["children"])))
        given = given if kind in ("dict", "dataclass") else dict(enumerate(given.values()))
    else:
        expected = keys
    if kind == "dataclass":  # Its other fields were constants.
        given = {key: child for key, child in given.items() if key in expected}
    if set(given) != set(expected):
        wanted = f"the keys {keys}" if keys else f"{len(expected)} items"
        got = f"the keys {list(given)}" if kind == "dict" else f"{len(given)} items"
        raise ValueError(
            f"Input {where!r} must be a {layout['kind']} with {wanted}, "
            f"but got a {kind}{f' with {got}' if given else ''}."
        )
    for key, child in zip(expected, layout["children"], strict=True):
        match(child, given[key], f"{where}.{key}", found)
