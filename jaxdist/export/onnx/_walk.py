"""Goes through a StableHLO module, and applies the rule of each operation."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdist._compat import mlir_probe
from jaxdist.export.onnx._arrays import Size, after, check, elements
from jaxdist.export.onnx._callers import called
from jaxdist.export.onnx._graph import OnnxGraph, Unsupported, Value, cast
from jaxdist.program import Place
from jaxdist.program.boundaries import Recording
from jaxdist.program.mlir import shape_and_dtype

_ASSERTION = "shape_assertion"
_CONTROL = ("case", "while")  # These pass any dtype on. What cannot take it is inside them.
# These make no number that their operands lack, or round it themselves.
_EXACT = re.compile(
    r"(dynamic_|real_dynamic_)?(broadcast_in_dim|gather|pad|reshape|slice|update_slice|top_k)|abs"
    r"|bitcast_convert|case|clamp|concatenate|constant|convert|maximum|minimum|negate|reverse|select"
    r"|sort|transpose|while"
)

Rule = Callable[["HloOp"], Value | Sequence[Value]]


def is_half(dtype: np.dtype) -> bool:
    return dtype.name in ("bfloat16", "float16")


def computed_as(dtype: np.dtype) -> np.dtype:
    """Returns the dtype that stands for this one in a graph. ONNX Runtime lacks 16-bit kernels."""
    if is_half(dtype):
        return np.dtype(np.float32)
    if dtype.kind not in "biuf" or dtype.isbuiltin != 1:
        raise Unsupported(f"of {dtype}")
    return dtype


def rounded(x: Value, dtype: np.dtype) -> Value:
    """Returns the float32 that holds what a 16-bit float would."""
    return cast(cast(x, dtype), np.float32)


def _as_stored(x: Value, result: Any) -> Value:
    """XLA computes 16-bit floats in float32 too, and rounds the result of each operation."""
    dtype = shape_and_dtype(result.type)[1]
    if not is_half(dtype):
        return x
    unrounded = x.shaped(_shape(result)) if dtype.name == "bfloat16" else None
    return dataclasses.replace(rounded(x, dtype), unrounded=unrounded)


def _kind(op: Any) -> str:
    """Returns what the table of rules calls an operation."""
    attribute = {"stablehlo.custom_call": "call_target_name", "stablehlo.composite": "name"}
    name = op.attributes[attribute[op.name]].value if op.name in attribute else op.name
    return name.removeprefix("stablehlo.")


def _shape(value: Any) -> tuple[int | None, ...]:
    return tuple(None if size < 0 else size for size in shape_and_dtype(value.type)[0])


@dataclasses.dataclass(frozen=True)
class Region:
    """The body of a loop, a branch or a reduction. Calling it adds its operations to the graph."""

    walk: "Walk"
    block: Any
    outer: Mapping[Any, Value]
    place: Place

    def __call__(self, *args: Value) -> list[Value]:
        return self.walk.inline(self.block, args, self.outer, self.place)

    @property
    def ops(self) -> list[Any]:
        """Its operations, without the one that returns."""
        return [view.operation for view in self.block.operations][:-1]

    @property
    def kinds(self) -> list[str]:
        return [_kind(op) for op in self.ops]

    @property
    def combiner(self) -> str | None:
        """Its only operation, such as `add`, if it just applies one to its two arguments."""
        ops = self.ops
        is_plain = len(ops) == 1 and list(ops[0].operands) == list(self.block.arguments)
        return _kind(ops[0]) if is_plain else None

    def returns_argument(self, result: int, argument: int) -> bool:
        return list(self.block.operations)[-1].operands[result] == self.block.arguments[argument]


@dataclasses.dataclass(frozen=True)
class HloOp:
    """An operation as its rule sees it. `dtype` and `shape` are those of its first result."""

    graph: OnnxGraph
    mlir: Any
    operands: Sequence[Value]
    regions: Sequence[Region]

    @property
    def dtype(self) -> np.dtype:
        return self.dtypes[0]

    @property
    def dtypes(self) -> list[np.dtype]:
        """For a complex result, that of its parts."""
        declared = (shape_and_dtype(result.type)[1] for result in self.mlir.results)
        return [np.dtype("f4") if t == np.complex64 else computed_as(t) for t in declared]

    @property
    def shape(self) -> tuple[int | None, ...]:
        return _shape(self.mlir.results[0])

    @property
    def sizes(self) -> list[Size]:
        """The result's shape. The dynamic form of an operation takes it as its last operand."""
        if None not in self.shape:
            return [size or 0 for size in self.shape]
        given = zip(self.shape, elements(self.operands[-1]), strict=True)
        return [computed if size is None else size for size, computed in given]

    def attribute(self, name: str) -> Any:
        return self.mlir.attributes[name]

    def ints(self, name: str, default: Sequence[int] = ()) -> list[int]:
        """Returns the flat elements of an attribute."""
        return [int(i) for i in (self.attribute(name) if name in self.mlir.attributes else default)]


