"""Walks two traces of one function in step, and tags every value."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxdist._compat import jaxprs
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.steps.rows import _indexing, _totals
from jaxdist.steps.rows._draws import with_own_draws
from jaxdist.steps.rows._operation import Operation
from jaxdist.steps.rows._rules import RULES
from jaxdist.steps.rows._tags import (
    SAME,
    ZERO,
    Cause,
    Mixed,
    MixesError,
    Position,
    Rows,
    Same,
    Sized,
    Tag,
    Total,
    blame,
    join,
    of_constant,
    require,
)

_CUSTOM = ("custom_jvp_call", "custom_vjp_call")
_CALLS = ("jit", "closed_call", "eval_jaxpr", "remat2", *_CUSTOM)
_UNCHANGED = ("optimization_barrier", "device_put")
_KEEP_ZERO = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "copy", "stage")


def follow_rows(
    first: Any, second: Any, sizes: tuple[int, int], tags: Sequence[Tag], derivatives: bool = True
) -> list[Tag]:
    """Returns the tags of a function's outputs, given those of its inputs.

    Args:
        first: Its jaxpr for `sizes[0]` rows.
        second: Its jaxpr for `sizes[1]` rows.
        sizes: Both at least 2, since JAX treats an axis of size 1 in other ways.
        tags: One for each input.
        derivatives: Whether to examine custom derivatives too.
    """
    return _Walk(sizes, derivatives).jaxpr(first, second, tags)


@dataclasses.dataclass(frozen=True)
class _Walk:
    sizes: tuple[int, int]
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
        pairs = list(zip(a.eqns, b.eqns, strict=False))
        odd = next((e for e, t in pairs if _outline(e) != _outline(t)), None)
        if odd or (len(a.eqns), len(a.outvars)) != (len(b.eqns), len(b.outvars)):
            cause = Cause("is not the same at another batch size", odd or (a.eqns or b.eqns)[-1])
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
            return Mixed(Cause("depends on the batch size"))

        for eqn, twin in pairs:
            operands = list(map(read, eqn.invars, twin.invars))
            known.update(zip(eqn.outvars, self._tags(eqn, twin, operands), strict=True))
            twins.update(zip(eqn.outvars, twin.outvars, strict=True))
        return list(map(read, a.outvars, b.outvars))

    def _tags(self, eqn: Any, twin: Any, tags: list[Tag]) -> list[Tag]:
        op = Operation(eqn, twin, self.sizes)
        try:
            if op.name in _CALLS:
                return self._call(op, tags)
            if op.name in ("cond", "scan", "while"):
                return getattr(self, f"_{op.name}")(op, tags)
            return tags if op.name in _UNCHANGED else _primitive(op, tags)
        except MixesError as error:
            return [Mixed(op.cause(str(error)))] * len(eqn.outvars)

    def _bodies(self, op: Operation) -> list[tuple[Any, Any]]:
        return list(zip(jaxprs.bodies(op.eqn), jaxprs.bodies(op.twin), strict=True))

    def _call(self, op: Operation, tags: list[Tag]) -> list[Tag]:
        (bodies,) = self._bodies(op)
        results = self.jaxpr(*bodies, tags)
        if jaxprs.is_from_jax(bodies[0]):  # Its lines are those of whoever called it first.
            results = [_moved(tag, op.eqn, tags) for tag in results]
        if op.name in _CUSTOM and self.derivatives:
            if any(isinstance(tag, Mixed) for tag in results):
                return results
            if odd := next((t for t in (*tags, *results) if not isinstance(t, Same | Rows)), None):
                return [blame(odd, op.eqn)] * len(results)
            if op.name == "custom_vjp_call" or any(isinstance(tag, Rows) for tag in results):
                self._check_backward(op, tags, results)
        return results

    def _check_backward(self, op: Operation, tags: list[Tag], results: list[Tag]) -> None:
        """Raises unless a custom derivative keeps the rows apart and is linear.

        One that clips or normalizes is not: each replica's cotangents have a scale of their own.
        """
        what = "has a custom derivative that"
        try:
            first, second = map(_backward, (op.eqn, op.twin))
        except Exception:  # The user's rule may raise anything.
            raise MixesError(f"{what} cannot be examined") from None
        for pair in (*self._bodies(op), (first, second)):
            require(with_own_draws(*pair, 2) is pair[0], f"{what} draws random numbers")
        total = Total(self.sizes[0] / self.sizes[1], op.cause(what))
        inputs = [tags[i] for i in _differentiable(op.eqn.invars, op.params["num_consts"])]
        outputs = [results[i] for i in _differentiable(op.eqn.outvars)]

        def cotangent(tag: Tag, var: Any) -> Tag:
            if not isinstance(tag, Rows):
                return total
            return Rows(tag.axis, tag.inner or var.aval.shape[tag.axis] // self.sizes[0])

        given = list(map(cotangent, outputs, jaxprs.opened(first)[0].invars[len(tags) :]))
        found = follow_rows(first, second, self.sizes, [*tags, *given], derivatives=False)
        for tag, expected in zip(found, inputs, strict=True):
            joined = join(tag, expected if isinstance(expected, Rows) else total, op.eqn)
            require(isinstance(joined, Rows) or joined == total, f"{what} combines rows")
        if op.name == "custom_vjp_call":
            fixed = [SAME] * len(tags) + [total] * len(outputs)
            found = follow_rows(first, first, self.sizes, fixed, derivatives=False)
            require(set(found) <= {total, ZERO}, f"{what} is not linear")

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


def _primitive(op: Operation, tags: list[Tag]) -> list[Tag]:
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
        if not (isinstance(tag, Same | Rows) or (looks_up and i == 1 and type(tag) is Position)):
            return [blame(tag, op.eqn)] * count
    require(not jaxprs.uses_axis(op.eqn, REPLICA_AXIS), "combines the replicas' rows")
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
        return dataclasses.replace(tag, cause=Cause(tag.cause.what, eqn))
    return tag


def _differentiable(variables: Sequence[Any], skipped: int = 0) -> list[int]:
    types = enumerate(var.aval.dtype for var in variables)
    return [i for i, dtype in types if i >= skipped and jnp.issubdtype(dtype, jnp.inexact)]


def _backward(eqn: Any) -> Any:
    """Traces from an equation's operands and its results' cotangents to its operands'."""
    inputs = _differentiable(eqn.invars, eqn.params["num_consts"])
    outputs = _differentiable(eqn.outvars)

    def pull_back(operands: list[Any], cotangents: list[Any]) -> Any:
        def forward(*varied: Any) -> list[Any]:
            given = dict(enumerate(operands)) | dict(zip(inputs, varied, strict=True))
            results = jaxprs.apply(eqn, given.values())
            return [results[i] for i in outputs]

        return jax.vjp(forward, *(operands[i] for i in inputs))[1](cotangents)

    trace = jax.make_jaxpr(pull_back, axis_env=[(REPLICA_AXIS, 1)])
    return trace([var.aval for var in eqn.invars], [eqn.outvars[i].aval for i in outputs])
