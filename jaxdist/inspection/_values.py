"""Runs two models on the same feeds, and compares their outputs and weights."""

import dataclasses
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist import tables
from jaxdist.inspection import _differences
from jaxdist.inspection._differences import Comparison, Difference, Tolerance
from jaxdist.inspection._feeds import Feeds, read_feeds
from jaxdist.inspection._pairs import Pair, PairedRun
from jaxdist.inspection._parting import first_difference
from jaxdist.inspection._sides import Arrays, Side, open_sides
from jaxdist.program import is_key

_SHARE, _COARSE_SHARE = 1e-4, 5e-2  # Of an output's largest value, for 32-bit and 16-bit floats.
_STEP, _COARSE_STEP = 2.0**-22, 2.0**-8  # A rounding error or two, for the same.
_MARGIN = 4  # Two models may be this many times as far apart as one is from itself, when nudged.
_NUDGES = 4
_SAME_ROUNDING_SHARE = 1e-5


def _only_in(name: str, first: Any, ok: bool) -> Difference:
    return Difference(None, ok, f"only in the {'first' if name in first else 'second'} model")


def _outputs(a: Arrays, b: Arrays, tolerance: Tolerance | None, share: float) -> dict[str, Any]:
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


def _nudged(
    arrays: Mapping[str, Any], step: float, generator: np.random.Generator, least: float = 0
) -> dict[str, Any]:
    """Moves each float by about `step` times its size, or times `least` if that is more."""

    def moved(x: Any) -> Any:
        if is_key(x.dtype) or not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        x, shares = np.asarray(x), step * generator.standard_normal(x.shape, np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            shifted = x + shares * np.maximum(np.abs(x), least)
        return np.where(np.isfinite(x), shifted, x).astype(x.dtype)

    return {name: moved(x) for name, x in arrays.items()}


def _rounding_errors(pair: Pair, run: PairedRun) -> Iterator[dict[str, float]]:
    """Yields how far each output moves when the floats are moved by about one rounding error."""
    lead, at, generator = pair.lead, pair.sides.index(pair.lead), np.random.default_rng(0)
    # A small input is rounded to the digits of whatever is added to it.
    step, least = (_COARSE_STEP, 0) if pair.coarse else (_STEP, 1)
    names = [name for name in lead.weight_names if lead.is_bundle and name not in run.states[at]]
    for _ in range(_NUDGES):
        weights = _nudged({name: lead.weight(name) for name in names}, step, generator)
        again = lead.run(_nudged(run.feeds[at], step, generator, least), weights | run.states[at])
        pairs = zip(run.outputs[at].items(), again.values(), strict=True)  # Names may differ.
        yield {
            name: _differences.difference(a, b, _differences.exactly).largest or 0
            for (name, a), b in pairs
        }


def _comparable(pair: Pair, run: PairedRun) -> Sequence[Arrays]:
    """Blanks what sound runtimes disagree on at large scales."""
    a, b = (dict(outputs) for outputs in run.outputs)
    if not run.trial or run.trial.scale <= 1:
        return a, b
    for name in (name for name in a.keys() & b.keys() if a[name].shape == b[name].shape):
        # They differ in where an overflow begins, and in the digits that order saturated floats.
        counts = np.isfinite(run.outputs[pair.sides.index(pair.lead)][name])
        counts &= not (pair.domain.picks and a[name].dtype.kind in "biu")
        for outputs in (a, b):
            outputs[name] = np.where(counts, outputs[name], np.zeros((), outputs[name].dtype))
    return a, b


def _judged(
    pair: Pair, run: PairedRun, tolerance: Tolerance | None, failed: Collection[str]
) -> dict[str, Difference]:
    """Passes what rounding explains, which a sound model can magnify without limit."""
    a, b = _comparable(pair, run)
    found = _outputs(a, b, tolerance, _COARSE_SHARE if pair.coarse else _SHARE)
    # With 16 bits, rounding explains so much that one trial must do without that excuse.
    if tolerance or not run.trial or (pair.coarse and run.trial == pair.domain.trials[0]):
        return found
    gaps = {n: d.largest for n, d in found.items() if d.largest and not d.ok and n not in failed}
    for errors in _rounding_errors(pair, run) if gaps else ():
        for name in [name for name, gap in gaps.items() if gap <= _MARGIN * errors[name]]:
            found[name] = Difference(gaps.pop(name), True, found[name].remark)
        if not gaps:
            break
    return found


def _parting(pair: Pair, run: PairedRun) -> tuple[str | None, str]:
    a, b = pair.sides
    share = _COARSE_SHARE if pair.coarse else _SHARE
    if a.is_bundle and b.is_bundle and a.coarse == b.coarse:
        share = _SAME_ROUNDING_SHARE
    try:
        first, second = (
            side.boundaries(*given)
            for side, *given in zip(pair.sides, run.feeds, run.states, strict=True)
        )
    except (NotImplementedError, ValueError, jax.errors.JaxRuntimeError) as error:
        return None, f"The first module that differs cannot be found: {str(error).rstrip('.')}."
    return first_difference(first, second, share)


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
    """Runs two models on the same feeds, and finds how far they are apart and where they part.

    By default weights and integer outputs must be equal. A float output may differ by 1e-4 of its
    largest value, or by 5e-2 of it if a model computes with 16-bit floats.

    Args:
        a: The path of a bundle or an ONNX file.
        b: Likewise. Inputs and outputs are paired by name, or by position if no name is shared.
        feeds: As for `run`. By default, random feeds at two sizes and several scales.
        function: Which function to use, of bundles that have several.
        atol: With `rtol`, replaces the default: each value of `b` must be within
            `atol + rtol * abs(a)` of that of `a`. If only one is given, the other is 0. Random
            feeds then have no large scales.
        rtol: See `atol`.
        batch_size: For random feeds of one size, that of dynamic leading axes.
        sizes: For random feeds of one size, other dynamic sizes by name.
        seed: For random feeds.
        header: As for `run`.

    Raises:
        ValueError: A model cannot be read or run, or the two do not take the same inputs.
    """
    tolerance = _tolerance(atol, rtol)
    pair = Pair(open_sides(a, b, function))
    chosen = pair.sizes(batch_size, sizes, has_feeds=feeds is not None)
    if feeds is None:
        plan = [t for t in pair.domain.trials if tolerance is None or t.scale <= 1]
        runs = pair.trial_runs(plan, chosen, seed)
    else:
        columns = tables.read_columns(a) or tables.read_columns(b)
        runs = iter([pair.run(read_feeds(feeds, pair.interface.inputs, header, columns))])

    outputs: dict[str, Difference] = {}
    failed = None
    for run in runs:
        wrong = [name for name, found in outputs.items() if not found.ok]
        for name, found in _judged(pair, run, tolerance, wrong).items():
            failed = failed or (None if found.ok else run)
            so_far, is_large = outputs.get(name, found), run.trial and run.trial.scale > 1
            counts = so_far.ok and not (found.ok and is_large)
            outputs[name] = _differences.worst([so_far, found]) if counts else so_far
    parting = _parting(pair, failed) if failed else ()
    weights = _weights(pair.sides[0], pair.sides[1], tolerance)
    return Comparison(outputs, weights, tuple(chosen), *parting)
