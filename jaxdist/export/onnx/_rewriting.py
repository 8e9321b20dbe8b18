"""Takes the graph that the rules made through the stages of patterns."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from jax.export import SymbolicScope

from jaxdist.export.onnx import _arrays as arrays
from jaxdist.export.onnx import patterns
from jaxdist.export.onnx._graph import Body, OnnxGraph, Value
from jaxdist.export.onnx.patterns import Term, Terms, Writer
from jaxdist.program import Variable


@dataclasses.dataclass(frozen=True)
class Mapped:
    """What the rules made.

    Attributes:
        guard: The result of the checks on the inputs' sizes, if any are dynamic.
        inputs: Those of `body`, with their dynamic sizes.
        weights: The names of those of the graph's arrays that are weights.
    """

    graph: OnnxGraph
    body: Body
    guard: Value | None
    inputs: Sequence[Variable]
    constraints: Sequence[str]
    weights: Collection[str]


@dataclasses.dataclass(frozen=True)
class Rewritten:
    """The same, as it is to be written.

    Attributes:
        arrays: The weights and constants that `body` reads.
        checked: The dynamic inputs, under the names that they have behind the checks.
        views: For each watched value that is still computed: its name now, and the order of axes
            that gives it back.
    """

    body: Body
    arrays: dict[str, np.ndarray]
    checked: list[Variable]
    views: dict[str, tuple[str, list[int]]]


def _parameters(terms: Terms, values: Sequence[Value], shapes: Sequence[Any]) -> dict[str, Term]:
    pairs = zip(values, shapes, strict=True)
    return {x.name: Term(terms, "parameter", x.dtype, tuple(shape)) for x, shape in pairs}


def _guard(source: Mapped, guard: Value, graph: OnnxGraph, inputs: Sequence[Value]) -> Value:
    """The checks are tidied apart, knowing nothing of the sizes. All else may rely on them."""
    terms = Terms()
    terms.patterns = patterns.TIDYING
    given = _parameters(terms, inputs, [value.dims for value in inputs])
    found = patterns.read(terms, source.graph, source.graph.needed([guard])[0], given)
    writer = Writer(graph, dict(zip(given.values(), inputs, strict=True)))
    return writer.write([found[guard.name]])[0]


def _view(term: Term, order: Sequence[int]) -> tuple[Term, list[int]]:
    """Looks behind transposes, which the patterns move about."""
    while term.kind == "Transpose":
        inner = term.attributes["perm"]
        term, order = term.inputs[0], [inner[axis] for axis in order] or inner
    return term, list(order)


def rewrite(
    source: Mapped, graph: OnnxGraph, watched: Collection[str], *, widen: bool
) -> Rewritten:
    """Fills the empty `graph`. With `widen`, weights of 16 bits are stored in 32."""
    terms, scope = Terms(widen=widen), SymbolicScope(source.constraints)
    terms.patterns = patterns.TIDYING
    inputs = [dataclasses.replace(value, graph=graph) for value in source.body.inputs]
    parameters = _parameters(terms, inputs, [v.struct(scope).shape for v in source.inputs])
    given = parameters.copy()
    for name in source.weights:
        given[name] = terms.constant(source.graph.arrays[name], name=name)
        given[name].is_weight = True
    checked = inputs
    if source.guard:
        given[source.guard.name] = terms.sizes([0])
        zero = _guard(source, source.guard, graph, inputs)
        graph.label = "checked"
        checked = [arrays.after(zero, x) if None in x.dims else x for x in inputs]

    found = patterns.read(terms, source.graph, source.body.nodes, given)
    outputs = [found[value.name] for value in source.body.outputs]
    views = {name: _view(found[name], ()) for name in watched if name in found}
    for stage in patterns.STAGES:
        new = terms.rewritten(outputs, stage)
        outputs = [new[term] for term in outputs]
        views = {
            name: _view(new[term], order) for name, (term, order) in views.items() if term in new
        }

    writer = Writer(graph, dict(zip(parameters.values(), checked, strict=True)))
    names = [value.name for value in source.body.outputs]
    body = graph.body(inputs, writer.write([*map(patterns.as_output, outputs)], names), names)
    renamed = [
        dataclasses.replace(variable, name=value.name)
        for variable, value in zip(source.inputs, checked, strict=True)
        if value.name != variable.name and value.name in body.reads
    ]
    made = {name for node in body.nodes for name in node.outputs}
    written = {
        name: (writer.values[t].name, order)
        for name, (t, order) in views.items()
        if t in writer.values
    }
    stored = {name: array for name, array in graph.arrays.items() if name in body.reads}
    return Rewritten(
        body, stored, renamed, {k: view for k, view in written.items() if view[0] in made}
    )
