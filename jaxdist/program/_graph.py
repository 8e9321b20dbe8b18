"""Lists a module's operations in order, seeing into calls, loops and branches."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdist._compat import mlir_probe
from jaxdist._compat.export import ir
from jaxdist.program import _scopes, mlir
from jaxdist.program._signature import Signature
from jaxdist.program._spec import Variable

COLLECTIVES = frozenset(
    {
        "all_gather",
        "all_reduce",
        "all_to_all",
        "collective_broadcast",
        "collective_permute",
        "reduce_scatter",
    }
)
TERMINATORS = frozenset({"func.return", "stablehlo.return", "sdy.return"})
BRANCHES = frozenset({"stablehlo.case", "stablehlo.if"})
INLINED = frozenset({"sdy.manual_computation", "sdy.named_computation"})


@dataclasses.dataclass(frozen=True, slots=True)
class Op:
    """One operation. A loop or branch is listed after the operations inside it.

    Attributes:
        type: Its StableHLO name, such as `dot_general`. Other dialects keep their prefix.
        inputs: The names of the variables that it reads. Those of a loop or branch include what
            its body hands back.
        outputs: The names of the variables that it makes.
        module: The path of the module or `jax.named_scope` that ran it, such as `blocks.0.norm`.
        backward: Whether it is part of a backward pass.
        conditional: Whether it is in a branch, and so may not run.
        in_loop: Whether it is in a loop or scan, and so may run many times.
        target: What a `custom_call` calls.
    """

    type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    module: str = ""
    backward: bool = False
    conditional: bool = False
    in_loop: bool = False
    target: str = ""


@dataclasses.dataclass(frozen=True)
class Collective:
    """One operand of an operation that devices do together.

    Attributes:
        kind: The operation, such as `all_reduce`.
        nbytes: The operand's size on one device, or None if that is dynamic.
        conditional: Whether it is in a branch, and so may not run.
        in_loop: Whether it is in a loop or scan, and so may run many times.
        type: The operand's dtype and shape on one device.
        module: The path of the module or `jax.named_scope` that ran it.
    """

    kind: str
    nbytes: int | None
    conditional: bool
    in_loop: bool
    type: str
    module: str


@dataclasses.dataclass(frozen=True)
class Graph:
    ops: tuple[Op, ...]
    variables: tuple[Variable, ...]  # Weights, inputs, intermediate values, outputs.
    collectives: tuple[Collective, ...]
    results: tuple[str, ...]  # The variable that each output returns.
    sources: tuple[Any, ...]  # MLIR's operation for each of `ops`.
    module: Any  # Those last only as long as it does.


@dataclasses.dataclass(frozen=True)
class Place:
    """Where an operation is. Scopes inside a called function continue those of the call."""

    scopes: tuple[str, ...] = ()
    backward: bool = False
    conditional: bool = False
    in_loop: bool = False

    def of(self, op: Any) -> "Place":
        scopes, backward = self.scopes, self.backward
        for name in mlir.location_names(op.location):
            # A name ends with the operation's own, or with a call such as `transpose(jit(f))`.
            name_stack = name if name.endswith(")") else name.rpartition("/")[0]
            scopes, transposed = _scopes.enter(scopes, name_stack)
            backward = backward or transposed
        return Place(scopes, backward, self.conditional, self.in_loop)

    @property
    def module(self) -> str:
        return ".".join(self.scopes)


def op_type(op: Any) -> str:
    return op.name.removeprefix("stablehlo.")


def call_target(op: Any) -> str:
    return op.attributes["call_target_name"].value if op.name == "stablehlo.custom_call" else ""


def callee(op: Any, functions: dict[str, Any]) -> Any:
    """Returns the function that `op` calls, or None."""
    attribute = mlir_probe.CALLEE_ATTRIBUTES.get(op.name)
    return functions.get(op.attributes[attribute].value) if attribute else None


class _Listing:
    """Numbers each value of the program as it would be with every call expanded."""

    def __init__(self, module: Any) -> None:
        self.functions = mlir_probe.functions(module)
        self.describe = functools.cache(mlir.shape_and_dtype)
        self.types: list[tuple[tuple[int, ...], Any]] = []
        self.ops: list[tuple[str, list[int], list[int], Place, str]] = []
        self.sources: list[Any] = []
        self.collectives: list[Collective] = []
        self.choices: dict[int, int] = {}  # The values that depend on the platform alone.

    def new_value(self, mlir_type: Any) -> int:
        self.types.append(self.describe(mlir_type))
        return len(self.types) - 1

    def block(self, block: Any, args: Sequence[int], env: dict[Any, int], at: Place) -> list[int]:
        env.update(zip(block.arguments, args, strict=False))
        for view in block.operations:
            op = view.operation
            inputs = [env[operand] for operand in op.operands]
            if op.name in TERMINATORS:
                return inputs
            env.update(zip(op.results, self.op(op, inputs, env, at), strict=True))
        return []

    def platform_branch(self, op: Any, index: int, env: dict[Any, int], at: Place) -> list[int]:
        """Lists one branch of a switch on the platform, of which only one is ever compiled."""
        block = op.regions[min(index, len(op.regions) - 1)].blocks[0]
        results = self.block(block, (), env, at)
        for i, value in enumerate(mlir.returned(block)):
            constant = isinstance(value, ir.OpResult) and value.owner.name == "stablehlo.constant"
            if constant and self.describe(value.type) == ((), np.int32):
                results[i] = self.new_value(value.type)
                self.choices[results[i]] = value.owner.attributes["value"][0]
        return results

    def op(self, op: Any, inputs: list[int], env: dict[Any, int], at: Place) -> list[int]:
        name, here = op.name, at.of(op)
        if (function := callee(op, self.functions)) is not None:
            return self.block(mlir.body(function), inputs, {}, here)
        if name in INLINED:
            return self.block(mlir.body(op), inputs, env, at)
        if name == "stablehlo.case" and inputs[0] in self.choices:
            return self.platform_branch(op, self.choices[inputs[0]], env, at)
        if name == "stablehlo.convert" and inputs[0] in self.choices:
            return inputs
        unchanged: dict[int, int] = {}
        if name == "stablehlo.while":
            inside = dataclasses.replace(at, in_loop=True)
            test, carried = (self.block(r.blocks[0], inputs, env, inside) for r in op.regions)
            unchanged = {i: value for i, value in enumerate(inputs) if carried[i] == value}
            inputs = [v for i, v in enumerate(inputs) if i not in unchanged] + test
            inputs += [v for i, v in enumerate(carried) if i not in unchanged]
        elif name in BRANCHES:
            inside = dataclasses.replace(at, conditional=True)
            for region in op.regions:
                inputs = inputs + self.block(region.blocks[0], (), env, inside)
        kind = op_type(op)
        if kind in COLLECTIVES:
            for operand in op.operands:
                sent = Variable("", *self.describe(operand.type))
                self.collectives.append(
                    Collective(
                        kind, sent.nbytes, at.conditional, at.in_loop, sent.type, here.module
                    )
                )
        results = [
            unchanged[i] if i in unchanged else self.new_value(result.type)
            for i, result in enumerate(op.results)
        ]
        made = [value for i, value in enumerate(results) if i not in unchanged]
        self.ops.append((kind, inputs, made, here, call_target(op)))
        self.sources.append(op)
        return results


def build_graph(module: Any, signature: Signature) -> Graph:
    walk = _Listing(module)
    block = mlir.main_block(module)
    args = [walk.new_value(argument.type) for argument in block.arguments]
    if len(signature.platforms) > 1:
        walk.choices[args[0]] = 0
    results = walk.block(block, args, {}, Place())

    taken: set[str] = set()

    def unique(variable: Variable) -> Variable:
        name = variable.name
        while name in taken:  # An input or output may be called what a weight is.
            name += "'"
        taken.add(name)
        return dataclasses.replace(variable, name=name)

    given = [unique(variable) for variable in (*signature.weights, *signature.inputs)]
    outputs = [unique(variable) for variable in signature.outputs]
    kept = given if signature.kept is None else [given[i] for i in signature.kept]
    named = dict(zip(args[len(args) - len(kept) :], kept, strict=True))
    for value, output in zip(results, outputs, strict=True):
        named.setdefault(value, output)
    names = [named[v].name if v in named else f"%{v}" for v in range(len(walk.types))]
    others = [Variable(names[v], *t) for v, t in enumerate(walk.types) if v not in named]
    ops = tuple(
        Op(
            kind,
            tuple(names[value] for value in inputs),
            tuple(names[value] for value in made),
            at.module,
            at.backward,
            at.conditional,
            at.in_loop,
            target,
        )
        for kind, inputs, made, at, target in walk.ops
    )
    variables = (*given, *others, *outputs)
    returned = tuple(names[value] for value in results)
    return Graph(ops, variables, tuple(walk.collectives), returned, tuple(walk.sources), module)
