"""Finds the sizes at which a trace with dynamic sizes is wrong, and makes calls refuse them.

JAX takes `==` on a dynamic size to be false, so a trace of `if x.shape[0] == 1` holds one branch.
JAX's own code compares sizes too, and many branches are only shortcuts. So the function is traced
again with each equality true, and the sizes are refused unless it then computes the same. For a
branch of the model's own, the operations must show that, since no trial tries every value.
"""

import collections
import contextlib
import dataclasses
import heapq
import itertools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax

from jaxdist._compat import sizes as compat
from jaxdist.program import _agreement, _equalities, tracing
from jaxdist.program._equalities import Equality, Sizes
from jaxdist.program._questions import Questions
from jaxdist.program._signature import Signature
from jaxdist.program._spec import SYMBOL, InputSpec, Variable, symbols

_SMALL, _LARGE = 3, 37  # Where sizes start that the equalities leave free.
_MAX_PAIRED = 4
_MAX_CASES = 500
_MAX_CASES_BY_CHANCE = 24  # Of equalities that are combined though nothing suggests it.

Case = frozenset[Equality]  # Equalities that hold together.
Asked = collections.Counter[Equality]


@dataclasses.dataclass(frozen=True)
class _Function:
    fn: Callable[..., Any]
    specs: Sequence[Any]
    variables: Mapping[str, Any]
    parameters: Sequence[str]
    constraints: Sequence[str]

    def trace(self, pretended: Sizes | None = None) -> tuple[tracing.Traced, Questions]:
        """Returns the trace, and the equalities that it took to be false though they may hold."""
        inputs, _ = tracing.describe_inputs(self.specs, self.parameters)
        scope, heard = tracing.new_scope(self.specs, inputs, self.constraints), Questions(pretended)
        with compat.watching(scope, heard):
            traced = tracing.trace(self.fn, self.specs, self.variables, self.parameters, (), scope)
        possible = {e: n for e, n in heard.asked.items() if compat.can_be_zero(e.difference)}
        heard.asked = Asked(possible)
        return traced, heard

    def narrowed(self, signature: Signature, sizes: Mapping[str, int | str]) -> "_Function":
        """Returns the function with numbers or other names in the place of dynamic sizes."""

        def text(expression: str) -> str:
            return SYMBOL.sub(lambda name: str(sizes[name[0]]), expression)

        def size(dim: int | str) -> Any:
            return dim if isinstance(dim, int) else jax.export.symbolic_shape(text(dim))[0]

        def spec(variable: Variable) -> InputSpec:
            return InputSpec(list(map(size, variable.dims)), variable.dtype, variable.name)

        specs = tracing.fill(self.specs, list(map(spec, signature.inputs)))
        constraints = [c for c in map(text, signature.constraints) if symbols([c])]
        return dataclasses.replace(self, specs=specs, constraints=constraints)


def _dictated(case: Case, points: Sequence[Sizes]) -> dict[str, int | str]:
    """Returns a number or a name for each size, with which the case is always true."""
    sizes: dict[str, int | str] = {name: name for name in points[0]}
    for equality in sorted(case, key=lambda each: not each.joins_names):
        tied = {sizes[name] for name in compat.names_in(equality.difference)}
        for name in [name for name, size in sizes.items() if size in tied]:
            sizes[name] = min(tied) if equality.joins_names else points[-1][name]
    return sizes


