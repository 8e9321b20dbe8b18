"""`load`: turns a bundle into a model that can be called."""

import contextlib
import dataclasses
import os
import pathlib
from collections.abc import Mapping
from typing import Any

from jaxdist.export import _weights
from jaxdist.program import (
    InputSpec,
    Program,
    Signature,
    as_program,
    bundle_program,
    bundles,
    check_signature,
    difference,
    mlir,
    trees,
)


class LoadedModel:
    """A bundle's program and weights. `load` makes one.

    A call takes the inputs by position or by name, and compiles once for each set of shapes. It
    works inside `jax.jit`, and can be differentiated once.
    """

    def __init__(self, program: Program, variables: Mapping[str, Any]) -> None:
        self._program, self._variables = program, dict(variables)
        self._weights = [mlir.to_physical(variables[weight.name]) for weight in program.weights]

    @property
    def program(self) -> Program:
        """The program that a call runs."""
        return self._program

    @property
    def variables(self) -> dict[str, Any]:
        """A new dict from each weight's name to its array. `apply` runs the model with others."""
        return dict(self._variables)

    @property
    def input_spec(self) -> list[Any]:
        """An entry for each argument of a call: an `InputSpec`, or a list or dict of them."""
        specs = [InputSpec.from_tensor(variable) for variable in self._program.inputs]
        return [trees.builder(layout)(specs) for _, layout in self._program._signature.arguments]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._program._runner(self._weights, args, kwargs)

    def apply(self, variables: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs the model with other weights. To fine-tune it, differentiate this in `variables`."""
        return self._program.apply(variables, *args, **kwargs)

    def eval(self) -> "LoadedModel":
        """Returns this model, which was saved in eval mode."""
        return self

    def __repr__(self) -> str:
        return repr(self._program).replace("Program", "LoadedModel", 1)


def _with_names(program: Program, stored: Signature) -> Program:
    """Gives a program without names the bundle's, if its first arguments are the weights."""
    if program._signature.named or program.platforms:
        return program
    with contextlib.suppress(ValueError):
        check_signature(program._parse(), stored)
        return Program(program._code, stored)
    count = len(stored.weights)
    leading, inputs = program.inputs[:count], program.inputs[count:]
    if len(leading) < count or any(map(difference, leading, map(mlir.physical, stored.weights))):
        return program
    arguments = tuple((variable.name, i) for i, variable in enumerate(inputs))
    signature = dataclasses.replace(
        program._signature, weights=stored.weights, inputs=inputs, arguments=arguments, named=True
    )
    return Program(program._code, signature)


def chosen_program(manifest: bundles.Manifest, program: Any) -> Program:
    """Returns the bundle's own program, or the one given in its place."""
    if program is None:
        return bundle_program(manifest)
    return _with_names(as_program(program), manifest.signature)


def load(
    path: str | os.PathLike[str], *, program: Program | str | os.PathLike[str] | None = None
) -> LoadedModel:
    """Opens a bundle. A program is code: run one only if you trust its source.

    The weights and specs can be read even where this JAX cannot run the program.

    Args:
        path: The folder that `save` wrote.
        program: Another program to run over the bundle's weights, such as its own after an edit.
            It has no gradient.

    Raises:
        FileNotFoundError: There is nothing at `path`.
        ValueError: A file is missing, truncated or altered, the format is newer than this
            jaxdist, or the weights do not fit `program`.
    """
    manifest = bundles.read(pathlib.Path(path))
    chosen = chosen_program(manifest, program)
    before = bundles.member(manifest.directory, bundles.WEIGHTS).stat()
    weights_path = manifest.verified(bundles.WEIGHTS)
    stored = _weights.read_weights(weights_path)
    if not os.path.samestat(before, weights_path.stat()):
        raise ValueError(f"{path} was replaced while it was being read. Load it again.")
    if problems := _weights.mismatches(chosen.weights, stored):
        lines = "".join(f"\n  {name!r}: {problem}" for name, problem in problems.items())
        raise ValueError(f"The weights of {path} do not fit the program:{lines}")
    return LoadedModel(chosen, {v.name: stored[v.name] for v in manifest.signature.weights})
