"""Walks two traces of one function in step, and tags every value."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxdist._compat.tracing import CALLS, CUSTOM_DERIVATIVES
from jaxdist.jaxprs import _source
from jaxdist.jaxprs import _walk as jaxprs
from jaxdist.jaxprs.rows import _indexing, _totals
from jaxdist.jaxprs.rows._draws import growing_draws
from jaxdist.jaxprs.rows._operation import Operation
from jaxdist.jaxprs.rows._rules import RULES
from jaxdist.jaxprs.rows._tags import (
    SAME,
    ZERO,
    Blame,
    Mixed,
    MixesError,
    RowIndex,
    Rows,
    Same,
    Sized,
    Tag,
    Total,
    blame,
    common_inner,
    join,
    of_constant,
    require,
)

_UNCHANGED = ("optimization_barrier", "device_put")
_MAY_BE_IDLE = ("broadcast_in_dim", "reshape")
_KEEP_ZERO = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "copy", "stage")


def follow_rows(
    first: Any,
    second: Any,
    sizes: tuple[int, int],
    tags: Sequence[Tag],
    axes: Sequence[Hashable],
    derivatives: bool = True,
) -> list[Tag]:
    """Returns the tags of a function's outputs, given those of its inputs.

    Args:
        first: Its jaxpr for `sizes[0]` rows, which are at least 2.
        second: Its jaxpr for `sizes[1]` rows. One row shows too little of what an operation does,
            so the tags then only count if `first` has also been followed beside a larger trace.
        sizes: Two different numbers.
        tags: One for each input.
        axes: The names of the replicas' mapped axis.
        derivatives: Whether to examine custom derivatives too.
    """
    return _RowWalk(sizes, tuple(axes), derivatives).jaxpr(first, second, tags)


@dataclasses.dataclass(frozen=True)
class _RowWalk:
    sizes: tuple[int, int]
    axes: tuple[Hashable, ...]
    derivatives: bool
    # Layers of one shape call the very same jaxprs.
    _seen: dict[Any, list[Tag]] = dataclasses.field(default_factory=dict)

    def jaxpr(self, first: Any, second: Any, tags: Sequence[Tag]) -> list[Tag]:
        key = (first, second, *tags)
        if (known := self._seen.get(key)) is not None:
            return known
        results = self._equations(first, second, tags)
        if all(isinstance(tag, Same | Rows) for tag in results):  # Others name their line.
            self._seen[key] = results
        return results

    def _equations(self, first: Any, second: Any, tags: Sequence[Tag]) -> list[Tag]:
        (a, constants), (b, twin_constants) = jaxprs.opened(first), jaxprs.opened(second)
        pairs = list(zip(a.eqns, _in_step(a, b) if self.sizes[1] == 1 else b.eqns, strict=False))
        odd = next((e for e, t in pairs if _outline(e) != _outline(t)), None)
        twinned = {id(twin) for _, twin in pairs}
        is_whole = len(pairs) == len(a.eqns) and all(id(twin) in twinned for twin in b.eqns)
        if odd or not is_whole or len(a.outvars) != len(b.outvars):
            cause = Blame("is not the same at another batch size", odd or (a.eqns or b.eqns)[-1])
            return [Mixed(cause)] * len(a.outvars)
        known: dict[Any, Tag] = dict(zip(a.invars, tags, strict=True))
        twins = dict(zip(a.invars, b.invars, strict=True))

        def read(var: Any, twin: Any) -> Tag:
            if isinstance(var, core.Literal) and isinstance(twin, core.Literal):
                return of_constant(var.val, twin.val)
            if not isinstance(var, core.Literal) and not isinstance(twin, core.Literal):
                if var in constants and twin in twin_constants:
                    return of_constant(constants[var], twin_constants[twin])
                if twins.get(var) is twin:
                    return known[var]
            return Mixed(Blame("depends on the batch size"))

        for eqn, twin in pairs:
            operands = list(map(read, eqn.invars, twin.invars))
            known.update(zip(eqn.outvars, self._tags(eqn, twin, operands), strict=True))
            twins.update(zip(eqn.outvars, twin.outvars, strict=True))
        return list(map(read, a.outvars, b.outvars))

    def _tags(self, eqn: Any, twin: Any, tags: list[Tag]) -> list[Tag]:
        op = Operation(eqn, twin, self.sizes)
        try:
            if op.name in CALLS:
                return self._call(op, tags)
            if op.name in ("cond", "scan", "while"):
                return getattr(self, f"_{op.name}")(op, tags)
            return tags if op.name in _UNCHANGED else _primitive(op, tags, self.axes)
        except MixesError as error:
            return [Mixed(op.cause(str(error)))] * len(eqn.outvars)

    def _bodies(self, op: Operation) -> list[tuple[Any, Any]]:
        return list(zip(jaxprs.bodies(op.eqn), jaxprs.bodies(op.twin), strict=True))

    def _call(self, op: Operation, tags: list[Tag]) -> list[Tag]:
        (bodies,) = self._bodies(op)
        if self.sizes[1] == 1 and _is_take_along_axis(op) and set(map(type, tags)) <= {Same, Rows}:
            inners = [tag.inner for tag in tags if isinstance(tag, Rows)]
            return [op.rows(common_inner(*inners)) if inners else SAME]
        results = self.jaxpr(*bodies, tags)
        if _source.is_from_jax(bodies[0]):  # Its lines are those of whoever called it first.
            results = [_moved(tag, op.eqn, tags) for tag in results]
        if self.sizes[1] == 1 and _is_softmax(op.eqn) and _is_softmax(op.twin):
            return results
        if op.name in CUSTOM_DERIVATIVES and self.derivatives:
            if any(isinstance(tag, Mixed) for tag in results):
                return results
            if odd := next((t for t in (*tags, *results) if not isinstance(t, Same | Rows)), None):
                return [blame(odd, op.eqn)] * len(results)
            return self._differentiated(op, tags, results)
        return results

    def _differentiated(self, op: Operation, tags: list[Tag], results: list[Tag]) -> list[Tag]:
        """Returns tags that also hold for a custom derivative, whose rule computes its own results.

        It must keep the rows apart, and be linear. One that clips or normalizes is not: each
        replica's cotangents have a scale of their own.
        """
        what = "has a custom derivative that"
        try:
            first, second = (_forward_and_backward(eqn, self.axes) for eqn in (op.eqn, op.twin))
        except Exception:  # The user's rule may raise anything.
            raise MixesError(f"{what} cannot be examined") from None
        for pair in (*self._bodies(op), (first, second)):
            require(not growing_draws(*pair), f"{what} draws random numbers")
        total = Total(self.sizes[0] / self.sizes[1], op.cause(what))
        inputs = [tags[i] for i in _differentiable(op.eqn.invars, op.params["num_consts"])]
        outputs = [results[i] for i in _differentiable(op.eqn.outvars)]

        def cotangent(tag: Tag, var: Any) -> Tag:
            if not isinstance(tag, Rows):
                return total
            return Rows(tag.axis, tag.inner or var.aval.shape[tag.axis] // self.sizes[0])

        plain, count = _RowWalk(self.sizes, self.axes, derivatives=False), len(results)
        given = list(map(cotangent, outputs, jaxprs.opened(first)[0].invars[len(tags) :]))
        found = plain.jaxpr(first, second, [*tags, *given])
        results = [join(a, b, op.eqn) for a, b in zip(results, found[:count], strict=True)]
        require(set(map(type, results)) <= {Same, Rows}, f"{what} combines rows")
        for tag, expected in zip(found[count:], inputs, strict=True):
            joined = join(tag, expected if isinstance(expected, Rows) else total, op.eqn)
            require(isinstance(joined, Rows) or joined == total, f"{what} combines rows")
        if op.name == "custom_vjp_call":
            found = plain.jaxpr(first, first, [SAME] * len(tags) + [total] * len(outputs))
            require(set(found[count:]) <= {total, ZERO}, f"{what} is not linear")
        return results

    def _cond(self, op: Operation, tags: list[Tag]) -> list[Tag]:
        if not isinstance(tags[0], Same):
            return [blame(tags[0], op.eqn)] * len(op.eqn.outvars)
        results, *others = (self.jaxpr(*pair, tags[1:]) for pair in self._bodies(op))
        for other in others:
            results = [join(a, b, op.eqn) for a, b in zip(results, other, strict=True)]
        return results

    def _scan(self, op: Operation, tags: list[Tag]) -> list[Tag]:
        require(op.params["length"] == op.twin.params["length"], "loops over the rows")
        require(op.params["reverse"] == op.twin.params["reverse"], "depends on the batch size")
        (bodies,) = self._bodies(op)
        constants, carried = jaxprs.scan_operands(op.eqn)
        stop = constants + carried
        tags = [*tags[:stop], *(_shifted(tag, -1, op) for tag in tags[stop:])]
        tags, results = self._repeated(op, bodies, tags, slice(constants, stop))
        return [*tags[constants:stop], *(_shifted(tag, 1, op) for tag in results[carried:])]

    def _while(self, op: Operation, tags: list[Tag]) -> list[Tag]:
        test, body = self._bodies(op)
        skipped, constants = op.params["cond_nconsts"], op.params["body_nconsts"]
        settled, _ = self._repeated(op, body, tags[skipped:], slice(constants, None))
        carry = settled[constants:]
        (goes_on,) = self.jaxpr(*test, [*tags[:skipped], *carry])
        return carry if isinstance(goes_on, Same) else [blame(goes_on, op.eqn)] * len(carry)

    def _repeated(
        self, op: Operation, bodies: tuple[Any, Any], tags: list[Tag], carry: slice
    ) -> tuple[list[Tag], list[Tag]]:
        """Returns the tags of a loop body's inputs and outputs, once they hold in every round."""
        tags = list(tags)
        while True:
            results = self.jaxpr(*bodies, tags)
            joined = [join(a, b, op.eqn) for a, b in zip(tags[carry], results, strict=False)]
            if joined == tags[carry]:
                return tags, results
            tags[carry] = joined