class _CaseSearch:
    """Tries each equality, and then several together, as `a == 1 and b == 1` needs."""

    def __init__(
        self, function: _Function, general: tracing.Traced, results: Collection[str] | None
    ) -> None:
        self._function, self._general, self._results = function, general, results
        self._names = symbols(size for v in general.signature.inputs for size in v.dims)
        # These are always tried, since `len({a, b})` and `isinstance(a, int)` compare nothing.
        sizes = [jax.export.symbolic_shape(name, scope=general.scope)[0] for name in self._names]
        pairs = [*itertools.combinations(sizes[:_MAX_PAIRED], 2), *((size, 1) for size in sizes)]
        self._own: set[Equality] = set()
        self._known = {Equality.of(a, b) for a, b in pairs if compat.is_symbolic(a - b)}

    def _points(self, case: Case) -> list[Sizes]:
        """Returns small and large sizes of the case, at which no other equality need hold."""
        shapes = (aval.shape for aval in self._general.jaxpr.in_avals)
        derived = [size - 1 for shape in shapes for size in shape if compat.is_symbolic(size)]
        bounds, found = [*compat.bounds_of(self._general.scope), *derived], []
        for start in (_SMALL, _LARGE):
            near = {name: start + 2 * i for i, name in enumerate(self._names)}
            if (point := _equalities.solve(case, self._known - case, bounds, near)) is None:
                break
            found.append(point)
        return found

    def _confirmed(self, function: _Function, heard: Questions) -> Asked:
        """Leaves out what only collisions in JAX's caches compared, which do not recur."""
        asked = heard.asked
        self._own |= heard.own
        if not asked.keys() <= self._known:
            asked &= function.trace()[1].asked
        self._known |= asked.keys()
        return asked

    def _same_operations(self, sizes: Mapping[str, Any], point: Sizes) -> tuple[bool, Asked]:
        asked = Asked()
        with contextlib.suppress(Exception):  # The function may raise anything in a branch.
            function = self._function.narrowed(self._general.signature, sizes)
            special, heard = function.trace()
            asked = self._confirmed(function, heard)
            return _agreement.by_structure(self._general, special, point, self._results), asked
        return False, asked

    def _same_path(self, point: Sizes) -> bool:
        """Whether the model's own comparisons leave its operations as they are, at these sizes."""
        if not self._own:
            return True
        with contextlib.suppress(Exception):
            pretended, _ = self._function.trace(point)
            return _agreement.by_structure(self._general, pretended, point, self._results)
        return False

    def serves_other_sizes(self, wrong: Collection[Case]) -> bool:
        """Whether the trace is right at sizes that are nothing special, as it then is at most."""
        points = self._points(frozenset())
        if not points or any(all(e.holds(points[-1]) for e in case) for case in wrong):
            return True
        return self._same_operations(points[-1], points[-1])[0] or self._same_values(frozenset())

    def _same_values(self, case: Case) -> bool:
        general, variables = self._general, self._function.variables
        for sizes in self._points(case):  # The small ones may be too small for a convolution.
            if _agreement.can_run(general, sizes):
                with contextlib.suppress(Exception):
                    fixed, _ = self._function.narrowed(general.signature, sizes).trace()
                    return _agreement.by_value(general, fixed, variables, self._results)
        return False

    def wrong_cases(self, heard: Questions) -> list[Case]:
        first = self._confirmed(self._function, heard)
        # An entry: whether nothing suggests the case, its size, its equalities, and what was asked
        # without the last one.
        queue = [(False, 1, [each], i, first) for i, each in enumerate(sorted(self._known))]
        order, wrong = itertools.count(len(queue)), list[Case]()
        tried: list[dict[str, int | str]] = []
        while queue:
            by_chance, _, equalities, _, before = heapq.heappop(queue)
            if by_chance and len(tried) >= _MAX_CASES_BY_CHANCE:
                break
            case = frozenset(equalities)
            if any(each <= case for each in wrong) or not (points := self._points(case)):
                continue
            refused = any(all(e.holds(p) for e in each for p in points) for each in wrong)
            if refused or (sizes := _dictated(case, points)) in tried:
                continue
            tried.append(sizes)
            if len(tried) > _MAX_CASES:
                raise ValueError(
                    f"The model compares its dynamic sizes in more than {_MAX_CASES} ways, too "
                    "many to check. Fix some of the sizes, or give those that are equal one name."
                )
            same, asked = self._same_operations(sizes, points[-1])
            if not (same or (self._same_path(points[-1]) and self._same_values(case))):
                wrong.append(case)
                continue
            for each in asked:
                entry = asked[each] <= before[each], len(case) + 1, sorted({*case, each})
                heapq.heappush(queue, (*entry, next(order), asked))
        return wrong


def trace(
    fn: Callable[..., Any],
    specs: Sequence[Any],
    variables: Mapping[str, Any],
    parameters: Sequence[str],
    constraints: Sequence[str] = (),
    kept: Callable[[Sequence[Variable]], Collection[int]] | None = None,
) -> tracing.Traced:
    """As `tracing.trace`, with a constraint against each branch that the trace lacks.

    `kept` chooses the positions of the results that matter, if not all do.
    """
    function = _Function(fn, specs, variables, parameters, constraints)
    general, heard = function.trace()
    outputs = general.signature.outputs[: general.signature.results]
    results = None if kept is None else [outputs[i].name for i in kept(outputs)]
    search = _CaseSearch(function, general, results)
    if not (wrong := search.wrong_cases(heard)):
        return general
    if not search.serves_other_sizes(wrong):
        raise ValueError(
            "The model computes something else when its sizes are numbers than when they are "
            "dynamic, as it would after isinstance(size, int) or str(size). Remove that test, or "
            "give the sizes fixed values in the spec."
        )
    unsaved = {
        _equalities.excluding(case): " and ".join(each.text for each in sorted(case))
        for case in wrong
    }
    warnings.warn(
        f"The model takes another branch where {', or where '.join(unsaved.values())}. A program "
        "holds one branch, so its calls will refuse those sizes. To serve them too, choose with an "
        "array, as in jnp.where(jnp.array(size) == 1, a, b), or save a function for them whose "
        "spec has fixed sizes or shared names.",
        stacklevel=2,
    )
    traced, _ = dataclasses.replace(function, constraints=[*constraints, *unsaved]).trace()
    signature = dataclasses.replace(traced.signature, branches=tuple(unsaved.items()))
    return dataclasses.replace(traced, signature=signature)
