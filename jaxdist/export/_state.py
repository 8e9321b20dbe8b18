"""Finds the arrays that a call changes, and decides which of them a bundle carries along."""

import dataclasses
import sys
from collections.abc import Collection, Mapping
from typing import Any

from jaxdist import _names, jaxprs
from jaxdist.program import difference, tracing


@dataclasses.dataclass(frozen=True)
class Updated:
    """The result of a call that returns its changed model, where an NNX module changes in place."""

    result: Any
    model: Any


def changes(before: Mapping[str, Any], model: Any, result: Any) -> tracing.Changed:
    """Returns a call's result with the new values of the arrays that it changed in `model`."""
    if isinstance(result, Updated):
        result, model = result.result, result.model
    after = _names.split(model)[1]
    changed = {
        name: after[name] for name in before if after.get(name, before[name]) is not before[name]
    }
    return tracing.Changed(result, changed)


def selected(model: Any, state: Any) -> set[str]:
    """Returns the names of the arrays that `state=` chooses."""
    if state is None:
        return set()
    names, chosen = _names.split(model)[1].keys(), set()
    for choice in state if isinstance(state, list | tuple | set | frozenset) else [state]:
        found = set()
        if isinstance(choice, str):
            found = {name for name in names if f"{name}.".startswith(f"{choice}.")}
        if not found and _names.modules(model):
            found = set(_names.leaf_names(sys.modules["flax.nnx"].state(model, choice)))
        if not found:
            raise ValueError(
                f"state has {choice!r}, which is none of the model's arrays. Give an NNX filter, a "
                "linen collection or a dotted name, and make a cache before saving, as with "
                "init_cache."
            )
        chosen |= found
    return chosen


def _lost_message(lost: Collection[str], streams: Collection[str]) -> str:
    shown = sorted(lost)[:8]
    more = f" and {len(lost) - len(shown)} more" if len(lost) > len(shown) else ""
    problem = f"A call changes the arrays {shown}{more}, which later calls read"
    if all(name in streams for name in lost):
        return (
            f"{problem}: the model samples from a random stream of its own, and every call of the "
            "bundle would draw the same numbers. Carry the stream from call to call with "
            "state=nnx.RngState, or take a key as an input."
        )
    example = "[nnx.Cache, nnx.RngState]" if any(name in streams for name in lost) else "nnx.Cache"
    return (
        f"{problem}, and the bundle would forget the change. Carry them from call to call with "
        f"state=, as in state={example} or a list of their names, or take them as inputs and "
        "return them."
    )


def _check_types(traced: tracing.Traced, carried: Collection[str]) -> None:
    signature = traced.signature
    weights = {weight.name: weight for weight in signature.weights}
    for name, output in zip(signature.state, signature.outputs[signature.results :], strict=True):
        if name in carried and difference(weights[name], output):
            raise ValueError(
                f"A call changes {name!r} from {weights[name].type} to {output.type}, but state "
                "must keep its shape and dtype. Make it at its full size and write into it, with "
                "fixed sizes in the spec for the axes that it shares with an input."
            )


def _really_changed(traced: tracing.Traced) -> list[str]:
    """Leaves out the arrays that only passed through a transform, such as `nnx.remat`."""
    signature = traced.signature
    positions = {weight.name: i for i, weight in enumerate(signature.weights)}
    origins = jaxprs.forwarded(traced.jaxpr)[signature.results :] if signature.state else []
    return [n for n, origin in zip(signature.state, origins, strict=True) if origin != positions[n]]


def carried(
    functions: Collection[tuple[tracing.Traced, list[int]]],
    chosen: Collection[str],
    streams: Collection[str],
) -> set[str]:
    """Returns the arrays to carry, and raises if another's change would alter a later result.

    Args:
        functions: Each traced function, with the positions of the results that are kept.
        chosen: What `state=` allows to be carried.
        streams: The arrays that belong to random streams.
    """
    changed = {name for traced, _ in functions for name in _really_changed(traced)}
    kept = changed & set(chosen)
    read: set[str] = set()
    for traced, results in functions if changed - kept else ():
        read |= traced.weights_read([*results, *traced.state_outputs(kept)])
    if lost := (changed - kept) & read:
        raise ValueError(_lost_message(lost, streams))
    for traced, _ in functions:
        _check_types(traced, kept)
    return kept
