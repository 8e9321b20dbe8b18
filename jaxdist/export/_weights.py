"""Stores named arrays in a safetensors file, and compares them with a program's weights."""

import json
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import safetensors

from jaxdist.program import (
    DAMAGE,
    Variable,
    as_dtype,
    conform,
    difference,
    dtype_name,
    is_key,
    mlir,
    precision,
)

# safetensors' names. Other dtypes do not survive its NumPy interface, so their bytes are stored.
_NATIVE = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_RESERVED = "__metadata__"  # safetensors keeps its own notes under this key.


def require_local(arrays: Mapping[str, Any]) -> None:
    """Raises unless this process can read the whole of each array."""
    for name, value in arrays.items():
        if isinstance(value, jax.core.Tracer):
            raise ValueError(f"Weight {name!r} has no value. Save real arrays, outside of jit.")
        if isinstance(value, jax.Array) and not (
            value.is_fully_addressable or value.is_fully_replicated
        ):
            raise ValueError(
                f"Weight {name!r} is split over several processes, and save runs on one. Call "
                "trainer.model(state, gather=True) on every process, and save its result on one."
            )


def _on_host(value: Any) -> np.ndarray:
    """Returns the values, but not by `np.asarray(value)`, whose copy `value` would keep alive."""
    if not isinstance(value, jax.Array):
        return np.asarray(value)

    def read(shard: Any) -> np.ndarray:
        in_host_memory = shard.device.platform == "cpu"
        return np.asarray(jax.device_put(shard.data, shard.device, may_alias=in_host_memory))

    shards = list({str(shard.index): shard for shard in value.addressable_shards}.values())
    if len(shards) == 1:
        return read(shards[0])
    whole = np.empty(value.shape, value.dtype)
    for shard in shards:
        whole[shard.index] = read(shard)
    return whole


def _header(stored: Mapping[str, Variable], aliases: Mapping[str, str]) -> bytes:
    dtypes = {key: dtype_name(variable.dtype) for key, variable in stored.items()}
    others = {key: dtype for key, dtype in dtypes.items() if dtype not in _NATIVE}
    entries: dict[str, Any] = {
        _RESERVED: {"jaxdist": json.dumps({"dtypes": others, "aliases": aliases})}
    }
    end = 0
    for key, variable in zip(stored, map(mlir.physical, stored.values()), strict=True):
        dtype, start, end = variable.dtype, end, end + (variable.nbytes or 0)
        entries[key] = {
            "dtype": _NATIVE.get(dtype.name, "U8"),
            "shape": variable.shape if dtype.name in _NATIVE else (*variable.shape, dtype.itemsize),
            "data_offsets": [start, end],
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def write(path: pathlib.Path, weights: Sequence[Variable], arrays: Mapping[str, Any]) -> None:
    """Writes `weights` one at a time, which safetensors' own writer cannot.

    An array that has several names is stored under the first.
    """
    stored: dict[str, Variable] = {}
    aliases = {}
    stored_as: dict[int, str] = {}
    spare = _RESERVED + "_"
    while spare in arrays:
        spare += "_"
    # The widest dtypes come first, so that each array is aligned.
    for variable in sorted(weights, key=lambda v: -mlir.physical(v).dtype.itemsize):
        name, value = variable.name, arrays[variable.name]
        if isinstance(value, jax.ShapeDtypeStruct):
            raise ValueError(f"Weight {name!r} has no value. Save real arrays, outside of jit.")
        key = stored_as.setdefault(id(value), spare if name == _RESERVED else name)
        stored.setdefault(key, variable)
        if key != name:
            aliases[name] = key
    with path.open("wb") as file:
        file.write(_header(stored, aliases))
        for variable in stored.values():
            value = mlir.to_physical(conform(variable, arrays[variable.name]))
            file.write(_on_host(value).ravel().view(np.uint8).data)


def _arrays(path: pathlib.Path) -> dict[str, Any]:
    arrays = {}
    # Reading by `pread` keeps the file's pages out of this process's memory.
    with safetensors.safe_open(path, "numpy", backend="pread") as file:
        notes = json.loads((file.metadata() or {}).get("jaxdist", "{}"))
        dtypes, aliases = notes.get("dtypes", {}), notes.get("aliases", {})
        for key in file.keys():  # noqa: SIM118 (it is not a dict)
            array = file.get_tensor(key)
            dtype = as_dtype(dtypes[key]) if key in dtypes else array.dtype
            if key in dtypes and not is_key(dtype):
                array = array.view(dtype)[..., 0]
            with precision([Variable(key, (), dtype)])():
                arrays[key] = mlir.from_physical(dtype, jax.device_put(array).block_until_ready())
    return arrays | {alias: arrays[key] for alias, key in aliases.items() if key in arrays}


def read_weights(path: pathlib.Path) -> dict[str, Any]:
    try:
        with jax.ensure_compile_time_eval():
            return _arrays(path)
    except (safetensors.SafetensorError, ValueError, *DAMAGE) as error:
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
