"""Turns terms into nodes again."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdist._compat import sizes as compat
from jaxdist.export.onnx import _arrays as arrays
from jaxdist.export.onnx._graph import Body, OnnxGraph, Value, cast, node
from jaxdist.export.onnx.patterns._inference import at_least
from jaxdist.export.onnx.patterns._terms import Subgraph, Term, in_order


def _floor_divide(a: Any, b: Any) -> Value:
    return (a - node("Mod", a, b)) / b


_OPERATIONS = {
    "add": lambda a, b: a + b,
    "floordiv": _floor_divide,
    "max": arrays.maximum,
    "min": arrays.minimum,
    "mod": functools.partial(node, "Mod"),
    "mul": lambda a, b: b if a == 1 else a * b,
}


def _relative(target: Sequence[Any], source: Sequence[Any] | None) -> list[int] | None:
    """Returns a shape as numbers, if it can be: Reshape reads 0 as "as it is", -1 as "the rest"."""
    if not all(at_least(size, 1) for size in target):
        return None
    kept = [
        i for i, pair in enumerate(zip(target, source or (), strict=False)) if pair[0] == pair[1]
    ]
    numbers = [n if isinstance(n, int) else 0 if i in kept else -1 for i, n in enumerate(target)]
    return numbers if numbers.count(-1) < 2 else None


class Writer:
    """Adds terms to a graph.

    Attributes:
        values: What each term has become.
    """

    def __init__(self, graph: OnnxGraph, inputs: Mapping[Term, Value]) -> None:
        self._graph, self._inputs = graph, inputs
        self.values: dict[Any, Any] = {None: None, **inputs}
        self._names: dict[Term, list[str]] = {}
        self._scopes: dict[Any, list[Term]] = collections.defaultdict(list)

    def write(self, outputs: Sequence[Term], names: Sequence[str] = ()) -> list[Value]:
        """A result that is made under its output's name need not be copied to that output."""
        self._names = {term: [name] for term, name in zip(outputs, names, strict=False)}
        for term in in_order(outputs):
            self._scopes[term.scope].append(term)
        self._write_scope(None)
        return [self.values[term] for term in outputs]

    def _write_scope(self, scope: Any) -> None:
        for term in self._scopes.pop(scope, []):
            if term not in self.values and term.kind != "parameter":
                self._graph.label = term.label
                self.values[term] = self._value(term)

    def _value(self, term: Term) -> Any:
        graph, inputs = self._graph, [self.values[x] for x in term.inputs]
        if term.kind == "constant":
            if not term.name:
                return graph.constant(term.array, term.dtype)
            name = term.name if term.is_weight else graph.new_name(f"{term.name}.folded")
            return graph.weight(name, term.array)
        if term.kind == "sizes":
            return self._sizes(term)
        if term.kind == "result":
            return inputs[0][term.attributes["index"]]
        is_relative = term.kind == "Reshape" and term.inputs[1].kind == "sizes"
        if is_relative and (numbers := _relative(term.inputs[1].entries, term.inputs[0].shape)):
            inputs[1] = graph.constant(numbers, np.int64)
        attributes: dict[str, Any] = {
            key: self._body(value) if isinstance(value, Subgraph) else value
            for key, value in term.attributes.items()
        }
        if term.kind == "Reshape" and all(at_least(n, 1) for n in term.inputs[1].entries or [0]):
            attributes.pop("allowzero", None)
        if "dtypes" in attributes:
            return graph.add(term.kind, inputs, attributes.pop("dtypes"), **attributes)
        return graph.add(term.kind, inputs, [term.dtype], self._names.get(term, ()), **attributes)[
            0
        ]

    def _body(self, body: Subgraph) -> Body:
        def typed(term: Term) -> Value:
            value = self.values[term]
            return value if term.shape is None else value.shaped(arrays.static(term.shape))

        label = self._graph.label
        with self._graph.scope():
            self.values.update({x: self._graph.parameter(x.dtype, ()) for x in body.parameters})
            self._write_scope(body.scope)
            self._graph.label = label
            return self._graph.body([*map(typed, body.parameters)], [*map(typed, body.outputs)])

    def _sizes(self, term: Term) -> Value:
        parts = [compat.value_at(size, self._symbols, _OPERATIONS) for size in term.entries or ()]
        listed = [part if isinstance(part, Value) else [part] for part in parts]
        flat: Any = listed[0] if len(listed) == 1 else node("Concat", *listed, axis=0)
        if term.shape == ():
            flat = node("Squeeze", flat, [0])
        elif term.shape != (len(parts),):
            flat = node("Reshape", flat, list(term.shape or ()))
        return cast(flat, term.dtype)

    @functools.cached_property
    def _symbols(self) -> dict[str, Value]:
        """Each dynamic size, as a vector of one. JAX takes only sizes that are linear in them."""
        axes = [
            (size, node("Gather", node("Shape", value, dtype=np.int64), [axis]))
            for term, value in self._inputs.items()
            for axis, size in enumerate(term.shape or ())
            if compat.is_symbolic(size)
        ]
        found: dict[str, Any] = {}
        for size, actual in sorted(axes, key=lambda axis: len(str(axis[0]))) * len(axes):
            if len(unknown := compat.names_in(size) - found.keys()) == 1:
                (name,), ones = unknown, dict.fromkeys(compat.names_in(size), 1)
                step = int(compat.value_at(size, ones | {name: 2}) - compat.value_at(size, ones))
                rest = size - step * compat.symbol(name, size)
                shifted = (
                    actual if rest == 0 else actual - compat.value_at(rest, found, _OPERATIONS)
                )
                found[name] = shifted if step == 1 else shifted / step
        return found
