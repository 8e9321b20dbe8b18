"""Finds the arrays of the model that a loss function has changed."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxdist import _names, jaxprs
from jaxdist.states import Layout, widest


def replaced(
    skeleton: _names.Skeleton, before: Mapping[str, jax.Array], live: Any, returned: Any
) -> dict[str, jax.Array]:
    """Returns the arrays that are new objects: in `returned`, or else in an NNX model itself."""
    if returned is None and skeleton.kind != "nnx":
        return {}
    new_skeleton, after = _names.split(live if returned is None else returned)
    constants = dict(skeleton.constants)
    for name, value in new_skeleton.constants:
        if name in before or (isinstance(value, int) and constants.get(name, value) != value):
            after[name] = value
    for name in after.keys() - before.keys():
        if skeleton.kind != "nnx":  # There it is something that `sow` added.
            raise ValueError(
                f"Loss.model has {name!r}, which is no array of the model given to `init`. Return "
                "variables of the same structure, and make whatever changes an array."
            )
    return {n: jnp.asarray(after[n]) for n in before if n in after and after[n] is not before[n]}


def without_copies(
    jaxpr: Any, names: Sequence[str], replaced: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Drops the new arrays that only repeat the old ones, as flax's transforms return them.

    Args:
        jaxpr: Its first inputs are the model's arrays, and its last outputs those in `replaced`.
        names: Of those inputs.
        replaced: Those outputs, whose order is that of their names.
    """
    inner, _ = jaxprs.opened(jaxpr)
    first = len(inner.outvars) - len(replaced)
    outputs = dict(zip(sorted(replaced), inner.outvars[first:], strict=True))
    sources = dict(zip(outputs, jaxprs.forwarded(jaxpr)[first:], strict=True)) if outputs else {}
    position = {name: i for i, name in enumerate(names)}
    written = {name: var for name, var in outputs.items() if sources[name] != position[name]}
    kept = jaxprs.with_outputs(jaxpr, [*inner.outvars[:first], *written.values()])
    return kept, {name: replaced[name] for name in written}


def require_storable(layout: Layout, changed: Mapping[str, Any]) -> None:
    stored = layout.abstract.model
    for name, new in changed.items():
        old = stored[name]
        if new.shape != old.shape or widest(old.dtype, new) != old.dtype:
            raise ValueError(
                f"loss_fn changes {name!r} from {old.dtype}{list(old.shape)} to "
                f"{new.dtype}{list(new.shape)}. State must keep its shape and type: start it as "
                "what it will become, or cast the new value."
            )
        if name in layout.trained:
            raise ValueError(
                f"loss_fn writes to {name!r}, which the optimizer also updates. Leave it out with "
                "`trainable`, or constrain it in the optimizer instead."
            )


def require_eval_mode(layout: Layout, changed: Mapping[str, Any]) -> None:
    """Raises if an evaluation changes anything but an NNX module, which `eval` has told of it."""
    skeleton = layout.skeleton
    boxes = skeleton.boxes(layout.abstract.model) if changed and skeleton.kind == "nnx" else {}
    for name in changed:
        if not (name in boxes and hasattr(boxes[name][1], "get_metadata")):
            raise ValueError(
                f"loss_fn returns a changed {name!r}, so it runs the model in training mode, and "
                "the evaluation would be wrong. Declare `def loss_fn(model, batch, key, *, "
                "train)`, which gets False here, or pass a loss function for the evaluation."
            )
