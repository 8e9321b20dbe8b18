"""Finds the values that go into and come out of each module, as a program's operations go by."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxdist.program._scopes import levels

# Outside any module these leave a weight a weight, as when all are cast before the model is called.
WEIGHT_VIEWS = frozenset({"broadcast_in_dim", "convert", "dynamic_slice", "reshape"})


class Crossing(NamedTuple):
    """The way into or out of one call of a module."""

    module: str
    call: int
    leaving: bool


@dataclasses.dataclass
class Boundary:
    """The values that cross, and the module that is to blame if they are the first to differ."""

    values: list[Any]
    maker: str


def modules_of(scopes: Sequence[str], weights: Iterable[Sequence[str]]) -> list[str]:
    """Returns the module of each operation, given its scope and the weights that it reads.

    A plain function has no scopes, and Equinox's name only classes. There an operation counts
    towards the module that holds the latest weight to be read.
    """
    if any(scope and not scope.startswith("eqx.") for scope in scopes):
        return list(scopes)
    modules = [""]
    for names in weights:
        modules.append(names[0].rpartition(".")[0] if names else modules[-1])
    return modules[1:]


class Recording:
    """Notes operations on values of any type, which it tells apart by identity."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self._weights = {id(value): name for name, value in weights.items()}
        self._steps: list[tuple[str, Sequence[Any], Sequence[Any]]] = []
        self._fixed: dict[int, Any] = {}  # Constants and arithmetic on sizes.
        self._views: list[Any] = []  # Kept, so that no other value gets one's identity.

    def note(self, kind: str, scope: str, operands: Sequence[Any], results: Sequence[Any]) -> None:
        data = [value for value in operands if id(value) not in self._fixed]
        if kind == "get_dimension_size" or not (data or kind.endswith("iota")):
            self._fixed.update((id(value), value) for value in results)
        elif kind in WEIGHT_VIEWS and not scope and data and id(data[0]) in self._weights:
            self._weights[id(results[0])] = self._weights[id(data[0])]
            self._views.append(results[0])
        else:
            self._steps.append((scope, data, [x for x in results if all(x is not y for y in data)]))

    def note_copy(self, original: Any, copy: Any) -> None:
        if id(original) in self._fixed:
            self._fixed[id(copy)] = copy

    def boundaries(self, outputs: Sequence[Any]) -> dict[Crossing, Boundary]:
        """Returns them in the order in which they are crossed."""
        read = (
            [self._weights[id(x)] for x in step[1] if id(x) in self._weights]
            for step in self._steps
        )
        modules = modules_of([step[0] for step in self._steps], read)
        found: dict[Crossing, Boundary] = {}
        calls: collections.Counter[str] = collections.Counter()
        entered: list[Crossing] = []
        made_in: dict[int, list[Crossing]] = {}

        def cross(crossing: Crossing, value: Any, maker: str) -> None:
            if all(value is not other for other in found[crossing].values):
                found[crossing].values.append(value)
                found[crossing].maker = maker

        steps = [*zip(modules, self._steps, strict=True), ("", ("", outputs, ()))]
        for module, (_, operands, results) in steps:
            path = [".".join(levels(module)[: i + 1]) for i in range(len(levels(module)))]
            while [call.module for call in entered] != path[: len(entered)]:
                found[entered.pop()._replace(leaving=True)] = Boundary([], "")
            for name in path[len(entered) :]:
                entered.append(Crossing(name, calls[name], leaving=False))
                found[entered[-1]], calls[name] = Boundary([], ""), calls[name] + 1
            for value in (value for value in operands if id(value) in made_in):
                shared = [call for call in entered if call in made_in[id(value)]]
                for call in made_in[id(value)][len(shared) :]:
                    cross(call._replace(leaving=True), value, call.module)
                for call in entered[len(shared) :]:
                    cross(call, value, shared[-1].module if shared else "")
            made_in.update((id(value), entered.copy()) for value in results)
        return {crossing: boundary for crossing, boundary in found.items() if boundary.values}
