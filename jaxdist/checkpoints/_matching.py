"""Pairs the arrays of one optimizer's state with those of another, by their names alone.

A name such as `1.0.mu.head.kernel` is a path in the optimizer's state, and then perhaps a weight.
The path's numbers are places in a chain, so they change when a transformation is added.
"""

import collections
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp


class StateLeaf(NamedTuple):
    """One array of an optimizer's or a strategy's state."""

    name: str
    path: tuple[str, ...]
    weight: str | None
    is_count: bool

    @property
    def words(self) -> tuple[str, ...]:
        return tuple(part for part in self.path if not part.isdecimal())


def leaves(specs: Mapping[str, Any], weights: Iterable[str]) -> list[StateLeaf]:
    """Returns the arrays of a state in the order of its chain, each with its weight, if any."""
    # Of linen variables, an optimizer sees only what is under "params".
    spellings = {name.removeprefix("params."): name for name in weights} | {n: n for n in weights}
    found = []
    for name, spec in specs.items():
        parts, is_float = name.split("."), jnp.issubdtype(spec.dtype, jnp.inexact)
        is_slot = is_float and parts[-2:-1] != ["hyperparams"]  # Adam's `b1` is no bias.
        cuts = (i for i in range(len(parts)) if is_slot and ".".join(parts[i:]) in spellings)
        cut = next(cuts, len(parts))
        weight = spellings.get(".".join(parts[cut:]))
        found.append(
            StateLeaf(name, tuple(parts[:cut]), weight, parts[-1] == "count" and not is_float)
        )
    return sorted(found, key=lambda leaf: [part.zfill(9) for part in leaf.path])


def pair_arrays(old: Collection[StateLeaf], new: Collection[StateLeaf]) -> dict[str, str]:
    """Returns the old name for each new array that has one. It leaves the counts out."""
    pairs: dict[str, str] = {}
    old, new = ([leaf for leaf in side if not leaf.is_count] for side in (old, new))
    for olds, news in _grouped(old, new, lambda leaf: (leaf.weight, leaf.words[-1:])):
        found, olds, news = _in_order(olds, news)
        if olds and news and len(olds) + len(news) > 2:
            raise _ambiguous(olds, news)
        pairs |= found | {b.name: a.name for a, b in zip(olds, news, strict=False)}
    return pairs


def counts(
    old: Collection[StateLeaf],
    new: Collection[StateLeaf],
    pairs: Mapping[str, str],
    values: Mapping[str, int],
    step: int,
) -> dict[str, int]:
    """Returns the value of each new count, but for those that start afresh.

    A count beside moments, as Adam's, goes where those go. One that stands alone is a schedule's.

    Args:
        old: The checkpoint's arrays.
        new: The state's.
        pairs: The old name of each new array that is kept.
        values: Those of the old counts.
        step: The checkpoint's, at which a new schedule stands.
    """
    by_name, old_counts = {leaf.name: leaf for leaf in old}, _counts_by_node(old)
    found: dict[str, int] = {}
    for node, count in _counts_by_node(new).items():
        kept = (pairs[leaf.name] for leaf in new if leaf.path[:-1] == node and leaf.name in pairs)
        nodes = {by_name[name].path[:-1] for name in kept}
        sources = [old_counts[at] for at in sorted(nodes) if at in old_counts]
        if len({values[source.name] for source in sources}) > 1:
            raise _ambiguous(sources, [count])
        if sources:
            found[count.name] = values[sources[0].name]

    same, olds, news = _in_order(_alone(old), _alone(new))
    left = {values[leaf.name] for leaf in olds} | ({step} if len(news) > len(olds) else set())
    if news and len(left) > 1:
        raise _ambiguous(olds, news)
    found |= {name: values[source] for name, source in same.items()}
    return found | {leaf.name: min(left) for leaf in news}


def _counts_by_node(state: Iterable[StateLeaf]) -> dict[tuple[str, ...], StateLeaf]:
    return {leaf.path[:-1]: leaf for leaf in state if leaf.is_count}


def _alone(state: Collection[StateLeaf]) -> list[StateLeaf]:
    occupied = {leaf.path[:-1] for leaf in state if not leaf.is_count}
    return [leaf for node, leaf in _counts_by_node(state).items() if node not in occupied]


def _grouped(old: Iterable[StateLeaf], new: Iterable[StateLeaf], key: Any) -> Iterable[Any]:
    groups: dict[Hashable, tuple[list[StateLeaf], ...]] = collections.defaultdict(lambda: ([], []))
    for side, state in enumerate((old, new)):
        for leaf in state:
            groups[key(leaf)][side].append(leaf)
    return groups.values()


def _in_order(
    old: Iterable[StateLeaf], new: Iterable[StateLeaf]
) -> tuple[dict[str, str], list[StateLeaf], list[StateLeaf]]:
    """Pairs paths that differ only in their numbers, if both have as many. Returns the rest too."""
    pairs, old_rest, new_rest = dict[str, str](), list[StateLeaf](), list[StateLeaf]()
    for olds, news in _grouped(old, new, lambda leaf: leaf.words):
        if len(olds) == len(news):
            pairs |= {b.name: a.name for a, b in zip(olds, news, strict=True)}
        else:
            old_rest, new_rest = old_rest + olds, new_rest + news
    return pairs, old_rest, new_rest


def _ambiguous(olds: Iterable[StateLeaf], news: Iterable[StateLeaf]) -> ValueError:
    stored, wanted = (", ".join(repr(leaf.name) for leaf in side) for side in (olds, news))
    return ValueError(
        f"It is ambiguous how the stored optimizer's {stored} would go to {wanted}. Give the "
        "transformations names with `optax.named_chain` or `optax.partition`, or start from the "
        "weights: `trainer.init(checkpoints.model(like=model))`."
    )
