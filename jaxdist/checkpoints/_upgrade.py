"""Fits older checkpoints to today's rules of what is a weight, and of padding."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdist import placement
from jaxdist.checkpoints._labels import MODEL, OPTIMIZER, STRATEGY, under
from jaxdist.states import Sizes, TrainState, to_named


def upgraded(template: TrainState, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the arrays that a state like `template` needs. Every process calls it.

    Any other difference stays, so that restoring reports it.
    """
    layout, arrays = template._layout, dict(arrays)
    skeleton, entries = layout.skeleton, {key.label: entry for key, entry in layout.entries.items()}
    bare = skeleton.bare & set(layout.trained)

    # An optimizer's tree that must hold a bare weight too starts above "params".
    for name in (name for name in entries if bare and name.startswith(OPTIMIZER)):
        if name not in arrays and (old := name.replace(".params", "", 1)) in arrays:
            arrays[name] = arrays.pop(old)

    # Python numbers in a custom pytree node were weights.
    settings = {name: value for name, value in skeleton.constants if MODEL + name in arrays}
    for name, value in settings.items():
        if not np.allclose(stored := arrays.pop(MODEL + name), value):
            warnings.warn(
                f"The checkpoint has {stored.flat[0]:g} for {name!r}, which is now a setting and "
                f"stays {value}. If it is meant to be a weight, make it an array in the model.",
                stacklevel=2,
            )
    untrained = (under(MODEL, entries).keys() - set(layout.trained)) | settings.keys()
    for name in arrays.keys() - entries.keys():
        if _is_kept_for(name, untrained):
            del arrays[name]

    for name in entries.keys() & arrays.keys():  # Optimizer state that a step widens.
        found, wanted = arrays[name].dtype, entries[name].dtype
        if name.startswith(OPTIMIZER) and found != wanted == jnp.promote_types(found, wanted):
            arrays[name] = arrays[name].astype(wanted)

    own = {MODEL + name for name in skeleton.bare}
    if new := [n for n in entries if n not in arrays and (n in own or _is_kept_for(n, bare))]:
        first = to_named(template)
        arrays |= {name: placement.fetch(first[name], layout.mesh) for name in new}
    return arrays


def padded_sizes(facts: Mapping[str, Any], devices: int) -> Sizes | None:
    """Returns the sizes that batches are padded to. `fit` once kept them in its position."""
    place = facts["first_position"]
    if not isinstance(place, dict) or "sizes" not in place:
        return facts.get("sizes")
    return {
        form: tuple(sorted(share * devices if place["is_local"] else own for share, own in pairs))
        for form, pairs in place["sizes"].items()
    }


def _is_kept_for(name: str, weights: Iterable[str]) -> bool:
    """Whether this is something that the optimizer or the strategy keeps for one of the weights."""
    endings = tuple(f".{weight.removeprefix('params.')}." for weight in weights)
    return name.startswith((OPTIMIZER, STRATEGY)) and any(end in f"{name}." for end in endings)