def _primitive(op: Operation, tags: list[Tag], axes: Sequence[Hashable]) -> list[Tag]:
    count = len(op.eqn.outvars)
    tags = _indexing.without_idle_start(op, tags)
    op.require_same_params()
    if any(isinstance(tag, Total) for tag in tags):
        require(op.params.get("start_indices") == op.twin.params.get("start_indices"))
        return [_totals.continued(op, tags)] * count
    if special := _totals.started(op, tags) or _indexing.position(op, tags):
        return [special]
    if op.name in ("convert_element_type", "stage") and isinstance(tags[0], Sized):
        return tags

    looks_up = op.name == "gather" or op.name.startswith("scatter")
    for i, tag in enumerate(tags):
        if not (isinstance(tag, Same | Rows) or (looks_up and i == 1 and type(tag) is RowIndex)):
            return [blame(tag, op.eqn)] * count
    require(not jaxprs.uses_axis(op.eqn, *axes), "combines the replicas' rows")
    require(not op.eqn.effects, "has a side effect")
    grows = [bool(op.result_grows(i)) for i in range(count)]
    if all(isinstance(tag, Same) for tag in tags) and not any(grows):
        for key in ("start_indices", "sizes"):
            require(op.params.get(key) == op.twin.params.get(key), "depends on the batch size")
        return [ZERO if op.name in _KEEP_ZERO and tags == [ZERO] else SAME] * count
    if looks_up:
        return [_indexing.lookup(op, tags)]
    require(op.name in RULES, "is not known to keep the rows apart")
    inner = RULES[op.name](op, [tag if isinstance(tag, Rows) else None for tag in tags])
    # A result may fail to grow and yet go unused, as the gradient of attention's bias does.
    mixed = Mixed(op.cause("combines rows"))
    results = [op.rows(inner, i) if grown else mixed for i, grown in enumerate(grows)]
    require(all(grows) or op.name != "split")
    return list(results)


