"""Turns a program and its weights into a graph, with the names that its user will see."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from jaxdist._compat import export as compat
from jaxdist.export.onnx._graph import Body, OnnxGraph, Unsupported, Value, cast
from jaxdist.export.onnx._rewriting import Mapped, rewrite
from jaxdist.export.onnx._walk import Walk, computed_as, is_half, rounded
from jaxdist.export.onnx.rules import RULES
from jaxdist.program import Place, Program, Variable, mlir, printable
from jaxdist.program.boundaries import Recording


@dataclasses.dataclass(frozen=True)
class Translation:
    """A graph, and all else that its file holds.

    Attributes:
        inputs: Those of `body`, with their dynamic sizes' names. The state comes last.
        outputs: Likewise.
        checked: The inputs again, as they are once their sizes have been checked.
        arrays: The weights and constants that `body` reads.
        state: The first value of each input that is state.
        names: For "weights", "outputs" and "state": what the graph calls each of the program's.
        modules: Rows of a `Crossing`, its maker, and the views of its values that the graph has.
    """

    body: Body
    inputs: list[Variable]
    outputs: list[Variable]
    checked: list[Variable]
    arrays: dict[str, np.ndarray]
    state: dict[str, np.ndarray]
    names: dict[str, dict[str, str]]
    modules: list[list[Any]]


def _unique(names: Iterable[str], taken: set[str], suffix: str) -> dict[str, str]:
    """In ONNX an input, an output and a weight cannot share a name, as they can in a program."""
    names, chosen = list(names), {}
    clashing = taken.intersection(names)
    taken.update(names)
    for name in names:
        chosen[name] = name
        while name in clashing and chosen[name] in taken:
            chosen[name] += suffix
        taken.add(chosen[name])
    return chosen


def _computed_dtype(variable: Variable) -> np.dtype:
    try:
        return computed_as(mlir.physical(variable).dtype)
    except Unsupported:
        raise ValueError(
            f"{variable.name!r} is {variable.type}, which ONNX Runtime cannot compute with. Save "
            "the model with a float, integer or bool dtype of at least 8 bits there."
        ) from None


def _computed(x: Value, variable: Variable) -> Value:
    if x.imaginary:
        return x
    return (
        rounded(x, variable.dtype)
        if is_half(variable.dtype)
        else cast(x, _computed_dtype(variable))
    )


def _at_boundary(variable: Variable, name: str) -> Variable:
    """NumPy has no bfloat16, so a caller gives and gets float32 in its place."""
    dtype = variable.dtype if variable.dtype == np.float16 else _computed_dtype(variable)
    return dataclasses.replace(mlir.physical(variable), name=name, dtype=dtype)


def _input(graph: OnnxGraph, variable: Variable) -> Value:
    shape = tuple(size if isinstance(size, int) and size >= 0 else None for size in variable.dims)
    return Value(graph, variable.name, variable.dtype, shape)


def _weight(graph: OnnxGraph, name: str, array: np.ndarray) -> Value:
    if array.dtype != np.complex64:
        return graph.weight(name, array)
    real, imaginary = (graph.weight(graph.new_name(), part) for part in (array.real, array.imag))
    return dataclasses.replace(real, imaginary=imaginary)


def _weights(
    graph: OnnxGraph, names: Mapping[str, str], arrays: Mapping[str, Any]
) -> dict[str, Value]:
    """Adds the weights. An array that has several names is stored under the first."""
    stored: dict[int, Value] = {}
    for name, in_graph in names.items():
        if id(arrays[name]) not in stored:
            array = np.asarray(mlir.to_physical(arrays[name]))
            stored[id(arrays[name])] = _weight(graph, in_graph, array)
    return {name: stored[id(arrays[name])] for name in names}


def _main(
    program: Program, graph: OnnxGraph, args: list[Value], recording: Recording
) -> tuple[Walk, list[Value]]:
    platforms = program.platforms
    if len(platforms) > 1:
        index = platforms.index("cpu") if "cpu" in platforms else 0
        args = [graph.constant(index, np.int32), *args]
    walk = Walk(compat.parse(program.to_bytes()), graph, RULES, recording)
    results = walk.function("main", Place())(*args)
    if walk.refused:
        lines = "".join(
            f"\n  {printable(use)}" + (f", in module {module!r}" if module else "")
            for use, module in walk.refused.items()
        )
        raise ValueError(
            f"The model has operations that jaxdist cannot write in ONNX:{lines}\nCompute those "
            "parts in another way, or outside the model, and save it again."
        )
    return walk, results


def translate(
    program: Program,
    variables: Mapping[str, Any],
    stateful: Collection[str],
    *,
    widen: bool = False,
) -> Translation:
    """Makes inputs of the `stateful` weights. Raises a ValueError if an operation has no rule."""
    weights = {weight.name: weight for weight in program.weights}
    taken = {variable.name for variable in program.inputs}
    output_names = _unique((variable.name for variable in program.outputs), taken, ".out")
    weight_names = _unique(weights, taken, ".weight")
    state_names = {name: weight_names.pop(name) for name in weights if name in stateful}
    inputs = [_at_boundary(variable, variable.name) for variable in program.inputs]
    inputs += [_at_boundary(weights[name], in_graph) for name, in_graph in state_names.items()]
    outputs = [_at_boundary(v, output_names[v.name]) for v in program.outputs]

    graph = OnnxGraph(taken)
    given = {variable.name: _input(graph, variable) for variable in inputs}
    stored = _weights(graph, weight_names, variables)
    sources = stored | {name: given[in_graph] for name, in_graph in state_names.items()}
    args = [_computed(sources[name], weight) for name, weight in weights.items()]
    args += [_computed(given[v.name], v) for v in program.inputs]
    recording = Recording(dict(zip(weights, args, strict=False)))
    walk, results = _main(program, graph, args, recording)
    boundaries = recording.boundaries(results)
    watched = {x.name for each in boundaries.values() for x in each.values if not x.imaginary}
    results = [cast(x, v.dtype) for x, v in zip(results, outputs, strict=True)]
    mapped = graph.body(list(given.values()), results, list(output_names.values()))

    plain = {name: value.name for name, value in stored.items() if not value.imaginary}
    source = Mapped(graph, mapped, walk.guard, inputs, program.constraints, set(plain.values()))
    final = rewrite(source, OnnxGraph(taken), watched, widen=widen)
    state = {
        in_graph: np.asarray(mlir.to_physical(variables[name]), given[in_graph].dtype)
        for name, in_graph in state_names.items()
    }
    kept = {name: in_graph for name, in_graph in plain.items() if in_graph in final.arrays}
    names = {"weights": kept, "outputs": output_names, "state": state_names}
    modules = [
        [*crossing, boundary.maker, kept_values]
        for crossing, boundary in boundaries.items()
        if (kept_values := [final.views[x.name] for x in boundary.values if x.name in final.views])
    ]
    return Translation(
        final.body, inputs, outputs, final.checked, final.arrays, state, names, modules
    )
