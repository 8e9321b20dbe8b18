"""Restoring what fits: where each array of a changed state comes from."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdist import _names, jaxprs
from jaxdist.checkpoints import _matching
from jaxdist.checkpoints._labels import MODEL, OPTIMIZER, STRATEGY, under
from jaxdist.checkpoints._reading import StoredArrays
from jaxdist.states import Layout

ADVICE = "To keep what fits, pass partial=True to Checkpoints."
_STRATEGYS_COPIES = ("anchor", "sent")  # What LocalSGD and DiLoCo begin as the weights.


class Origins(NamedTuple):
    """Where a state's arrays come from. Any other keeps the value that the caller's state has.

    Attributes:
        kept: For each label, the stored array that it continues.
        copied: For each new array that begins as a weight, that stored weight.
        counts: The optimizer's counts.
    """

    kept: dict[str, str]
    copied: dict[str, str]
    counts: dict[str, int]


def fits(source: StoredArrays, label: str, wanted: Any) -> bool:
    """Whether there is such a stored array, and one replica's has the shape of `wanted`."""
    if (stored := source.arrays.get(label)) is None:
        return False
    are_floats = all(jnp.issubdtype(x.dtype, jnp.floating) for x in (stored, wanted))
    shape = tuple(stored.shape[label in source.per_replica :])
    return shape == wanted.shape and (are_floats or stored.dtype == wanted.dtype)


def find_origins(layout: Layout, source: StoredArrays) -> Origins:
    """Every process calls it. Raises ValueError where a match is ambiguous."""
    wanted = {key.label: entry for key, entry in layout.entries.items()}
    by_name = (label for label in wanted if not label.startswith((OPTIMIZER, STRATEGY)))
    kept = {label: label for label in by_name if fits(source, label, wanted[label])}
    require_some_weight(kept, source)

    def sides(prefix: str) -> list[list[_matching.StateLeaf]]:
        return [
            _matching.leaves(under(prefix, x), under(MODEL, x)) for x in (source.arrays, wanted)
        ]

    def continued(prefix: str, pairs: Mapping[str, str], new: Iterable[Any]) -> dict[str, str]:
        return {
            leaf.name: pairs[leaf.name]
            for leaf in new
            if leaf.name in pairs and (leaf.weight is None or MODEL + leaf.weight in kept)
            if fits(source, prefix + pairs[leaf.name], wanted[prefix + leaf.name])
        }

    old, new = sides(OPTIMIZER)
    pairs = continued(OPTIMIZER, _matching.pair_arrays(old, new), new)
    stored = source.whole(["step", *(OPTIMIZER + leaf.name for leaf in old if leaf.is_count)])
    values = {name: int(array.flat[0]) for name, array in under(OPTIMIZER, stored).items()}
    counts = _matching.counts(old, new, pairs, values, int(stored["step"]))
    kept |= {OPTIMIZER + name: OPTIMIZER + origin for name, origin in pairs.items()}

    _, own = sides(STRATEGY)
    same = continued(STRATEGY, {leaf.name: leaf.name for leaf in own}, own)
    kept |= {STRATEGY + name: STRATEGY + name for name in same}

    copies = {OPTIMIZER + name: weight for name, weight in _copies_of_weights(layout).items()}
    copies |= {
        STRATEGY + x.name: x.weight for x in own if x.weight and x.path[-1] in _STRATEGYS_COPIES
    }
    copied = {n: MODEL + w for n, w in copies.items() if n not in kept and MODEL + w in kept}
    return Origins(kept, copied, {OPTIMIZER + name: count for name, count in counts.items()})


def require_some_weight(kept: Iterable[str], source: StoredArrays) -> None:
    if not any(label.startswith(MODEL) for label in kept):
        raise ValueError(
            f"None of its weights, such as {listed(under(MODEL, source.arrays))}, fits this model "
            "by name and shape. For a new run, use another directory."
        )


def _copies_of_weights(layout: Layout) -> dict[str, str]:
    """Returns the arrays of the optimizer's state that begin as a weight, each with its name."""
    specs = [layout.abstract.model[name] for name in layout.trained]

    def init(*arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(layout.update.init(dict(zip(layout.trained, arrays, strict=True))))

    origins = jaxprs.output_origins(jax.make_jaxpr(init)(*specs))
    leaves = _names.named_leaves(layout.update.state).items()
    return {
        name: layout.trained[origin.place]
        for (name, spec), origin in zip(leaves, origins, strict=True)
        if origin and spec.shape == specs[origin.place].shape
    }


def changes(wanted: Iterable[str], stored: Iterable[str], origins: Origins) -> list[str]:
    """Says what is kept, new and dropped, unless nothing has changed."""
    kept, used = origins.kept.keys() | origins.counts.keys(), set(origins.kept.values())
    new = [label for label in wanted if label not in kept]
    dropped = [label for label in stored if label not in used and not label.endswith("count")]
    if set(wanted) == set(stored) and not new:
        return []
    return [
        f"Restored in part. Kept: {_by_field(kept)}. New: {_by_field(new)}. "
        f"Dropped: {_by_field(dropped)}."
    ]


def _by_field(labels: Iterable[str]) -> str:
    fields: dict[str, list[str]] = collections.defaultdict(list)
    for field, _, name in (label.partition("/") for label in sorted(labels)):
        fields[field] += [name] * bool(name)
    named = (f"{field} {listed(names)}" if names else field for field, names in fields.items())
    return ", ".join(named) or "nothing"


def listed(names: Iterable[str]) -> str:
    names = sorted(names)
    more = f" and {len(names) - 4} more" * (len(names) > 4)
    return f"({', '.join(map(repr, names[:4]))}{more})"
