"""Branches and loops."""

from collections.abc import Sequence

import numpy as np

from jaxdist.export.onnx import _arrays as arrays
from jaxdist.export.onnx._graph import Value
from jaxdist.export.onnx._walk import HloOp, Rule
from jaxdist.export.onnx.rules._indexing import block_rows, write_rows


def _case(op: HloOp, first: int = 0) -> list[Value]:
    """An index out of range takes the last branch. A constant one, as for the platform, folds."""
    (index,), last, graph = op.operands, len(op.regions) - 1, op.graph
    if index.scalar is not None:
        return op.regions[index.scalar if 0 <= index.scalar < last else last]()
    if first == last or not op.dtypes:
        return op.regions[last]()
    with graph.scope():
        chosen = graph.body([], op.regions[first]())
    with graph.scope():
        rest = graph.body([], _case(op, first + 1))
    is_chosen = arrays.equal(index, first)
    results = graph.add("If", [is_chosen], op.dtypes, then_branch=chosen, else_branch=rest)
    return [v.shaped([None] * like.rank) for v, like in zip(results, chosen.outputs, strict=True)]


def _only_written(args: Sequence[Value], results: Sequence[Value], go: Value) -> list[int]:
    """Returns the positions of the arrays that a loop fills row by row, and never reads."""
    found = []
    for i, (argument, result) in enumerate(zip(args, results, strict=True)):
        if result.written and result.written[0].name == argument.name:
            _, block, indices = result.written
            used = [go, block, *indices, *results[:i], *results[i + 1 :]]
            if block.dims[:1] == (1,) and argument.name not in go.graph.needed(used)[1]:
                found.append(i)
    return found


def _while(op: HloOp) -> list[Value]:
    """ONNX's Loop tests before its first pass and at the end of each.

    It copies what it carries at every pass. So what never changes is read from outside, and the
    rows that a scan stacks are collected and written once, after the loop.
    """
    (condition, body), graph, values = op.regions, op.graph, list(op.operands)
    changing = [i for i in range(len(values)) if not body.returns_argument(i, i)]
    if not changing:
        return values
    (start,) = condition(*values)
    with graph.scope():
        args = [
            graph.parameter(x.dtype, x.dims) if i in changing else x for i, x in enumerate(values)
        ]
        results = body(*args)
        (go,) = condition(*results)
        writes = {i: results[i].written for i in _only_written(args, results, go) if i in changing}
        filled = {i: (*block_rows(values[i], *w[1:]), w[1]) for i, w in writes.items() if w}
        carried = [i for i in changing if i not in filled]
        collected = [value for _, *pair in filled.values() for value in pair]
        outputs = [*(results[i] for i in carried), *collected]
        counters = [graph.parameter(np.int64, ()), graph.parameter(np.bool_, ())]
        inner = graph.body([*counters, *(args[i] for i in carried)], [go, *outputs])
    inputs = [None, start, *(values[i] for i in carried)]
    finals = iter(graph.add("Loop", inputs, [value.dtype for value in outputs], body=inner))
    for i in carried:
        values[i] = next(finals)
    for i, (axes, _, _) in filled.items():
        values[i] = write_rows(values[i], axes, next(finals), next(finals), "none")
    return values


RULES: dict[str, Rule] = {
    "case": _case,
    "optimization_barrier": lambda op: op.operands,
    "while": _while,
}
