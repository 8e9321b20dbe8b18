"""Shares a program's FLOPs, weights and activations out among its modules."""

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jax.extend.mlir.dialects import stablehlo

from jaxdist.inspection._random import shape_at
from jaxdist.program import Program, Variable, build_graph, levels, mlir
from jaxdist.program.boundaries import WEIGHT_VIEWS, modules_of

_VIEWS = {"broadcast_in_dim", "case", "constant", "optimization_barrier", "reshape", "while"}
_COPIES = {"concatenate", "convert", "custom_call", "dynamic_slice", "dynamic_update_slice"}
_COPIES |= {"gather", "iota", "pad", "reverse", "scatter", "slice", "sort", "transpose"}


@dataclasses.dataclass(frozen=True)
class ModuleCost:
    """One module's share of a call, its submodules included. A loop's body counts once.

    Attributes:
        flops: Two for each term of a product or convolution, and one for each element of other
            arithmetic.
        weights: The number of values in the weights that it is the first to read.
        weight_bytes: Their memory.
        activation_bytes: The memory of the arrays that its operations make, before XLA fuses any.
    """

    flops: int = 0
    weights: int = 0
    weight_bytes: int = 0
    activation_bytes: int = 0


def _array(value: Any) -> Variable:
    return Variable("", *mlir.shape_and_dtype(value.type))


def _flops(kind: str, op: Any) -> int:
    if kind in _VIEWS | _COPIES or not len(op.results):
        return 0
    count, shapes = _array(op.results[0]).size or 0, [_array(x).shape for x in op.operands]
    terms: list[Any] = []
    if kind == "dot_general":
        numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
        terms = [2, *(shapes[0][axis] for axis in numbers.lhs_contracting_dimensions)]
    elif kind == "convolution":
        axes = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
        summed = (axes.kernel_input_feature_dimension, *axes.kernel_spatial_dimensions)
        terms = [2, *(shapes[1][axis] for axis in summed)]
        if "lhs_dilation" in op.attributes:  # A transposed convolution skips the gaps.
            return count * math.prod(terms) // math.prod(op.attributes["lhs_dilation"])
    elif kind == "reduce_window":
        terms = list(op.attributes["window_dimensions"])
    return (_array(op.operands[0]).size or 0) if kind == "reduce" else count * math.prod(terms)


def module_costs(program: Program, sizes: Mapping[str, int], depth: int) -> dict[str, ModuleCost]:
    """Returns the whole model's under '', and then each module's in the order of first calls."""
    signature = program._signature
    module = program._specialized([shape_at(mlir.physical(v), sizes) for v in signature.parameters])
    graph = build_graph(module, dataclasses.replace(signature, platforms=()))
    unread = {weight.name: weight for weight in graph.variables if weight.persistable}
    # Each weight goes by its own name until an operation other than a view has read it.
    holds, read = {name: name for name in unread}, []
    for op in graph.ops:
        read.append([holds[name] for name in op.inputs if name in holds])
        if op.type in WEIGHT_VIEWS and op.inputs[0] in holds and not op.module:
            holds[op.outputs[0]], read[-1] = holds[op.inputs[0]], []
    paths = [levels(name) for name in modules_of([op.module for op in graph.ops], read)]
    # Linen puts the model's class at the head of every path, and a level of one is no use.
    has_root = len({path[0] for path in paths if path}) == 1 and any(
        n.startswith("params.") for n in unread
    )
    totals: dict[str, collections.Counter[str]] = {"": collections.Counter()}
    for op, source, path, names in zip(graph.ops, graph.sources, paths, read, strict=True):
        weights = [unread.pop(name) for name in names if name in unread]
        is_view = op.type in _VIEWS or all(name in holds for name in op.outputs)
        is_view |= op.type == "convert" and source.operands[0].type == source.results[0].type
        share = collections.Counter(
            flops=_flops(op.type, source),
            weights=sum(weight.size or 0 for weight in weights),
            weight_bytes=sum(weight.nbytes or 0 for weight in weights),
            activation_bytes=0 if is_view else sum(_array(x).nbytes or 0 for x in source.results),
        )
        for count in (
            (0, *range(1 + has_root, min(len(path), depth + has_root) + 1)) if +share else ()
        ):
            totals.setdefault(".".join(path[:count]), collections.Counter()).update(share)
    order = {name: i for i, name in enumerate(totals)}

    def place(name: str) -> list[int]:
        return [order.get(".".join(levels(name)[: i + 1]), 0) for i in range(len(levels(name)))]

    return {name: ModuleCost(**totals[name]) for name in sorted(totals, key=place)}
