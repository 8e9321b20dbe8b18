"""Runs a bundle as the config of `FleetUtil.check_vars_and_dump` describes."""

import pathlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxdist import export, inspection
from jaxdist.program import Variable, as_dtype, bundles, load_program


def run(config: Any) -> inspection.RunResult:
    if config.save_params_filename not in (None, bundles.WEIGHTS):
        raise ValueError(
            f"save_params_filename is {config.save_params_filename!r}, but a bundle keeps its "
            f"weights in {bundles.WEIGHTS}. Set it to None."
        )
    stored = load_program(pathlib.Path(config.dump_model_dir, config.dump_program_filename))
    model = export.load(config.dump_model_dir, program=stored)
    named, feed = stored._signature.named, config.feed_config

    inputs = _chosen("feeded_vars_names", feed.feeded_vars_names, model.program.inputs, named)
    if len(inputs) != len(model.program.inputs):
        raise ValueError(
            f"feeded_vars_names is {feed.feeded_vars_names}, but must name all of the program's "
            f"inputs: {[variable.name for variable in model.program.inputs]}."
        )
    fetches = config.fetch_config.fetch_vars_names
    outputs = [v.name for v in _chosen("fetch_vars_names", fetches, model.program.outputs, named)]
    for variable, dtype in _paired("feeded_vars_types", feed.feeded_vars_types, inputs):
        _check_type(variable, dtype)
    described = _paired("feeded_vars_dims", feed.feeded_vars_dims, inputs)
    lengths = [pair for variable, dims in described for pair in _lengths(variable, dims)]

    if feed.feeded_vars_filelist is None:
        sizes = _random_sizes(inputs, lengths)
        return inspection.run(model, outputs=outputs, batch_size=config.batch_size, sizes=sizes)
    files = _paired("feeded_vars_filelist", feed.feeded_vars_filelist, inputs)
    feeds = {variable.name: file for variable, file in files}
    return inspection.run(model, feeds, outputs=outputs, header=False)  # Paddle's files have none.


def _chosen(
    setting: str, names: Sequence[str] | None, variables: Sequence[Variable], named: bool
) -> Sequence[Variable]:
    """Looks `names` up. For a program file that has no names, they go by position."""
    known = {variable.name: variable for variable in variables}
    if names is None:
        return variables
    if not named and len(names) == len(variables) and known.keys().isdisjoint(names):
        return variables
    if isinstance(names, str) or not known.keys() >= set(names) or len(set(names)) < len(names):
        raise ValueError(
            f"{setting} is {names!r}, but must be a list of distinct names from {list(known)}."
        )
    return [known[name] for name in names]


def _paired(setting: str, entries: Any, inputs: Sequence[Variable]) -> list[tuple[Variable, Any]]:
    if not isinstance(entries, list | tuple) or len(entries) != len(inputs):
        raise ValueError(
            f"{setting} is {entries!r}, but must be a list with one entry for each of the feeds "
            f"{[variable.name for variable in inputs]}."
        )
    return list(zip(inputs, entries, strict=True))


def _check_type(variable: Variable, configured: Any) -> None:
    dtype = as_dtype(configured)
    if variable.dtype not in (dtype, jax.dtypes.canonicalize_dtype(dtype, True)):
        raise ValueError(
            f"feeded_vars_types has {dtype} for the feed {variable.name!r}, which is "
            f"{variable.type} in the program. Change it to {variable.dtype}."
        )


def _lengths(variable: Variable, configured: Any) -> list[tuple[str, int]]:
    """Checks a sample's shape, and returns the lengths that it gives to dynamic axes.

    A dynamic axis may be given a length, -1 or None. Paddle's shapes leave it out.
    """
    given, sample = np.array(configured, object, ndmin=1).tolist(), variable.dims[1:]
    if given == [size for size in sample if isinstance(size, int)]:
        return []
    pairs = list(zip(sample, given, strict=False))
    if len(given) != len(sample) or any(isinstance(size, int) and size != n for size, n in pairs):
        raise ValueError(
            f"feeded_vars_dims has {configured!r} for the feed {variable.name!r}, which is "
            f"{variable.type} in the program. Give its shape without the first axis."
        )
    return [(size, n) for size, n in pairs if isinstance(size, str) and n not in (-1, None)]


def _random_sizes(inputs: Sequence[Variable], lengths: list[tuple[str, int]]) -> dict[str, int]:
    """Returns the length of each random sequence: the configured one, or else 1."""
    for variable in inputs:
        if variable.lod_level > 1:
            raise ValueError(
                f"The feed {variable.name!r} is {variable.type}, of LoD level "
                f"{variable.lod_level}, and random feeds go up to level 1. List a .npy file for it "
                "in feeded_vars_filelist."
            )
    sizes = dict(lengths)
    for name, length in lengths:
        if length != sizes[name]:
            raise ValueError(
                f"feeded_vars_dims gives the size {name!r} as both {length} and {sizes[name]}. "
                "The program needs one length."
            )
    batch = {size for variable in inputs for size in variable.dims[:1]}
    others = {size for variable in inputs for size in variable.dims[1:]} - batch
    return {size: 1 for size in others if isinstance(size, str) and size.isidentifier()} | sizes
