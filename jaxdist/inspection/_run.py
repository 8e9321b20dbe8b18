"""Runs a bundle, a program or an ONNX file on feeds."""

import dataclasses
import functools
import os
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdist import tables
from jaxdist.export import LoadedModel, load, output_positions
from jaxdist.inspection import _origin
from jaxdist.inspection._checks import non_finite
from jaxdist.inspection._feeds import Feeds, read_feeds, write_outputs
from jaxdist.inspection._random import random_feeds
from jaxdist.inspection._sides import interface_of
from jaxdist.program import (
    Program,
    Source,
    Variable,
    as_program,
    bundles,
    check_shapes,
    is_bundle_path,
    is_onnx,
    mlir,
)


@dataclasses.dataclass(frozen=True)
class RunResult:
    """What `run` returns.

    Attributes:
        outputs: Each chosen output as a NumPy array, by name and in order.
        non_finite: Why the first output with a NaN or an infinity has it, or None.
    """

    outputs: dict[str, np.ndarray]
    non_finite: _origin.NonFinite | None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the outputs to an `.npz` file by name, with bfloat16 and its like widened."""
        write_outputs(path, self.outputs)


def _program_and_variables(
    source: Any, program: Source | None, function: str | None
) -> tuple[Program, Any]:
    if isinstance(source, str | os.PathLike) and (program or is_bundle_path(source)):
        if not program:  # Before the weights are read, say if a function must be chosen.
            function = bundles.read(source).choose(function)
        source, program, function = load(source, program=program, function=function), None, None
    if isinstance(source, LoadedModel):
        return as_program(program or source.function(function).program), source.variables
    return as_program(source, function), None


def _inputs(
    source: Any, program: Program, feeds: Feeds | None, header: bool | None, **random: Any
) -> list[Any]:
    if feeds is None:
        feeds = random_feeds(program, **random)
    elif random["batch_size"] is not None or random["sizes"]:
        raise ValueError("Sizes are for random feeds only: a feed that is given is used whole.")
    columns = tables.read_columns(source) if isinstance(source, str | os.PathLike) else {}
    return read_feeds(feeds, program.inputs, header, columns)


def _run_onnx(
    path: Any, function: str | None, outputs: Any, inputs_of: Callable[[Program], list[Any]]
) -> RunResult:
    from jaxdist.export.onnx import Session

    session = Session(pathlib.Path(path))
    if function not in (None, session.function):
        raise ValueError(f"{path} holds one function, which is not {function!r}. Leave that out.")
    names = session.output_names
    positions = output_positions(outputs, [Variable(name, (), object) for name in names], "outputs")
    inputs = inputs_of(interface_of(session.inputs, session.constraints))
    check_shapes(session.inputs, [value.shape for value in inputs], session.constraints)
    results = session.run({v.name: x for v, x in zip(session.inputs, inputs, strict=True)}, {})
    arrays = {names[i]: results[names[i]] for i in positions}
    bad = next((name for name, array in arrays.items() if non_finite(array)), None)
    if bad is None:
        return RunResult(arrays, None)
    message = f"Output {bad!r} is not finite: it has {non_finite(arrays[bad])}. To find the "
    message += "cause, run the bundle that the file was converted from on the same feeds."
    return RunResult(arrays, _origin.NonFinite(bad, message=message))


def run(
    source: Source | LoadedModel,
    feeds: Feeds | None = None,
    *,
    outputs: Sequence[int | str] | None = None,
    program: Source | None = None,
    variables: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    sizes: Mapping[str, int] | None = None,
    seed: int = 0,
    function: str | None = None,
    header: bool | None = None,
) -> RunResult:
    """Runs a model once, and finds the cause of any output that is not finite.

    Args:
        source: A loaded model, a program, or the path of a bundle, program file or ONNX file.
        feeds: An array or a feed file's path for each input, by name or by position, or the path of
            one `.npz` file with all of them. By default, `random_feeds` with `batch_size`,
            `sizes` and `seed`.
        outputs: The outputs to return, by name or position. By default, all.
        program: Another program to run over the bundle's weights.
        variables: The weights, for a program that is not in a bundle.
        batch_size: For random feeds, the size of dynamic leading axes.
        sizes: For random feeds, other dynamic sizes by name.
        seed: For random feeds.
        function: Which function to use, of a bundle that has several.
        header: Whether the first row of each table is a header, as for `read_feed`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxdist import InputSpec
        >>> program = Program.trace(lambda x: 2 * jnp.log(x), InputSpec([None]))
        >>> result = run(program, {"x": [1.0, -1.0]})
        >>> result.outputs, result.non_finite.op
        ({'output': array([ 0., nan], dtype=float32)}, 'log')
    """
    inputs_of = functools.partial(
        _inputs, source, feeds=feeds, header=header, batch_size=batch_size, sizes=sizes, seed=seed
    )
    if is_onnx(source):
        if program is not None or variables is not None:
            raise ValueError(f"{source} is an ONNX file, which has its own program and weights.")
        return _run_onnx(source, function, outputs, inputs_of)
    chosen, stored = _program_and_variables(source, program, function)
    variables = stored if variables is None else variables
    if variables is None and chosen.weights:
        raise ValueError(
            "A program holds no values for its weights. Run it over a bundle's, as in "
            "`jaxdist run BUNDLE --program=FILE`, or pass variables=."
        )
    runner = chosen._runner
    positions = output_positions(outputs, chosen.outputs, "outputs")
    inputs = inputs_of(chosen)
    weights = runner.weights(variables or {})
    results = runner.flat(weights, inputs)
    arrays = {i: np.asarray(mlir.to_physical(results[i])) for i in positions}
    bad = next((i for i in positions if non_finite(arrays[i])), None)
    fault = None if bad is None else _origin.explain(chosen, [*weights, *inputs], bad, arrays[bad])
    return RunResult({chosen.outputs[i].name: array for i, array in arrays.items()}, fault)
