"""Checks weights: one program's against another's, and a bundle's against its program."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdist.export import chosen_programs, mismatches, read_weights
from jaxdist.program import (
    Program,
    Source,
    Variable,
    as_program,
    bundles,
    counted,
    difference,
    is_bundle_path,
    printable,
)


@dataclasses.dataclass(frozen=True)
class Report:
    """What a check found. It is true if there is no problem, and prints as a list.

    Attributes:
        checked: The number of weights looked at.
        problems: What is wrong, by the name of the weight or file.
    """

    checked: int
    problems: dict[str, str]

    @property
    def ok(self) -> bool:
        """Whether there is no problem."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        found = counted(len(self.problems), "problem") if self.problems else "no problem"
        lines = [f"  {printable(name)}: {problem}" for name, problem in self.problems.items()]
        return "\n".join([f"Checked {counted(self.checked, 'weight')}: {found}.", *lines])


def _weights_of(source: Source, function: str | None = None) -> tuple[Sequence[Variable], bool]:
    """Returns the weights of a program or of a whole bundle, and whether they are known."""
    if function is None and not isinstance(source, Program) and is_bundle_path(source):
        return bundles.read(source).weights, True
    program = as_program(source, function)
    return program.weights, program._signature.named


def compare(train: Source, pruned: Source, *, function: str | None = None) -> Report:
    """Checks that each weight of `pruned` is in `train` with the same shape and dtype.

    Values and operations are not compared. To draw the result, give `draw` the report's problems
    as its `marks`. Of a bundle with several functions, all weights count, unless `function` chooses
    one of `pruned`.

    Raises:
        ValueError: `pruned` came from another tool, so nothing says which inputs are weights.

    Examples:
        >>> from jaxdist import Program
        >>> def sized(n):
        ...     return Program.trace(lambda v: v["w"].sum(), variables={"w": np.ones(n, "f")})
        >>> print(compare(sized(3), sized(4)))
        Checked 1 weight: 1 problem.
          w: float32[4] in the pruned program, but float32[3] in the training program
    """
    trained = {weight.name: weight for weight in _weights_of(train)[0]}
    weights, named = _weights_of(pruned, function)
    if not named:
        raise ValueError(
            "The pruned program has no names, so nothing says which of its inputs are weights. "
            "Use a bundle, or a file that jaxdist wrote from one."
        )
    problems = {}
    for weight in weights:
        there = difference(weight, trained[weight.name]) if weight.name in trained else "missing"
        if there:
            problems[weight.name] = (
                f"{weight.type} in the pruned program, but {there} in the training program"
            )
    return Report(len(weights), problems)


def non_finite(array: Any) -> str:
    """Returns the counts of NaNs and infinities in words, or '' if there are none."""
    if not jnp.issubdtype(array.dtype, jnp.inexact) or np.isfinite(np.asarray(array)).all():
        return ""
    array = np.asarray(array)
    counts = (np.isnan(array).sum(), "NaN"), (np.isinf(array).sum(), "infinite")
    found = " and ".join(f"{count:,} {kind}" for count, kind in counts if count)
    return f"{found} of {counted(array.size, 'value')}"


def check(
    bundle: str | os.PathLike[str], *, program: Source | None = None, function: str | None = None
) -> Report:
    """Checks a bundle's weights against its program's shapes and dtypes, and for NaN or infinity.

    Args:
        bundle: The folder that `save` wrote. A weights file that was altered is reported, and
            still checked.
        program: Another program to check them against.
        function: The one function whose weights to check. By default, those of all.

    Raises:
        ValueError: A file cannot be read at all.
    """
    return bundles.opened(bundle, lambda manifest: _check(manifest, program, function))


def _check(
    manifest: bundles.BundleManifest, program: Source | None, function: str | None
) -> Report:
    programs = chosen_programs(manifest, program, function).values()
    weights = {weight.name: weight for each in programs for weight in each.weights}
    stored = read_weights(bundles.member(manifest.directory, bundles.WEIGHTS))
    problems = mismatches(list(weights.values()), stored)
    names = list(weights) if function else [*weights, *(v.name for v in manifest.weights)]
    for name in dict.fromkeys(names):
        if name in stored and (found := non_finite(stored[name])):
            problems[name] = "; ".join(filter(None, (problems.get(name), found)))
    if not manifest.intact(bundles.WEIGHTS):
        problems[bundles.WEIGHTS] = f"altered: its checksum is not that in {bundles.MANIFEST}"
    return Report(len(set(names)), problems)
