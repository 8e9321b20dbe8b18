"""`load`: turns a bundle into a model that can be called."""

import contextlib
import dataclasses
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxdist.export import _weights
from jaxdist.export._loaded import LoadedModel, donated_inputs
from jaxdist.export._variables import Variables, parameters_of_format_1
from jaxdist.program import (
    Program,
    Signature,
    as_program,
    bundle_program,
    bundles,
    check_signature,
    difference,
    mlir,
)


def _with_names(program: Program, stored: Signature) -> Program:
    """Gives a program without names the bundle's, if its first arguments are the weights."""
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


def chosen_programs(
    manifest: bundles.BundleManifest, program: Any, function: str | None
) -> dict[str, Program]:
    """Returns the bundle's programs by name: all, the chosen one, or one given in their place."""
    names = list(manifest.functions) if function is None else [manifest.choose(function)]
    if program is None:
        return {name: bundle_program(manifest, name) for name in names}
    other = as_program(program)
    if not (other._signature.named or other.platforms):
        other = _with_names(other, manifest.functions[manifest.choose(function)].signature)
    return {function or bundles.CALL: other}


def _variables(manifest: bundles.BundleManifest, stored: Mapping[str, Any]) -> Variables:
    arrays = {weight.name: stored[weight.name] for weight in manifest.weights}
    if manifest.parameters is not None:
        return Variables(arrays, manifest.parameters)
    # The operations of an NNX submodule carry the scope `module(path)`.
    nnx_layers = b"module(" in bundles.member(manifest.directory, bundles.PROGRAM).read_bytes()
    return Variables(arrays, *parameters_of_format_1(manifest.weights, nnx_layers))


def _check_donation(donate: Sequence[str], programs: Collection[Program]) -> None:
    if not isinstance(donate, list | tuple):
        raise TypeError(f"donate must be a list, such as [{donate!r}].")
    for name in donate:
        if not any(donated_inputs(program, [name]) for program in programs):
            known = {name: None for p in programs for name, _ in p._signature.arguments}
            raise ValueError(f"donate has {name!r}, but the model's inputs are {list(known)}.")


def load(
    path: str | os.PathLike[str],
    *,
    program: Program | str | os.PathLike[str] | None = None,
    function: str | None = None,
    donate: Sequence[str] = (),
) -> LoadedModel:
    """Opens a bundle. A program is code: run one only if you trust its source.

    The weights and specs can be read even where this JAX cannot run the program.

    Args:
        path: The folder that `save` wrote.
        program: Another program to run over the bundle's weights, such as its own after an edit.
            It has no gradient.
        function: The one function to load, which a plain call then runs. By default, all.
        donate: Names of inputs or arguments whose memory the outputs reuse, such as a cache that
            is passed in and returned. A call deletes the JAX arrays given for them.

    Raises:
        FileNotFoundError: There is nothing at `path`.
        ValueError: A file is missing, truncated or altered, the format is newer than this
            jaxdist, or the weights do not fit `program`.
    """

    def read(manifest: bundles.BundleManifest) -> LoadedModel:
        programs = chosen_programs(manifest, program, function)
        _check_donation(donate, programs.values())
        stored = _weights.read_weights(manifest.verified(bundles.WEIGHTS))
        needed = [*manifest.weights, *(v for each in programs.values() for v in each.weights)]
        if problems := _weights.mismatches(needed, stored):
            lines = "".join(f"\n  {name!r}: {problem}" for name, problem in problems.items())
            raise ValueError(f"The weights of {path} do not fit the program:{lines}")
        return LoadedModel(programs, _variables(manifest, stored), donate)

    return bundles.opened(path, read)
