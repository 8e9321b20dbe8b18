"""Seeded inputs, for every check that runs a program to see what it computes."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.mlir.dialects import stablehlo

from jaxdist.program import mlir
from jaxdist.program._graph import Graph, call_target
from jaxdist.program._spec import Variable, is_key

# An index is still one after these, and so is any integer that they take.
_KEEP_INDICES = {"add", "clamp", "concatenate", "convert", "maximum", "minimum", "select"}
# The same for their first operand.
_MOVES = {"broadcast_in_dim", "gather", "pad", "reshape", "reverse", "slice", "transpose"}


class Trial(NamedTuple):
    """How the inputs of one run are drawn.

    Attributes:
        scale: Signed floats are normal with this deviation, and others are uniform up to it.
        integers: The range of those that index no table.
        alike: Whether inputs of one type are equal.
    """

    scale: float = 1
    signed: bool = True
    integers: range = range(2)
    alike: bool = False


UNIT = Trial(signed=False)
TRIALS = (
    Trial(),
    Trial(signed=False, integers=range(4), alike=True),
    Trial(0.01, integers=range(16)),
    Trial(30, integers=range(-16, 16)),
    Trial(1000, integers=range(-256, 256)),
)


@dataclasses.dataclass(frozen=True)
class Domain:
    """What a program's operations tell of the inputs that suit it.

    Attributes:
        tables: For each input that is an index, the length of the shortest axis that it indexes.
        may_hang: Whether a loop runs until its data meet a condition, which some may never do.
        picks: Whether it sorts floats, or finds the position of the largest.
    """

    tables: Mapping[str, int] = dataclasses.field(default_factory=dict)
    may_hang: bool = False
    picks: bool = False

    @property
    def trials(self) -> Sequence[Trial]:
        return (UNIT,) if self.may_hang else TRIALS


def _indexed(kind: str, op: Any) -> Iterator[tuple[int, int]]:
    """Yields the position of each operand that is an index, and the length that it indexes."""
    if kind not in ("gather", "scatter", "slice", "update_slice") or "real" in op.name:
        return
    shape = mlir.shape_and_dtype(op.operands[0].type)[0]
    if kind == "gather":
        axes = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"]).start_index_map
        yield from ((1, shape[axis]) for axis in axes)
    elif kind == "scatter":
        numbers = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
        yield from ((len(op.results), shape[a]) for a in numbers.scattered_dims_to_operand_dims)
    elif "dynamic" in op.name:
        yield from enumerate(shape, len(op.operands) - len(shape))


def _counts(loop: Any) -> bool:
    """Whether a loop only tests that one integer is below another, as that of `scan` does."""
    *tests, _ = (op for op in mlir.body(loop).operations if op.name != "stablehlo.constant")
    if [op.name for op in tests] != ["stablehlo.compare"]:
        return False
    is_integer = mlir.shape_and_dtype(tests[0].operands[0].type)[1].kind in "iu"
    return is_integer and "LT" in str(tests[0].attributes["comparison_direction"])


def _picks(kind: str, op: Any) -> bool:
    is_ranking = kind.endswith(("sort", "top_k", "TopK")) or "top_k" in call_target(op).lower()
    if not (is_ranking or (kind == "reduce" and len(op.results) > 1)):
        return False
    return any(jnp.issubdtype(mlir.shape_and_dtype(x.type)[1], jnp.floating) for x in op.operands)


def domain(graph: Graph, inputs: Sequence[Variable]) -> Domain:
    """Follows each index back to the inputs that it comes from."""
    kinds = [op.type.removeprefix("real_").removeprefix("dynamic_") for op in graph.ops]
    steps = list(zip(kinds, graph.ops, graph.sources, strict=True))
    classes: dict[str, int] = {}  # The lengths of ranges, with which `one_hot` compares.
    for kind, op, source in steps:
        if kind == "iota":
            shape = mlir.shape_and_dtype(source.results[0].type)[0]
            classes[op.outputs[0]] = shape[source.attributes["iota_dimension"].value]
        elif kind in ("broadcast_in_dim", "convert", "reshape") and op.inputs[0] in classes:
            classes[op.outputs[0]] = classes[op.inputs[0]]
    lengths: dict[str, int] = {}
    for kind, op, source in reversed(steps):
        found = list(_indexed(kind, source))
        if kind == "compare" and "EQ" in str(source.attributes["comparison_direction"]):
            found = [(1 - i, classes[name]) for i, name in enumerate(op.inputs) if name in classes]
        elif kind in _KEEP_INDICES | _MOVES and op.outputs[0] in lengths:
            is_choice = kind == "select"
            places = [0] if kind in _MOVES else range(is_choice, len(op.inputs))
            found += [(i, lengths[op.outputs[0]]) for i in places]
        for i, length in found:
            if length > 1:
                lengths[op.inputs[i]] = min(length, lengths.get(op.inputs[i], length))
    # The graph has the weights first, and may have renamed an input that is called like one.
    named = [v for v in graph.variables if not v.persistable]
    tables = {
        v.name: lengths[n.name] for v, n in zip(inputs, named, strict=False) if n.name in lengths
    }
    may_hang = any(kind == "while" and not _counts(op) for kind, _, op in steps)
    return Domain(tables, may_hang, any(_picks(kind, op) for kind, _, op in steps))


def draw(
    variable: Variable,
    shape: Sequence[int],
    trial: Trial,
    generator: np.random.Generator,
    table: int | None = None,
) -> Any:
    """Returns a value for an input, whose physical `shape` has no dynamic size."""
    dtype = mlir.physical(variable).dtype
    generator = np.random.default_rng(1) if trial.alike else generator
    # Models read other values in a mask in ways that differ, though all are right.
    is_mask = dtype == np.bool_ or ("mask" in variable.name.lower() and trial != UNIT)
    if jnp.issubdtype(dtype, jnp.inexact) and not is_mask:
        if trial.signed:
            values = generator.standard_normal(shape, np.float32)
        else:
            below_one = 1 - float(jnp.finfo(dtype).epsneg)  # Rounding could reach 1.
            values = np.minimum(generator.random(shape, np.float32), below_one)
        return np.asarray(trial.scale * values).astype(dtype)
    span = range(2) if is_mask else range(table) if table else trial.integers
    if not is_mask:
        span = range(
            max(span.start, jnp.iinfo(dtype).min), min(span.stop, jnp.iinfo(dtype).max + 1)
        )
    span = range(2**32) if is_key(variable.dtype) and trial != UNIT else span
    integers = generator.integers(span.start, span.stop, shape, np.min_scalar_type(-span.stop))
    return mlir.from_physical(variable.dtype, np.asarray(integers).astype(dtype))
