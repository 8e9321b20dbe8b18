"""Runs two models on the same feeds, and compares their outputs and weights."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdist import tables
from jaxdist.inspection import _differences
from jaxdist.inspection._differences import Comparison, Difference, Tolerance
from jaxdist.inspection._feeds import Feeds, read_feeds
from jaxdist.inspection._random import choose_sizes, random_feeds
from jaxdist.inspection._sides import Arrays, Side, interface_of, open_sides
from jaxdist.program import Program, Variable, check_shapes, conform, holds, is_key, mlir, symbols

_SHARE, _COARSE_SHARE = 1e-4, 5e-2  # Of an output's largest value, for 32-bit and 16-bit floats.
_TRIALS = ((1, 32), (3, 45))  # The batch size and other sizes. An image must survive its pooling.


def _partners(lead: Side, other: Side) -> list[Variable]:
    """Returns the input of `other` for each of `lead`: by name, or else by position."""
    ours, theirs = lead.interface.inputs, other.interface.inputs
    by_name = {variable.name: variable for variable in theirs}
    names = [variable.name for variable in ours]
    if by_name.keys() == set(names):
        return [by_name[name] for name in names]
    if len(ours) == len(theirs) and by_name.keys().isdisjoint(names):
        return list(theirs)
    raise ValueError(
        f"{lead.path} takes the inputs {names}, but {other.path} takes {list(by_name)}, so they "
        "cannot be given the same feeds. Compare models with the same inputs."
    )


def _common_interface(lead: Side, other: Side) -> Program:
    """Returns the inputs of `lead`, with the fixed sizes and the constraints of both sides."""
    inputs, constraints = lead.interface.inputs, list(lead.interface.constraints)
    fixed: dict[Any, int] = {}
    for ours, theirs in zip(inputs, _partners(lead, other), strict=True):
        for size, their_size in zip(ours.dims, theirs.dims, strict=False):
            if isinstance(size, str) and isinstance(their_size, int):
                fixed[size] = their_size
    names = set(symbols(size for variable in inputs for size in variable.dims))
    constraints += [rule for rule in other.interface.constraints if names >= set(symbols([rule]))]
    constraints += [f"{size} {sign} {n}" for size, n in fixed.items() for sign in (">=", "<=")]
    return interface_of(inputs, list(dict.fromkeys(constraints)))


def _trial_sizes(program: Program) -> list[dict[str, int]]:
    """Returns two sets of sizes that are allowed, and that differ wherever the constraints let."""
    leading = symbols(size for variable in program.inputs for size in variable.dims[:1])
    least = choose_sizes(program, None, None)
    trials: list[dict[str, int]] = []
    for batch_size, length in _TRIALS:
        sizes = least.copy()
        for i, name in enumerate(sizes):
            wanted = batch_size if name in leading else length + i  # Unequal, to show a mix-up.
            nearest = sorted(range(1, sizes[name] + 2 * length), key=lambda n: abs(n - wanted))
            taken = [trial[name] for trial in trials]
            for size in (*(n for n in nearest if n not in taken), sizes[name]):
                sizes[name] = size
                if all(holds(rule, sizes) for rule in program.constraints):
                    break
        trials.append(sizes)
    return trials


def _given_to(side: Side, variables: Sequence[Variable], values: Sequence[Any]) -> Arrays:
    """Runs a side on feeds that were made for the other, whose floats or integers may be wider."""
    feeds = {}
    for variable, value in zip(variables, values, strict=True):
        if not is_key(variable.dtype) and value.dtype != variable.dtype:
            value = np.asarray(mlir.to_physical(value))
            for kind, widest in ((jnp.floating, np.float64), (jnp.integer, np.int64)):
                value = value.astype(widest) if jnp.issubdtype(value.dtype, kind) else value
        feeds[variable.name] = value
    try:
        feeds = {variable.name: conform(variable, feeds[variable.name]) for variable in variables}
        check_shapes(variables, [x.shape for x in feeds.values()], side.interface.constraints)
    except ValueError as error:
        raise ValueError(f"{side.path} does not take the feeds. {error}") from None
    return side.run(feeds)


def _only_in(name: str, first: Any, ok: bool) -> Difference:
    return Difference(None, ok, f"only in the {'first' if name in first else 'second'} model")


def _outputs(a: Arrays, b: Arrays, tolerance: Tolerance | None, share: float) -> dict[str, Any]:
    if len(a) == len(b) and a.keys().isdisjoint(b):
        b = dict(zip(a, b.values(), strict=True))
    found = {name: _only_in(name, a, ok=False) for name in a | b}
    for name in a.keys() & b.keys():
        allowed = tolerance or _differences.share_of_largest(share, a[name], b[name])
        found[name] = _differences.difference(a[name], b[name], allowed)
    return found


def _weight(a: np.ndarray, b: np.ndarray, tolerance: Tolerance | None) -> Difference:
    """By default a weight must be equal, or be the other one rounded to a narrower float."""
    found = _differences.difference(a, b, tolerance or _differences.exactly)
    if found.ok or tolerance or not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (a, b)):
        return found
    narrow, wide = sorted((a, b), key=lambda x: x.dtype.itemsize)
    rounded = _differences.difference(narrow, wide.astype(narrow.dtype), _differences.exactly)
    return dataclasses.replace(found, ok=rounded.ok)


def _weights(a: Side, b: Side, tolerance: Tolerance | None) -> dict[str, Difference]:
    """Other tools rename weights, so one that an ONNX file lacks or adds is no fault."""
    first, second = set(a.weight_names), set(b.weight_names)
    return {
        name: _weight(a.weight(name), b.weight(name), tolerance)
        if name in first and name in second
        else _only_in(name, first, ok=name in first or not (a.is_bundle and b.is_bundle))
        for name in dict.fromkeys([*a.weight_names, *b.weight_names])
    }


def _tolerance(atol: float | None, rtol: float | None) -> Tolerance | None:
    for name, value in (("atol", atol), ("rtol", rtol)):
        if value is not None and not value >= 0:
            raise ValueError(f"{name} must be 0 or more, not {value}.")
    return None if atol is rtol is None else _differences.as_numpy(atol or 0, rtol or 0)


def compare_values(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    feeds: Feeds | None = None,
    *,
    function: str | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    batch_size: int | None = None,
    sizes: Mapping[str, int] | None = None,
    seed: int = 0,
    header: bool | None = None,
) -> Comparison:
    """Runs two models on the same feeds, and finds how far each output and weight is apart.

    By default weights and integer outputs must be equal. A float output may differ by 1e-4 of its
    largest value, or by 5e-2 of it if a model computes with 16-bit floats.

    Args:
        a: The path of a bundle or an ONNX file.
        b: Likewise. Inputs and outputs are paired by name, or by position if no name is shared.
        feeds: As for `run`. By default, random feeds at two sizes.
        function: Which function to use, of bundles that have several.
        atol: With `rtol`, replaces the default: each value of `b` must be within
            `atol + rtol * abs(a)` of that of `a`. If only one is given, the other is 0.
        rtol: See `atol`.
        batch_size: For one run on random feeds, the size of dynamic leading axes.
        sizes: For one run on random feeds, other dynamic sizes by name.
        seed: For random feeds.
        header: As for `run`.

    Raises:
        ValueError: A model cannot be read or run, or the two do not take the same inputs.
    """
    tolerance = _tolerance(atol, rtol)
    first, second = open_sides(a, b, function)
    lead, other = (second, first) if second.is_bundle and not first.is_bundle else (first, second)
    interface, is_sized = _common_interface(lead, other), batch_size is not None or bool(sizes)
    runs: Sequence[Any]
    if feeds is None:
        trials = (
            [choose_sizes(interface, batch_size, sizes)] if is_sized else _trial_sizes(interface)
        )
        runs = [random_feeds(interface, sizes=s, seed=seed + i) for i, s in enumerate(trials)]
    elif is_sized:
        raise ValueError("Sizes are for random feeds only: a feed that is given is used whole.")
    else:
        trials, runs = [], [feeds]

    share, found = _COARSE_SHARE if first.coarse or second.coarse else _SHARE, []
    columns = tables.read_columns(a) or tables.read_columns(b)
    for run in runs:
        inputs = read_feeds(run, interface.inputs, header, columns)
        results = (_given_to(side, _partners(lead, side), inputs) for side in (first, second))
        found.append(_outputs(next(results), next(results), tolerance, share))
    outputs = {name: _differences.worst(each[name] for each in found) for name in found[0]}
    return Comparison(outputs, _weights(first, second, tolerance), tuple(trials))