class Walk:
    """Adds functions of a module to a graph.

    Attributes:
        refused: For each use of an operation that has no rule, the first module that it is in.
        guard: The result of the checks on the inputs' sizes, if any are dynamic.
    """

    def __init__(
        self, module: Any, graph: OnnxGraph, rules: Mapping[str, Rule], recording: Recording
    ) -> None:
        self._recording = recording
        self._module = module  # Its operations last only as long as it does.
        self._functions, self._graph, self._rules = mlir_probe.functions(module), graph, rules
        self.refused: dict[str, str] = {}
        self.guard: Value | None = None
        self._calls: list[str] = []
        self._is_typed = True  # A reduction's function of scalars is applied to whole arrays.

    def function(self, name: str, place: Place) -> Region:
        return Region(self, self._functions[name].regions[0].blocks[0], {}, place)

    def inline(
        self, block: Any, args: Sequence[Value], outer: Mapping[Any, Value], place: Place
    ) -> list[Value]:
        *ops, last = (view.operation for view in block.operations)
        pairs = list(zip(block.arguments, args, strict=True))
        env = {**outer, **dict(pairs)}
        label, zero, was_typed = self._graph.label, None, self._is_typed
        self._is_typed &= all(x.shape == _shape(declared) for declared, x in pairs)
        unchecked = sum(_kind(op) == _ASSERTION for op in ops)
        for op in ops:
            if _kind(op) != _ASSERTION:
                env.update(zip(op.results, self._results(op, env, place.of(op)), strict=True))
                continue
            zero = check(env[op.operands[0]], _assertion_text(op), zero)
            if not (unchecked := unchecked - 1):
                before, env = env, _checked(env, zero)
                self.guard = self.guard if self._calls else zero
                for key, value in before.items():
                    self._recording.note_copy(value, env[key])
        self._graph.label, self._is_typed = label, was_typed
        return [env[value] for value in last.operands]

    def _results(self, op: Any, env: Mapping[Any, Value], place: Place) -> list[Value]:
        self._graph.label = f"{place.module}/{_kind(op)}".lstrip("/")
        try:
            results = self._apply(op, env, place)
        except Unsupported as error:  # The walk goes on, so that all of them are listed at once.
            use, function = f"{_kind(op)} {error}".strip(), called(self._calls, op)
            self.refused.setdefault(f"{function} ({use})" if function else use, place.module)
            results = [self._stand_in(result) for result in op.results]
        results = [v.shaped(_shape(result)) for v, result in zip(results, op.results, strict=True)]
        self._graph.shapes.update({value.name: value.dims for value in results if self._is_typed})
        is_inlined = op.name in mlir_probe.CALLEE_ATTRIBUTES and _kind(op) not in self._rules
        if self._is_typed and not (is_inlined or self._graph.is_nested):
            operands = [env[value] for value in op.operands]
            if _kind(op) != "case" or operands[0].scalar is None:
                self._recording.note(_kind(op), place.module, operands, results)
        return results

    def _stand_in(self, result: Any) -> Value:
        dtype = shape_and_dtype(result.type)[1]
        value = self._graph.parameter(dtype if dtype.kind in "biu" else np.float32, ())
        return dataclasses.replace(value, imaginary=value) if dtype.kind == "c" else value

    def _apply(self, op: Any, env: Mapping[Any, Value], place: Place) -> Sequence[Value]:
        operands, rule = [env[value] for value in op.operands], self._rules.get(_kind(op))
        if rule is None and op.name in mlir_probe.CALLEE_ATTRIBUTES:
            callee = op.attributes[mlir_probe.CALLEE_ATTRIBUTES[op.name]].value
            self._calls.append(callee)
            inlined = self.function(callee, place)(*operands)
            self._calls.pop()
            return inlined
        values = () if _kind(op) in _CONTROL else (*op.operands, *op.results)
        dtypes = [shape_and_dtype(value.type)[1] for value in values]
        if np.complex64 in dtypes and f"{_kind(op)}:complex64" in self._rules:
            rule = self._rules[f"{_kind(op)}:complex64"]
            dtypes = [dtype for dtype in dtypes if dtype != np.complex64]
        if rule is None:
            raise Unsupported
        for dtype in dtypes:
            computed_as(dtype)
        regions = [Region(self, region.blocks[0], env, place) for region in op.regions]
        if "called_computations" in op.attributes:
            regions = [self.function(f.value, place) for f in op.attributes["called_computations"]]
        results = rule(HloOp(self._graph, op, operands, regions))
        results = [results] if isinstance(results, Value) else results
        return results if _EXACT.fullmatch(_kind(op)) else [*map(_as_stored, results, op.results)]


def _assertion_text(op: Any) -> str:
    """Returns the first two sentences of JAX's message. The others need the sizes filled in."""
    return ". ".join(op.attributes["error_message"].value.split(". ")[:2])


def _checked(env: Mapping[Any, Value], zero: Value) -> dict[Any, Value]:
    """Makes the dynamic arrays and the sizes wait for the checks, so that those fail first."""

    def waits(value: Value) -> bool:
        is_computed_scalar = value.rank == 0 and value.entries is None
        return value.imaginary is None and (None in value.dims or is_computed_scalar)

    return {key: after(zero, value) if waits(value) else value for key, value in env.items()}
