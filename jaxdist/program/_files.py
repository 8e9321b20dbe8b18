"""Reads a program file, whichever tool wrote it: StableHLO text or bytecode, or `jax.export`'s."""

import os
import pathlib
import subprocess
import sys
from typing import Any

import jax

from jaxdist._compat import export as compat
from jaxdist._compat import mlir_probe
from jaxdist.program import _formats, mlir, tracing, trees
from jaxdist.program._signature import DAMAGE, Signature
from jaxdist.program._spec import Variable, type_text

_MAX_BYTES = 2**31
_PARSE_SECONDS = 30.0
_PARSE_BYTES_PER_SECOND = 2**20


def _parse_apart(data: bytes) -> bytes:
    """Returns portable bytecode, from a process that may crash where this one must not."""
    seconds = _PARSE_SECONDS + len(data) / _PARSE_BYTES_PER_SECOND
    try:
        done = subprocess.run(
            [sys.executable, "-P", mlir_probe.__file__],
            input=data,
            capture_output=True,
            timeout=seconds,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"it is damaged: parsing did not end in {seconds:.0f} s") from None
    if done.returncode == mlir_probe.REFUSED:
        if b"!quant." in data:
            raise ValueError(_formats.QUANTIZED)
        lines = done.stdout.decode(errors="replace").replace('"-":', "line ").strip().splitlines()
        raise ValueError(" ".join(line.strip() for line in lines[:2])[:500])
    if done.returncode == 1:
        raise OSError(f"The StableHLO parser did not start: {done.stderr.decode(errors='replace')}")
    if done.returncode:
        raise ValueError(
            f"it is damaged, or nested more than {mlir_probe.MAX_DEPTH} deep (the parser ended "
            f"with status {done.returncode})"
        )
    return done.stdout


def _from_jax_export(data: bytes) -> tuple[bytes, Signature]:
    try:
        exported: Any = jax.export.deserialize(bytearray(data))
    except ImportError:
        raise
    except Exception as error:  # The reader has no error of its own for damaged bytes.
        raise ValueError(
            f"it is not StableHLO text or bytecode, and jax.export cannot read it ({error})"
        ) from None
    code = _parse_apart(bytes(exported.mlir_module_serialized))
    args, kwargs = exported.in_tree.unflatten(tracing.structs_of(exported.in_avals))
    outs = exported.out_tree.unflatten(tracing.structs_of(exported.out_avals))
    names = [*(f"input{i}" for i in range(len(args))), *kwargs]
    with jax.enable_x64(True):
        inputs, arguments = tracing.describe_inputs([*args, *kwargs.values()], names)
    _, outputs, result = tracing.describe_outputs(outs)
    return code, Signature(
        (),
        tuple(inputs),
        outputs,
        arguments,
        result,
        compat.constraints_of(tracing.scope_of(exported.in_avals)),
        tuple(exported.platforms),
        exported.nr_devices,
        tuple(exported.module_kept_var_idx),
        named=False,
    )


def _has_platform_index(module: Any) -> bool:
    attributes = mlir_probe.functions(module)["main"].attributes
    return "arg_attrs" in attributes and any(
        "jax.global_constant" in each for each in attributes["arg_attrs"]
    )


def _inferred_signature(module: Any) -> Signature:
    """Describes a program that has no names: every argument is an input, taken by position."""
    block = mlir.main_block(module)
    inputs = []
    for i, argument in enumerate(list(block.arguments)[_has_platform_index(module) :]):
        shape, dtype = mlir.shape_and_dtype(argument.type)
        dims = tuple(f"input{i}_{axis}" if n == -1 else n for axis, n in enumerate(shape))
        inputs.append(Variable(f"input{i}", shape, dtype, dims=dims))
    types = [mlir.shape_and_dtype(value.type) for value in mlir.returned(block)]
    names = ["output"] if len(types) == 1 else [f"output.{i}" for i in range(len(types))]
    counts = (mlir.module_attribute(module, f"mhlo.num_{n}", 1) for n in ("partitions", "replicas"))
    return Signature(
        (),
        tuple(inputs),
        tuple(Variable(name, *t) for name, t in zip(names, types, strict=True)),
        tuple((variable.name, i) for i, variable in enumerate(inputs)),
        trees.sequence(len(types)),
        devices=max(counts),
        named=False,
    )


def _stored_signature(module: Any) -> Signature:
    try:
        return Signature.from_json(mlir.module_attribute(module, mlir.SIGNATURE))
    except DAMAGE as error:
        raise ValueError(f"its attribute {mlir.SIGNATURE} is damaged ({error!r})") from None


def check_signature(module: Any, signature: Signature) -> None:
    block = mlir.main_block(module)
    arguments = list(block.arguments)[_has_platform_index(module) :]
    fix = f"Make the module's attribute {mlir.SIGNATURE} agree, or delete it"
    for role, variables, values in (
        ("takes", signature.parameters, arguments),
        ("returns", signature.outputs, mlir.returned(block)),
    ):
        if len(variables) != len(values):
            raise ValueError(f"@main {role} {len(values)} values, not {len(variables)}. {fix}")
        for variable, value in zip(map(mlir.physical, variables), values, strict=True):
            shape, dtype = mlir.shape_and_dtype(value.type)
            declared = tuple(size if isinstance(size, int) else -1 for size in variable.shape)
            if (shape, dtype) != (declared, variable.dtype):
                raise ValueError(
                    f"@main {role} {variable.name!r} as {type_text(dtype, shape)}, not "
                    f"{variable.type}. {fix}"
                )


def _read(path: pathlib.Path) -> tuple[bytes, Signature]:
    if found := _formats.foreign(path):
        raise ValueError(found)
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"it is larger than {_MAX_BYTES >> 30} GiB")
    data = path.read_bytes()
    if not data.strip():
        raise ValueError("it is empty")
    signature = None
    if not data.startswith(mlir_probe.BYTECODE_MAGIC) and data[2:4] == b"\0\0":
        code, signature = _from_jax_export(data)  # A flatbuffer starts with a small offset.
    else:
        code = _parse_apart(data)
    module = compat.parse(code)
    if signature is None:
        stored = mlir.SIGNATURE in module.operation.attributes
        signature = _stored_signature(module) if stored else _inferred_signature(module)
    check_signature(module, signature)
    return code, signature


def read(path: pathlib.Path) -> tuple[bytes, Signature]:
    """Returns the program's portable bytecode and its signature."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no program file or bundle at {path}.")
    try:
        return _read(path)
    except ValueError as error:
        raise ValueError(f"Cannot read {path} as a program: {str(error).rstrip('.')}.") from None
