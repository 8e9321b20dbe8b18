"""Stores named arrays in a safetensors file, and compares them with a program's weights."""

import json
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jaxdist.program import (
    Variable,
    as_dtype,
    conform,
    difference,
    dtype_name,
    is_key,
    mlir,
    precision,
)

# Other dtypes do not survive safetensors' NumPy interface, so their bytes are stored instead.
_NATIVE = frozenset(
    {"bool", "bfloat16", "complex64", "float16", "float32", "float64"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)


def write(path: pathlib.Path, weights: Sequence[Variable], arrays: Mapping[str, Any]) -> None:
    """Writes each of `weights`. An array that has several names is stored under the first."""
    tensors, dtypes, aliases = {}, {}, {}
    first_names: dict[int, str] = {}
    for variable in weights:
        name, value = variable.name, arrays[variable.name]
        if isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise ValueError(f"Weight {name!r} has no value. Save real arrays, outside of jit.")
        if first_names.setdefault(id(value), name) != name:
            aliases[name] = first_names[id(value)]
            continue
        # safetensors writes an array's memory as it lies, so a transposed one must be copied.
        array = np.asarray(mlir.to_physical(conform(variable, value)), order="C")
        if dtype_name(variable.dtype) not in _NATIVE:
            dtypes[name] = dtype_name(variable.dtype)
        tensors[name] = array if array.dtype.name in _NATIVE else array[..., None].view(np.uint8)
    # One key, because safetensors writes several in a random order.
    metadata = {"jaxdist": json.dumps({"dtypes": dtypes, "aliases": aliases})}
    try:
        safetensors.numpy.save_file(tensors, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"Cannot write {path.name}: {error}") from None


def _arrays(path: pathlib.Path) -> Iterator[tuple[str, Any]]:
    # Reading by `pread` keeps the file's pages out of this process's memory.
    with safetensors.safe_open(path, "numpy", backend="pread") as file:
        notes = json.loads((file.metadata() or {}).get("jaxdist", "{}"))
        dtypes, aliases = notes.get("dtypes", {}), notes.get("aliases", {})
        for name in file.keys():  # noqa: SIM118 (it is not a dict)
            array = file.get_tensor(name)
            dtype = as_dtype(dtypes[name]) if name in dtypes else array.dtype
            if name in dtypes and not is_key(dtype):
                array = array.view(dtype)[..., 0]
            with precision([Variable(name, (), dtype)])():
                value = mlir.from_physical(dtype, jax.device_put(array).block_until_ready())
            yield name, value
            yield from ((alias, value) for alias, first in aliases.items() if first == name)


def read_weights(path: pathlib.Path) -> dict[str, Any]:
    try:
        with jax.ensure_compile_time_eval():
            return dict(_arrays(path))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or altered: {error}") from None


def mismatches(weights: Sequence[Variable], arrays: Mapping[str, Any]) -> dict[str, str]:
    """Says what is wrong with each of a program's weights that `arrays` does not supply."""
    problems = {}
    for variable in weights:
        if variable.name not in arrays:
            problems[variable.name] = f"the program needs {variable.type}, but it is not stored"
        elif stored := difference(variable, arrays[variable.name]):
            problems[variable.name] = f"the program needs {variable.type}, but {stored} is stored"
    return problems
