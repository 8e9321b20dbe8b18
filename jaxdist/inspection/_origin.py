"""Finds where a NaN or an infinity comes from, by running a program one operation at a time."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxdist._compat import export as compat
from jaxdist._compat import mlir_probe
from jaxdist._compat.export import ir
from jaxdist._nans import Culprit, Followed, inherited
from jaxdist.inspection._checks import non_finite
from jaxdist.program import BRANCHES, INLINED, TERMINATORS, Place, Program, callee, mlir, op_type


@dataclasses.dataclass(frozen=True)
class NonFinite:
    """Why an output holds a NaN or an infinity. It prints as a sentence or two.

    Attributes:
        output: The output's name.
        op: The type of the first operation that made it so, or '' if none is to blame.
        module: The path of the module that ran that operation or holds the weight, or ''.
        variable: The weight or input that was not finite to begin with, or ''.
        message: All this in words.
    """

    output: str
    op: str = ""
    module: str = ""
    variable: str = ""
    message: str = ""

    def __str__(self) -> str:
        return self.message


class _Interpreter:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._functions = mlir_probe.functions(module)
        self._kernels: dict[Any, Any] = {}
        self._clock = itertools.count()

    def block(self, block: Any, args: Sequence[Followed], env: dict, at: Place) -> list[Followed]:
        env.update(zip(block.arguments, args, strict=False))
        for view in block.operations:
            op = view.operation
            operands = [env[operand] for operand in op.operands]
            if op.name in TERMINATORS:
                return operands
            env.update(zip(op.results, self._op(op, operands, env, at), strict=True))
        return []

    def _op(self, op: Any, operands: list[Followed], env: dict, at: Place) -> list[Followed]:
        if (function := callee(op, self._functions)) is not None:
            return self.block(mlir.body(function), operands, {}, at.of(op))
        if op.name in INLINED:
            return self.block(mlir.body(op), operands, env, at)
        if op.name in ("sdy.sharding_constraint", "stablehlo.optimization_barrier"):
            return operands
        if op.name == "stablehlo.while":
            test, body = (region.blocks[0] for region in op.regions)
            while self.block(test, operands, env, at)[0].array:
                operands = self.block(body, operands, env, at)
            return operands
        if op.name in BRANCHES:
            index, count = int(operands[0].array), len(op.regions)
            index = 1 - index if op.name == "stablehlo.if" else index
            chosen = op.regions[index if 0 <= index < count else count - 1]
            return self.block(chosen.blocks[0], (), env, at)
        if not len(op.results):
            return []
        arrays = map(np.asarray, self._kernel(op)(*(value.array for value in operands)))
        return [Followed(array, self._origin(op, array, operands, at)) for array in arrays]

    def _origin(
        self, op: Any, array: np.ndarray, operands: Sequence[Followed], at: Place
    ) -> Culprit | None:
        if not (found := non_finite(array)):
            return None
        if (origin := inherited(array, operands)) is not None:
            return origin
        kind, here = op_type(op), at.of(op)
        where = f"in module {here.module!r}" if here.module else "outside any module"
        where += " in the backward pass" if here.backward else ""
        words = f"The first operation to make it so is {kind}, {where}, which gave {found}."
        return Culprit(
            next(self._clock), NonFinite("", kind, here.module, "", words), kind == "constant"
        )

    def _kernel(self, op: Any) -> Any:
        """Returns one operation as a compiled function. Like operations share one."""
        ins, outs = [v.type for v in op.operands], [v.type for v in op.results]
        attributes = tuple((name, op.attributes[name]) for name in op.attributes)
        key = op if len(op.regions) else (op.name, attributes, *ins, None, *outs)
        if key not in self._kernels:
            types = [[mlir.shape_and_dtype(t) for t in group] for group in (ins, outs)]
            if any(dtype == np.dtype(object) for group in types for _, dtype in group):
                raise NotImplementedError(f"its operation {op.name} works on more than arrays")
            structs = ([jax.ShapeDtypeStruct(*t) for t in group] for group in types)
            function = compat.as_function(self._alone(op), *structs, platforms=())
            self._kernels[key] = jax.jit(function)
        return self._kernels[key]

    def _alone(self, op: Any) -> bytes:
        with self._module.context, ir.Location.unknown():
            module = ir.Module.create()
            types = [v.type for v in op.operands], [v.type for v in op.results]
            block = mlir.add_main(module, *types)
            with ir.InsertionPoint(block):
                copy = op.clone().operation
                ir.Operation.create("func.return", [], list(copy.results))
            for i, argument in enumerate(block.arguments):
                copy.operands[i] = argument
            for inner in mlir.walk(copy):  # A reducer may use a constant from outside itself.
                for i, operand in enumerate(inner.operands):
                    if isinstance(operand, ir.OpResult) and not _inside(operand.owner, copy):
                        inner.operands[i] = operand.owner.clone(ir.InsertionPoint(inner)).result
            return mlir_probe.serialize(module)


def _inside(op: Any, outer: Any) -> bool:
    op = op.operation
    while op is not None and op != outer:
        op = op.parent
    return op is not None


def _trace_back(program: Program, values: Sequence[Any], position: int) -> Culprit | None:
    if program.num_devices > 1:
        raise NotImplementedError(f"it runs on {program.num_devices} devices; trace it on one")
    args = []
    for variable, value in zip((*program.weights, *program.inputs), values, strict=True):
        array, origin = np.asarray(mlir.to_physical(value)), None
        if found := non_finite(array):
            role = "weight" if variable.persistable else "input"
            words = f"It comes from {role} {variable.name!r}, which has {found}."
            origin = Culprit(-1, NonFinite("", "", variable.module, variable.name, words))
        args.append(Followed(array, origin))
    kept, platforms = program._signature.kept, program.platforms
    args = args if kept is None else [args[i] for i in kept]
    index = platforms.index(jax.export.default_export_platform()) if len(platforms) > 1 else None
    module = mlir.specialize(program._code, [arg.array.shape for arg in args], index)
    with jax.enable_x64(True), np.errstate(all="ignore"):
        return (
            _Interpreter(module).block(mlir.main_block(module), args, {}, Place())[position].culprit
        )


def explain(program: Program, values: Sequence[Any], position: int, output: Any) -> NonFinite:
    """Says why the output at `position` is not finite, given the weights and then the inputs."""
    name = program.outputs[position].name
    try:
        culprit = _trace_back(program, values, position)
        words = "Run one operation at a time it is finite, so XLA's fused arithmetic is the cause."
    except (NotImplementedError, jax.errors.JaxRuntimeError) as error:
        culprit, words = None, f"The program cannot be run one operation at a time: {error}."
    found = culprit.details if culprit else NonFinite(name, message=words)
    message = f"Output {name!r} is not finite: it has {non_finite(output)}. {found.message}"
    return dataclasses.replace(found, output=name, message=message)
