"""Reads and edits StableHLO modules through MLIR's bindings."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist._compat import export as compat
from jaxdist._compat import mlir_probe
from jaxdist._compat.export import ir
from jaxdist.program._spec import Variable, is_key

SIGNATURE = "jaxdist.signature"  # A module attribute, so that it survives text and bytecode.
GRADIENT = "jaxdist.gradient"  # The bytecode of the VJP. Only a bundle's program has it.

_MAX_LOCATIONS = 256  # Locations share their parts, so a small file can spell an endless one.
_DTYPES = {
    "i1": "bool",
    "bf16": "bfloat16",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (2, 4, 8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (2, 4, 8, 16, 32, 64)},
    **{f"f8{name}": f"float8_{name.lower()}" for name in ("E3M4", "E4M3", "E4M3FN", "E4M3FNUZ")},
    **{f"f8{name}": f"float8_{name.lower()}" for name in ("E4M3B11FNUZ", "E5M2", "E5M2FNUZ")},
    "f8E8M0FNU": "float8_e8m0fnu",
    "f4E2M1FN": "float4_e2m1fn",
}


def shape_and_dtype(mlir_type: Any) -> tuple[tuple[int, ...], np.dtype]:
    """Returns -1 for a dynamic size, and the dtype `object` for what NumPy cannot hold."""
    if not isinstance(mlir_type, ir.RankedTensorType):
        return (), np.dtype(object)
    shape = tuple(max(size, -1) for size in mlir_type.shape)
    return shape, np.dtype(_DTYPES.get(str(mlir_type.element_type), "object"))


@functools.cache
def _key_data(dtype: Any) -> Any:
    return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), dtype))


def physical(variable: Variable) -> Variable:
    """Returns a variable as StableHLO sees it, where a PRNG key is its integer data."""
    if not is_key(variable.dtype):
        return variable
    data = _key_data(variable.dtype)
    shape, dims = variable.shape + data.shape, variable.dims + data.shape
    return Variable(variable.name, shape, data.dtype, variable.persistable, dims)


def to_physical(value: Any) -> Any:
    return jax.random.key_data(value) if is_key(value.dtype) else value


def from_physical(dtype: Any, value: Any) -> Any:
    if not is_key(dtype):
        return value
    return jax.random.wrap_key_data(jnp.asarray(value), impl=compat.key_impl_name(dtype))


def body(function: Any) -> Any:
    return function.regions[0].blocks[0]


def main_block(module: Any) -> Any:
    return body(mlir_probe.functions(module)["main"])


def returned(block: Any) -> list[Any]:
    return list(block.operations[len(block.operations) - 1].operands)


def walk(op: Any) -> Iterator[Any]:
    """Yields every operation inside `op`, each after those that it contains."""
    for region in op.regions:
        for block in region.blocks:
            for child in list(block.operations):
                yield from walk(child.operation)
                yield child.operation


def location_names(location: Any) -> Iterator[str]:
    """Yields the names in a location, such as `jit(f)/Dense_0/dot_general`, callers first."""
    pending = [location]
    for _ in range(_MAX_LOCATIONS):
        if not pending:
            return
        location = pending.pop()
        if isinstance(location, ir.NameLoc):
            if location.name_str.endswith(":"):  # JAX wraps it in the primitive's, as `add:`.
                pending.append(location.child_loc)
            else:
                yield location.name_str
        elif isinstance(location, ir.CallSiteLoc):
            pending += [location.callee, location.caller]
        elif isinstance(location, ir.FusedLoc):
            pending += location.locations[-1:]


def to_attribute(data: Any) -> Any:
    """Returns dicts, lists, strings and ints as an attribute, which reads well in the text form."""
    if isinstance(data, dict):
        return ir.DictAttr.get({key: to_attribute(value) for key, value in data.items()})
    if isinstance(data, list):
        return ir.ArrayAttr.get([to_attribute(item) for item in data])
    if isinstance(data, str):
        return ir.StringAttr.get(data)
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), data)


def from_attribute(attribute: Any) -> Any:
    if isinstance(attribute, ir.DictAttr):
        return {item.name: from_attribute(item.attr) for item in attribute}
    if isinstance(attribute, ir.ArrayAttr):
        return [from_attribute(item) for item in attribute]
    return attribute.value


def module_attribute(module: Any, name: str, default: Any = None) -> Any:
    attributes = module.operation.attributes
    return from_attribute(attributes[name]) if name in attributes else default


def _unshard(attributes: Any) -> Any:
    return ir.DictAttr.get({a.name: a.attr for a in attributes if a.name != "sdy.sharding"})


def remove_shardings(module: Any) -> None:
    """Makes a module run on one device, by removing the hints that spread it over several."""
    for op in walk(module.operation):
        if op.name == "sdy.manual_computation":
            raise ValueError(
                "The model calls shard_map, which ties it to a number of devices. Save a version "
                "that runs on one; a loaded model can be called on sharded inputs."
            )
        if op.name in ("sdy.sharding_constraint", "sdy.reshard"):
            op.results[0].replace_all_uses_with(op.operands[0])
        if op.name in ("sdy.sharding_constraint", "sdy.reshard", "sdy.mesh"):
            op.erase()
            continue
        if "sdy.sharding" in op.attributes:
            del op.attributes["sdy.sharding"]
        if op.name == "func.func":
            for key in ("arg_attrs", "res_attrs"):
                if key in op.attributes:
                    op.attributes[key] = ir.ArrayAttr.get([_unshard(a) for a in op.attributes[key]])
    one = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 1)
    module.operation.attributes["mhlo.num_partitions"] = one


def add_main(module: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
    """Adds an empty function `main` of these types, and returns its block."""
    attributes = {
        "sym_name": ir.StringAttr.get("main"),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(list(inputs), list(outputs))),
    }
    function = ir.Operation.create(
        "func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body)
    )
    return function.regions[0].blocks.append(*inputs)


def specialize(code: bytes, shapes: Sequence[Sequence[int]], platform_index: int | None) -> Any:
    """Returns the module for arguments of these shapes on one platform, with no dynamic size."""
    module = compat.parse(code)
    with module.context, ir.Location.unknown():
        general = mlir_probe.functions(module)["main"]
        ir.SymbolTable.set_symbol_name(general, "_jaxdist_general_main")
        general.attributes["sym_visibility"] = ir.StringAttr.get("private")
        types = [argument.type for argument in body(general).arguments]
        results = [value.type for value in returned(body(general))]
        dynamic = types if platform_index is None else types[1:]
        static = [
            ir.RankedTensorType.get(list(shape), t.element_type)
            for shape, t in zip(shapes, dynamic, strict=True)
        ]
        block = add_main(module, static, results)
        with ir.InsertionPoint(block):
            operands = [
                ir.Operation.create("stablehlo.convert", [t], [argument]).result
                for argument, t in zip(block.arguments, dynamic, strict=True)
            ]
            if platform_index is not None:
                index = ir.IntegerAttr.get(types[0].element_type, platform_index)
                value = {"value": ir.DenseElementsAttr.get_splat(types[0], index)}
                constant = ir.Operation.create("stablehlo.constant", types[:1], attributes=value)
                operands.insert(0, constant.result)
            callee = {"callee": ir.FlatSymbolRefAttr.get("_jaxdist_general_main")}
            call = ir.Operation.create("func.call", results, operands, callee)
            ir.Operation.create("func.return", [], list(call.results))
        try:
            return compat.refine_shapes(module)
        except jax.errors.JaxRuntimeError as error:
            raise ValueError(f"The program does not take the shapes {shapes}: {error}") from None
