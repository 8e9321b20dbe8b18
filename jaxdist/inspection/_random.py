"""Chooses sizes for a program's dynamic axes, and makes seeded inputs of those sizes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdist.program import (
    Program,
    Source,
    Variable,
    as_program,
    evaluate,
    holds,
    mlir,
    symbols,
    trials,
    type_text,
)

_LENGTH = 8  # Of a dynamic axis other than the batch, where the constraints allow.
_LARGEST_TRIED = 1024
_MAX_ELEMENTS = 2**30


def choose_sizes(
    program: Program, batch_size: int | None, sizes: Mapping[str, int] | None
) -> dict[str, int]:
    """Returns a value for each dynamic size: the one given, or a small one that is allowed."""
    names = symbols(size for variable in program.inputs for size in variable.dims)
    leading = symbols(size for variable in program.inputs for size in variable.dims[:1])
    if unknown := [name for name in sizes or {} if name not in names]:
        raise ValueError(f"There is no dynamic size {unknown[0]!r}. The program's are {names}.")
    fixed = [variable.dims[0] for variable in program.inputs if variable.dims]
    if batch_size is not None and not leading and batch_size not in fixed:
        raise ValueError(f"The batch size cannot be {batch_size}: no leading axis is dynamic.")
    chosen = {} if batch_size is None else dict.fromkeys(leading, batch_size)
    chosen |= sizes or {}
    if small := [name for name, size in chosen.items() if size < 1]:
        raise ValueError(f"The size {small[0]!r} must be at least 1, not {chosen[small[0]]}.")
    for name in [name for name in names if name not in chosen]:
        known = {name, *chosen}
        rules = [c for c in program.constraints if name in symbols([c])]
        rules = [rule for rule in rules if known.issuperset(symbols([rule]))]
        for size in (1 if name in leading else _LENGTH, *range(1, _LARGEST_TRIED + 1)):
            chosen[name] = size
            if all(holds(rule, chosen) for rule in rules):
                break
        else:
            raise ValueError(f"Give a size for {name!r} that meets {rules}, as in --size={name}=N.")
    return {name: chosen[name] for name in names}


def shape_at(variable: Variable, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else evaluate(size, sizes) for size in variable.dims)


def random_feeds(
    source: Source,
    *,
    batch_size: int | None = None,
    sizes: Mapping[str, int] | None = None,
    seed: int = 0,
    function: str | None = None,
) -> dict[str, Any]:
    """Returns a value for each input: floats uniform in [0, 1), and 0 or 1 for other dtypes.

    Args:
        source: A program, or the path of a program file or a bundle.
        batch_size: The size of dynamic leading axes. By default 1, or the least that is allowed.
        sizes: Dynamic sizes by name. An input's one further dynamic axis is 8 by default, but an
            input with several needs them given.
        seed: The same seed gives the same values.
        function: Which function to use, of a bundle that has several.
    """
    program = as_program(source, function)
    chosen = choose_sizes(program, batch_size, sizes)
    for given in program.inputs:
        variable = mlir.physical(given)
        open_sizes = [name for name in symbols(variable.dims[1:]) if name not in (sizes or {})]
        if variable.lod_level > 1 and open_sizes:
            flags = " ".join(f"--size={name}=N" for name in open_sizes)
            raise ValueError(
                f"Input {given.name!r} is {given.type}, with {variable.lod_level} dynamic axes "
                f"after the first. Give their sizes, as in {flags}, or a feed file."
            )
    return trial_feeds(program, chosen, trials.UNIT, np.random.default_rng(seed), {})


def trial_feeds(
    program: Program,
    sizes: Mapping[str, int],
    trial: trials.Trial,
    generator: np.random.Generator,
    tables: Mapping[str, int],
) -> dict[str, Any]:
    feeds = {}
    for given in program.inputs:
        shape = shape_at(mlir.physical(given), sizes)
        if math.prod(shape) > _MAX_ELEMENTS:
            raise ValueError(
                f"Input {given.name!r} would be {type_text(given.dtype, shape)}, and a random "
                f"feed has at most {_MAX_ELEMENTS:,} values."
            )
        feeds[given.name] = trials.draw(given, shape, trial, generator, tables.get(given.name))
    return feeds
