"""Finds the outputs of a jaxpr that treat many weights alike, element by element.

An optimizer is written for a tree, so it repeats its arithmetic for each weight. Where that
arithmetic is element-wise, it can run once on all those weights laid end to end, or on a slice of
them, and give the same numbers. Reading this from the jaxpr keeps masks, clipping by a global
norm and schedules right without knowing any optimizer.
"""

import collections
import dataclasses
import functools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxdist._compat.tracing import CALLS
from jaxdist.jaxprs._walk import bodies, opened

_ELEMENTWISE = frozenset(
    {
        *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp", "square"),
        *("sqrt", "rsqrt", "pow", "integer_pow", "exp", "expm1", "log", "log1p", "tanh"),
        *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "is_finite", "select_n"),
        *("convert_element_type", "copy", "stop_gradient"),
    }
)


class Slot(NamedTuple):
    """Marks an input as one of the arrays that belong to a weight, such as its gradient."""

    kind: str
    weight: str


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """An element-wise expression in slots and scalars. Equal formulas are one object."""

    source: Any  # A slot's name, a NumPy scalar, a scalar variable of the jaxpr, or a primitive.
    params: tuple[tuple[str, Any], ...] = ()
    operands: tuple["Formula", ...] = ()


class _Term(NamedTuple):
    formula: Formula
    weight: str | None = None  # Whose slots it reads. With none, all its elements are equal.
    shape: tuple[int, ...] = ()  # Of that weight.


class Analysis:
    """The formulas of a jaxpr's outputs, given the role of each input."""

    def __init__(self, closed: core.ClosedJaxpr, roles: Sequence[Slot | None]) -> None:
        self._formulas: dict[Hashable, Formula] = {}
        self._scalars: dict[Formula, core.Var] = {}  # Those that the jaxpr computes anyway.
        avals: Sequence[Any] = closed.in_avals
        inputs = [
            _Term(self._intern(role.kind, role.kind), role.weight, aval.shape) if role else None
            for role, aval in zip(roles, avals, strict=True)
        ]
        self._sums: dict[core.Var, _Term] = {}  # Over all elements of one weight's formula.
        self._outputs = self._walk(closed.jaxpr, inputs, outermost=True)
        self._totals = _totals(closed.jaxpr, self._sums)

    def formula(self, output: int, weight: str) -> Formula | None:
        """Returns how an output follows from the slots of `weight`, if it is element-wise."""
        value = self._outputs[output]
        return value.formula if value and value.weight in (weight, None) else None

    def totals(self, weights: Collection[str]) -> list[tuple[Formula, list[core.Var]]]:
        """Returns the formulas that are summed over all those weights, as for a global norm.

        Each comes with the variables that hold the weights' own sums. Only their total is read.
        """
        found = self._totals.items()
        return [
            (f, [own[w] for w in weights]) for (_, f), own in found if own.keys() >= set(weights)
        ]

    def scalars(self, formulas: Iterable[Formula]) -> list[core.Var]:
        """Returns the variables of the jaxpr whose values `evaluate` needs."""
        seen: dict[Formula, None] = {}
        pending = list(formulas)
        while pending:
            if (formula := pending.pop()) not in seen:
                seen[formula] = None
                pending += () if formula in self._scalars else formula.operands
        return [self._scalars[formula] for formula in seen if formula in self._scalars]

    def evaluate(
        self,
        formulas: Sequence[Formula],
        slots: Mapping[str, jax.Array],
        scalars: Mapping[core.Var, jax.Array],
    ) -> list[jax.Array]:
        """Applies formulas to slots of any one shape."""

        @functools.cache
        def value(formula: Formula) -> Any:
            if formula in self._scalars:
                return scalars[self._scalars[formula]]
            if not formula.operands:
                return slots[formula.source] if isinstance(formula.source, str) else formula.source
            operands = jnp.broadcast_arrays(*map(value, formula.operands))
            return formula.source.bind(*operands, **dict(formula.params))

        shape = next(iter(slots.values())).shape
        return [jnp.broadcast_to(value(formula), shape) for formula in formulas]

    def _intern(self, key: Hashable, *fields: Any) -> Formula:
        return self._formulas.setdefault(key, Formula(*fields))

    def _walk(
        self, jaxpr: core.Jaxpr, inputs: Sequence[_Term | None], outermost: bool = False
    ) -> list[_Term | None]:
        values: dict[core.Var, _Term | None] = {}

        def read(atom: Any) -> _Term | None:
            aval = atom.aval
            if not isinstance(atom, core.Literal):
                return values.get(atom)
            if aval.shape:
                return None
            constant = np.asarray(atom.val, aval.dtype)
            return _Term(self._intern((constant.dtype, constant.tobytes()), constant))

        def write(variables: Sequence[Any], results: Sequence[_Term | None]) -> None:
            for var, value in zip(variables, results, strict=True):
                is_scalar = getattr(var.aval, "shape", None) == ()
                if outermost and is_scalar and not isinstance(var, core.DropVar):
                    value = value or _Term(Formula(var))
                    if value.weight is None:
                        self._scalars.setdefault(value.formula, var)
                values[var] = value

        write(jaxpr.invars, inputs)
        for eqn in jaxpr.eqns:
            operands = [read(atom) for atom in eqn.invars]
            is_sum = eqn.primitive.name == "reduce_sum" and not eqn.outvars[0].aval.shape  # type: ignore[attr-defined]
            if outermost and is_sum and operands[0] and operands[0].weight:
                self._sums[eqn.outvars[0]] = operands[0]
            if eqn.primitive.name in CALLS:
                write(eqn.outvars, self._walk(opened(bodies(eqn)[0])[0], operands))
            else:
                write(eqn.outvars, [self._apply(eqn, operands)] * len(eqn.outvars))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, eqn: Any, operands: Sequence[_Term | None]) -> _Term | None:
        known = [operand for operand in operands if operand]
        if len(known) < len(operands):
            return None
        owners = {(operand.weight, operand.shape) for operand in known if operand.weight}
        if eqn.primitive.name == "broadcast_in_dim" and not owners:
            return known[0]
        if eqn.primitive.name not in _ELEMENTWISE or len(owners) > 1:
            return None
        if any(shape != eqn.outvars[0].aval.shape for _, shape in owners):
            return None
        fields = (eqn.primitive, tuple(eqn.params.items()), tuple(o.formula for o in known))
        return _Term(self._intern(fields, *fields), *next(iter(owners), (None, ())))


def _totals(jaxpr: Any, sums: Mapping[Any, _Term]) -> dict[tuple[int, Formula], dict[Any, Any]]:
    """Groups the weights' sums by their formula, and by the total that they are only added into."""
    read = [*jaxpr.outvars, *(var for eqn in jaxpr.eqns for var in eqn.invars)]
    uses, total = collections.Counter(map(id, read)), dict[int, int]()
    for eqn in reversed(jaxpr.eqns):
        if eqn.primitive.name == "add" and not eqn.outvars[0].aval.shape:
            root = total.get(id(eqn.outvars[0]), id(eqn.outvars[0]))
            total |= {id(var): root for var in eqn.invars if uses[id(var)] == 1}
    found: dict[tuple[int, Formula], dict[Any, Any]] = collections.defaultdict(dict)
    for var, term in sums.items():
        found[total.get(id(var), id(var)), term.formula][term.weight] = var
    return found
