"""Narrows a traced model to some of its outputs and inputs."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import subjaxprs

from jaxdist._compat import export as compat
from jaxdist.export import _constants
from jaxdist.program import InputSpec, Signature, Variable, symbols, tracing, trees


def _agree(a: Any, b: Any, *, by_name: bool) -> bool:
    if not (tracing.is_spec(a) and tracing.is_spec(b)):
        return _constants.compatible(a, b)
    a, b = InputSpec.from_tensor(a), InputSpec.from_tensor(b)
    sizes = zip(a.shape, b.shape, strict=False)
    return (
        tracing.canonical(a.dtype) == tracing.canonical(b.dtype)
        and len(a.shape) == len(b.shape)
        and all(
            m == n or -1 in (m, n) or isinstance(m, str) or isinstance(n, str) for m, n in sizes
        )
        and not (by_name and a.name and b.name and a.name != b.name)
    )


def reconcile(full: list[Any], given: list[Any]) -> tuple[list[Any], list[int] | None]:
    """Checks the spec of `save` against that of `to_static`.

    Returns:
        `full`, with any names that `given` has for its inputs, and the positions of the inputs in
        `given`, or None if it has them all.
    """
    (entries, treedef), (wanted, _) = tracing.flatten_specs(full), tracing.flatten_specs(given)
    shorter = len(wanted) < len(entries)
    inputs = [i for i, entry in enumerate(entries) if tracing.is_spec(entry)]
    remaining, kept = iter(range(len(entries))), []
    for entry in wanted:
        i = next((i for i in remaining if _agree(entries[i], entry, by_name=shorter)), None)
        if i is None:
            raise ValueError(
                f"input_spec {given} does not fit the spec given to to_static, {full}: nothing "
                f"there matches {entry!r} in order. Leave input_spec out, or only omit entries."
            )
        if i in inputs:
            kept.append(inputs.index(i))
            if getattr(entry, "name", None):
                entries[i] = InputSpec.from_tensor(entries[i], entry.name)
    return treedef.unflatten(entries), kept if len(kept) < len(inputs) else None


def _positions(choices: Any, variables: Sequence[Variable], option: str) -> list[int]:
    if not isinstance(choices, list | tuple):
        raise TypeError(f"{option} must be a list, such as [{choices!r}].")
    names = [variable.name for variable in variables]
    positions = []
    for choice in choices:
        key = getattr(choice, "name", choice)
        if isinstance(key, str) and key in names:
            positions.append(names.index(key))
        elif isinstance(key, int) and not isinstance(key, bool) and 0 <= key < len(names):
            positions.append(key)
        else:
            raise ValueError(
                f"{option} has {choice!r}, but must hold names from {names} or their positions."
            )
    return positions


def output_positions(choices: Any, outputs: Sequence[Variable], option: str) -> list[int]:
    """Returns the positions of outputs that were chosen by name or position, or of all for None."""
    positions = _positions(
        list(range(len(outputs))) if choices is None else choices, outputs, option
    )
    if choices is not None and (not positions or len(set(positions)) < len(positions)):
        raise ValueError(f"{option} must name at least one output, and each once: it is {choices}.")
    return positions


def _sizes(jaxpr: Any) -> Iterator[Any]:
    """Yields all that a jaxpr uses as a size, among other things."""
    for eqn in jaxpr.eqns:
        yield from jax.tree.leaves(list(eqn.params.values()))
        for var in eqn.outvars:
            yield from getattr(var.aval, "shape", ())
    for inner in subjaxprs(jaxpr):
        yield from _sizes(inner)


def _sized_by(inputs: Sequence[Variable], kept: Sequence[int]) -> set[str]:
    return set(symbols(size for i in kept for size in inputs[i].dims))


def _carriers(signature: Signature, kept: list[int], needed: set[str]) -> list[int]:
    """Returns further inputs without which some dynamic size could not be known or checked."""
    added: list[int] = []
    while True:
        known = _sized_by(signature.inputs, kept + added)
        for constraint in signature.constraints:
            if known.intersection(symbols([constraint])):
                needed.update(symbols([constraint]))
        if needed <= known:
            return added
        name = min(needed - known)
        added.append(next(i for i, v in enumerate(signature.inputs) if name in symbols(v.dims)))


def _result_layout(signature: Signature, outputs: list[int]) -> trees.Layout:
    if outputs == list(range(signature.results)):
        return signature.result
    if len(outputs) > 1 and signature.result["kind"] not in ("list", "tuple"):
        return trees.select(signature.result, outputs)
    return trees.sequence(len(outputs))


def _narrowed(
    traced: tracing.Traced, outputs: list[int], keep: Sequence[bool]
) -> tuple[Any, list[bool]]:
    """Returns the jaxpr of these outputs, and which arguments it takes: those it reads or keeps."""
    wanted = [i in outputs for i in range(len(traced.signature.outputs))]
    live, used = compat.eliminate_dead_code(traced.jaxpr, wanted, keep)

    def program(*args: Any) -> list[Any]:
        results = dict(zip(sorted(outputs), live(*args), strict=True))
        return [results[i] for i in outputs]

    structs = tracing.structs_of(traced.jaxpr.in_avals)
    return jax.make_jaxpr(program)(*itertools.compress(structs, used)), used


def kept_inputs(
    traced: tracing.Traced, outputs: list[int], input_names: Any, offered: list[int] | None
) -> list[int]:
    """Returns the positions of the inputs that were chosen, or else that the outputs need.

    Args:
        traced: The whole model.
        outputs: The positions of the outputs to keep.
        input_names: The inputs to keep, needed or not, or None.
        offered: The positions of the inputs that the spec given to `save` has, or None for all.
    """
    signature, count = traced.signature, len(traced.signature.weights)
    jaxpr, used = _narrowed(traced, outputs, [False] * len(traced.jaxpr.in_avals))
    needed = [i for i in range(len(signature.inputs)) if used[count + i]]
    chosen = offered
    if input_names is not None:
        chosen = _positions(input_names, signature.inputs, "input_names_after_prune")
        chosen = [i for i in chosen if offered is None or i in offered]
    sizes = symbols(str(size) for size in _sizes(jaxpr.jaxpr) if jax.export.is_symbolic_dim(size))
    needed += _carriers(signature, needed + (chosen or []), set(sizes))
    if chosen is not None and (
        lost := [signature.inputs[i].name for i in needed if i not in chosen]
    ):
        raise ValueError(
            f"The outputs {[signature.outputs[i].name for i in outputs]} need the inputs {lost}, "
            "for their values or sizes. Keep those inputs, or drop the outputs that need them."
        )
    return sorted(set(needed if chosen is None else chosen))


def prune(
    traced: tracing.Traced, inputs: Sequence[int], results: list[int], state: Collection[str]
) -> tracing.Traced:
    """Keeps these inputs, results and state, and only the operations and weights that they need."""
    signature = traced.signature
    outputs = [*results, *traced.state_outputs(state)]
    changed = tuple(name for name in signature.state if name in state)
    keep = [weight.name in changed for weight in signature.weights]
    keep += [i in inputs for i in range(len(signature.inputs))]
    jaxpr, used = _narrowed(traced, outputs, keep)

    known = _sized_by(signature.inputs, inputs)
    constraints = tuple(c for c in signature.constraints if known.issuperset(symbols([c])))
    compat.keep_constraints(traced.scope, constraints)
    arguments = ((name, trees.select(layout, inputs)) for name, layout in signature.arguments)
    signature = dataclasses.replace(
        signature,
        weights=tuple(itertools.compress(signature.weights, used)),
        inputs=tuple(signature.inputs[i] for i in inputs),
        outputs=tuple(signature.outputs[i] for i in outputs),
        arguments=tuple((name, layout) for name, layout in arguments if layout is not None),
        result=_result_layout(signature, results),
        constraints=constraints,
        state=changed,
        branches=tuple(branch for branch in signature.branches if branch[0] in constraints),
    )
    return tracing.Traced(jaxpr, signature, traced.scope)