def _outline(eqn: Any) -> tuple[Any, ...]:
    return eqn.primitive, len(eqn.invars), len(eqn.outvars)


def _in_step(first: Any, single: Any) -> list[Any]:
    """Returns the equations of a trace of one row, with those that JAX left out for doing nothing.

    Such a stand-in has its operand as its result.
    """
    twins, rest = dict(zip(first.invars, single.invars, strict=False)), single.eqns[::-1]
    found = []
    for eqn in first.eqns:
        is_idle = eqn.primitive.name in _MAY_BE_IDLE and isinstance(eqn.invars[0], core.Var)
        if is_idle and (operand := twins.get(eqn.invars[0])) is not None:
            is_kept = rest and (rest[-1].primitive, rest[-1].invars) == (eqn.primitive, [operand])
            keeps_axes = eqn.invars[0].aval.ndim == eqn.outvars[0].aval.ndim
            if keeps_axes and not is_kept:
                rest.append(eqn.replace(invars=[operand], outvars=[operand]))
        if rest:
            found.append(rest.pop())
            twins.update(zip(eqn.outvars, found[-1].outvars, strict=False))
    return found


def _is_take_along_axis(op: Operation) -> bool:
    """JAX builds another gather for an axis of size 1, which picks the same numbers."""
    calls = [(eqn.params.get("name"), *jaxprs.bodies(eqn)) for eqn in (op.eqn, op.twin)]
    return all(name == "take_along_axis" and _source.is_from_jax(body) for name, body in calls)


