"""The settings in the code that a checkpoint may contradict, and what restoring says of them."""

import collections
import hashlib
import weakref
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxdist import _names, jaxprs
from jaxdist.checkpoints._labels import MODEL, OPTIMIZER, under
from jaxdist.checkpoints._partial import listed
from jaxdist.states import Layout, Update

_digests: weakref.WeakKeyDictionary[Update, str] = weakref.WeakKeyDictionary()
_MOST_CONSTANT = 16  # Numbers in a constant of the optimizer that counts as a setting.


def arithmetic(layout: Layout) -> dict[str, str]:
    """Identifies the optimizer's operations and constants, as these versions trace them."""
    if (update := layout.update) not in _digests:
        operations = collections.Counter(
            (eqn.primitive.name, *(str(np.asarray(x.val)) for x in eqn.invars if hasattr(x, "val")))
            for eqn in jaxprs.all_equations(update.jaxpr)
        )
        small = (x for x in update.jaxpr.consts if np.size(x) <= _MOST_CONSTANT)
        text = repr((sorted(operations.items()), sorted(map(str, small))))
        _digests[update] = hashlib.sha256(text.encode()).hexdigest()[:16]
    return {"digest": _digests[update], "versions": f"{jax.__version__} {optax.__version__}"}


def constants(layout: Layout) -> set[str]:
    """Returns the labels of the constants that `optax.inject_hyperparams` keeps in the state."""
    names, first = _names.leaf_names(layout.update.state), len(layout.trained)
    if not any("hyperparams" in name for name in names):
        return set()
    # The step's inputs are the gradients, the weights and the state, and its outputs the last two.
    origins = jaxprs.output_origins(layout.update.jaxpr)[first:]
    return {
        OPTIMIZER + name
        for i, (name, origin) in enumerate(zip(names, origins, strict=True))
        if name.split(".")[-2:-1] == ["hyperparams"] and origin and origin.place == 2 * first + i
    }


def compared(layout: Layout) -> set[str]:
    """Returns the labels that come from the checkpoint, though the caller's code states them."""
    return {"seed", *(MODEL + name for name in layout.skeleton.params - set(layout.trained))}


def of_manifest(layout: Layout, stored: Mapping[str, Any], facts: Mapping[str, Any]) -> list[str]:
    """Says how the optimizer and the trained weights differ, if the manifest records them."""
    if "optimizer" not in facts:
        return []
    trained = {name for name in under(MODEL, stored) if MODEL + name not in facts["frozen"]}
    if changed := (trained ^ set(layout.trained)) & under(MODEL, stored).keys():
        return [f"The trained weights are not the checkpoint's: they differ in {listed(changed)}."]
    own, theirs = arithmetic(layout), facts["optimizer"]
    if trained == set(layout.trained) and own["versions"] == theirs["versions"] and own != theirs:
        return [
            "The optimizer's arithmetic is not the checkpoint's, as after a change of its kind or "
            "of its rate. The new one goes on from the old one's state."
        ]
    return []


def of_values(differences: Mapping[str, tuple[str, str]]) -> list[str]:
    """Says which arrays differ, given the checkpoint's value and the caller's, as text."""
    notes = [
        f"The optimizer's {name!r} is {given}, as in the given state. The checkpoint has {stored}."
        for name, (stored, given) in sorted(under(OPTIMIZER, differences).items())
    ]
    if "seed" in differences:
        notes.append("The seed is not the checkpoint's. The run goes on with the checkpoint's.")
    if frozen := under(MODEL, differences):
        notes.append(
            f"The frozen weights {listed(frozen)} are not the checkpoint's, which is expected if "
            "the loss writes to them. The run goes on with the checkpoint's; `trainer.with_model` "
            "replaces them."
        )
    return notes
