"""Turns the nodes that the rules made into terms."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxdist.export.onnx._graph import Body, Node, OnnxGraph
from jaxdist.export.onnx.patterns._inference import merged
from jaxdist.export.onnx.patterns._terms import Subgraph, Term, Terms


def read(
    terms: Terms, graph: OnnxGraph, nodes: Sequence[Node], given: Mapping[str, Term]
) -> dict[str, Term]:
    """Returns the term for each value of `nodes`. Those `given` stand for inputs, or for nodes."""
    found = dict(given)

    def term(name: str) -> Term:
        if name not in found:
            found[name] = terms.constant(graph.arrays[name])
        return found[name]

    def subgraph(body: Body, carried: Sequence[Term]) -> Subgraph:
        outer, terms.scope = terms.scope, object()
        shapes = [(), (), *(x.shape for x in carried)]  # A loop's values keep their shapes.
        for value, shape in zip(body.inputs, shapes, strict=False):
            found[value.name] = Term(terms, "parameter", value.dtype, merged(shape, value.shape))
        add(body.nodes)
        inner, terms.scope = terms.scope, outer
        ends = ([term(value.name) for value in values] for values in (body.inputs, body.outputs))
        return Subgraph(inner, *ends)

    def results(node: Node, inputs: Sequence[Any]) -> list[Term]:
        if node.kind == "Identity":
            return list(inputs)
        attributes = {
            key: subgraph(value, inputs[2:]) if isinstance(value, Body) else value
            for key, value in node.attributes.items()
        }
        terms.label = node.label
        known = [graph.shapes.get(name) for name in node.outputs]
        if node.kind not in ("If", "Loop", "TopK"):
            return [terms.add(node.kind, inputs, node.dtypes[0], attributes, known[0])]
        whole = terms.add(node.kind, inputs, None, {**attributes, "dtypes": node.dtypes})
        for i, start in enumerate(inputs[2:]):
            known[i] = merged(start.shape, known[i])
        pairs = enumerate(zip(node.dtypes, known, strict=True))
        return [terms.add("result", [whole], t, {"index": i}, shape) for i, (t, shape) in pairs]

    def add(nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.outputs[0] not in given:
                inputs = [term(name) if name else None for name in node.inputs]
                found.update(zip(node.outputs, results(node, inputs), strict=True))

    add(nodes)
    return found