def _is_softmax(eqn: Any) -> bool:
    """JAX's derivative of it sums over each axis of size 1, which changes no number."""
    rule = getattr(eqn.params.get("jvp_jaxpr_fun"), "debug_info", None)
    is_named = getattr(rule, "func_name", None) == "_softmax_jvp"
    return is_named and _source.is_from_jax(jaxprs.bodies(eqn)[0])


def _shifted(tag: Tag, by: int, op: Operation) -> Tag:
    """Returns the tag of a slice of a scanned array, or with `by=1`, of the stacked slices."""
    if isinstance(tag, Rows):
        return Rows(tag.axis + by, tag.inner)
    return tag if isinstance(tag, Same | Total) else blame(tag, op.eqn)


def _moved(tag: Tag, eqn: Any, operands: Sequence[Tag]) -> Tag:
    """Blames the call `eqn` for what went wrong inside it."""
    tags = [*operands, *(operand.mixed for operand in operands if isinstance(operand, Total))]
    earlier = [known.cause for known in tags if isinstance(known, Mixed | Total)]
    if isinstance(tag, Mixed | Total) and not any(tag.cause is cause for cause in earlier):
        return dataclasses.replace(tag, cause=Blame(tag.cause.what, eqn))
    return tag


def _differentiable(variables: Sequence[Any], skipped: int = 0) -> list[int]:
    types = enumerate(var.aval.dtype for var in variables)
    return [i for i, dtype in types if i >= skipped and jnp.issubdtype(dtype, jnp.inexact)]


def _forward_and_backward(eqn: Any, axes: Sequence[Hashable]) -> Any:
    """Traces a call as `jax.grad` runs it.

    The jaxpr takes the operands and the results' cotangents, and gives the results and the
    operands' cotangents.
    """
    inputs = _differentiable(eqn.invars, eqn.params["num_consts"])
    outputs = _differentiable(eqn.outvars)

    def both(operands: list[Any], cotangents: list[Any]) -> Any:
        def forward(*varied: Any) -> tuple[list[Any], list[Any]]:
            given = dict(enumerate(operands)) | dict(zip(inputs, varied, strict=True))
            results = jaxprs.apply(eqn, given.values())
            return [results[i] for i in outputs], results

        _, pull_back, results = jax.vjp(forward, *(operands[i] for i in inputs), has_aux=True)
        return results, pull_back(cotangents)

    trace = jax.make_jaxpr(both, axis_env=[(name, 1) for name in axes])
    return trace([var.aval for var in eqn.invars], [eqn.outvars[i].aval for i in outputs])
