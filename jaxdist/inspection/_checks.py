"""Checks weights: one program's against another's, and a bundle's against its program."""

import dataclasses
import os
import pathlib
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdist.export import chosen_program, mismatches, read_weights
from jaxdist.program import Source, as_program, bundles, counted, difference, printable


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


def compare(train: Source, pruned: Source) -> Report:
    """Checks that each weight of `pruned` is in `train` with the same shape and dtype.

    Values and operations are not compared. To draw the result, give `draw` the report's problems
    as its `marks`.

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
    trained = {weight.name: weight for weight in as_program(train).weights}
    program = as_program(pruned)
    if not program._signature.named:
        raise ValueError(
            "The pruned program has no names, so nothing says which of its inputs are weights. "
            "Use a bundle, or a file that jaxdist wrote from one."
        )
    problems = {}
    for weight in program.weights:
        there = difference(weight, trained[weight.name]) if weight.name in trained else "missing"
        if there:
            problems[weight.name] = (
                f"{weight.type} in the pruned program, but {there} in the training program"
            )
    return Report(len(program.weights), problems)


def non_finite(array: Any) -> str:
    """Returns the counts of NaNs and infinities in words, or '' if there are none."""
    if not jnp.issubdtype(array.dtype, jnp.inexact) or np.isfinite(np.asarray(array)).all():
        return ""
    array = np.asarray(array)
    counts = (np.isnan(array).sum(), "NaN"), (np.isinf(array).sum(), "infinite")
    found = " and ".join(f"{count:,} {kind}" for count, kind in counts if count)
    return f"{found} of {counted(array.size, 'value')}"


def check(bundle: str | os.PathLike[str], *, program: Source | None = None) -> Report:
    """Checks a bundle's weights against its program's shapes and dtypes, and for NaN or infinity.

    Args:
        bundle: The folder that `save` wrote. A weights file that was altered is reported, and
            still checked.
        program: Another program to check them against.

    Raises:
        ValueError: A file cannot be read at all.
    """
    manifest = bundles.read(pathlib.Path(bundle))
    weights = chosen_program(manifest, program).weights
    stored = read_weights(bundles.member(manifest.directory, bundles.WEIGHTS))
    problems = mismatches(weights, stored)
    for name, array in stored.items():
        if found := non_finite(array):
            problems[name] = "; ".join(filter(None, (problems.get(name), found)))
    if not manifest.intact(bundles.WEIGHTS):
        problems[bundles.WEIGHTS] = f"altered: its checksum is not that in {bundles.MANIFEST}"
    return Report(len(stored.keys() | {weight.name for weight in weights}), problems)
