"""Finds the variables of a jaxpr that only repeat one of its inputs.

Flax's transforms return all of a module's arrays, changed or not, so a new tracer does not show
that an array has a new value.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from jax.extend import core

from jaxdist._compat.tracing import CALLS
from jaxdist.jaxprs._walk import bodies, equations, opened, scan_operands

_IDENTITIES = ("copy", "stop_gradient", "sharding_constraint", "reshard", "name")
_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")
_COPIES = (*_IDENTITIES, *_RESHAPES, "transpose", "convert_element_type")


class Origin(NamedTuple):
    """The input whose numbers a variable holds.

    Attributes:
        place: The input's position.
        order: The order of its axes; "reshaped" if only its shape is another one; and "loose" if
            it may also be rounded, repeated or in any order.
    """

    place: int
    order: tuple[int, ...] | Literal["reshaped", "loose"]

    @property
    def is_exact(self) -> bool:
        return isinstance(self.order, tuple) and list(self.order) == sorted(self.order)


def is_copy(eqn: core.JaxprEqn) -> bool:
    """Whether an equation only repeats, rearranges or casts its operand."""
    return eqn.primitive.name in _COPIES


def origins(jaxpr: Any) -> Callable[[Any], Origin | None]:
    """Returns a function that gives a variable's origin, also through calls, branches and loops."""
    inner, _ = opened(jaxpr)
    known = {id(var): _whole(i, var) for i, var in enumerate(inner.invars)}
    for eqn in inner.eqns:
        if any(id(var) in known for var in eqn.invars):
            for var, step in zip(eqn.outvars, _through(eqn), strict=True):
                if step and (source := known.get(id(eqn.invars[step.place]))):
                    found = _followed_by(source, step)
                    is_back = found.order == "reshaped" and (
                        var.aval.shape == inner.invars[found.place].aval.shape  # type: ignore[attr-defined]
                    )
                    known[id(var)] = _whole(found.place, var) if is_back else found
    return lambda var: known.get(id(var))


def output_origins(jaxpr: Any) -> list[Origin | None]:
    return list(map(origins(jaxpr), opened(jaxpr)[0].outvars))


def forwarded(jaxpr: Any) -> list[int | None]:
    """Returns for each output the position of the input that it equals, if that can be seen."""
    return [found.place if found and found.is_exact else None for found in output_origins(jaxpr)]


def scanned_inputs(jaxpr: Any) -> set[int]:
    """Returns the places of the inputs that a scan takes apart, such as stacked layers."""
    origin, found = origins(jaxpr), set[int]()
    for eqn in equations(jaxpr):
        operands = eqn.invars[sum(scan_operands(eqn)) :] if eqn.primitive.name == "scan" else []
        for body in bodies(eqn):
            count = len(opened(body)[0].invars)
            operands = [*operands, *(eqn.invars[i - count] for i in scanned_inputs(body))]
        found.update(source.place for source in map(origin, operands) if source)
    return found


def zero_outputs(jaxpr: Any) -> list[bool]:
    """Says of each output whether it only repeats a literal whose bits are all zero."""
    inner, zeros = opened(jaxpr)[0], set()

    def is_zero(var: Any) -> bool:
        if isinstance(var, core.Literal):
            is_number = isinstance(getattr(var.aval, "dtype", None), np.dtype)
            return is_number and not any(np.asarray(var.val).tobytes())
        return var in zeros

    for eqn in inner.eqns:
        if is_copy(eqn) and is_zero(eqn.invars[0]):
            zeros.add(eqn.outvars[0])
    return [is_zero(var) for var in inner.outvars]


def _whole(place: int, var: Any) -> Origin:
    return Origin(place, tuple(range(len(getattr(var.aval, "shape", ())))))


def _followed_by(first: Origin, second: Origin) -> Origin:
    if isinstance(first.order, tuple) and isinstance(second.order, tuple):
        return Origin(first.place, tuple(first.order[axis] for axis in second.order))
    keeps_order = all(step.is_exact or step.order == "reshaped" for step in (first, second))
    return Origin(first.place, "reshaped" if keeps_order else "loose")


def _through(eqn: Any) -> list[Origin | None]:
    """Returns the origin of each of an equation's outputs among its operands."""
    name = eqn.primitive.name
    if is_copy(eqn):
        return [_of_copy(eqn)]
    if name == "optimization_barrier":
        return [_whole(i, var) for i, var in enumerate(eqn.invars)]
    if name in CALLS:
        return _of_body(eqn, bodies(eqn)[0])
    if name == "cond":
        branches = zip(*(_of_body(eqn, body) for body in bodies(eqn)), strict=True)
        return [found[0] if len(set(found)) == 1 else None for found in branches]
    if name == "while":
        return _carried(_of_body(eqn, bodies(eqn)[1]), len(eqn.invars) - len(eqn.outvars))
    if name == "scan":
        inner, (constants, carried) = _of_body(eqn, bodies(eqn)[0]), scan_operands(eqn)
        stacked = (_stacked(found, constants + carried) for found in inner[carried:])
        return [*_carried(inner[:carried], constants), *stacked]
    return [None] * len(eqn.outvars)


def _of_copy(eqn: Any) -> Origin:
    name, old, new = eqn.primitive.name, eqn.invars[0].aval, eqn.outvars[0].aval
    if name == "transpose":
        return Origin(0, tuple(eqn.params["permutation"]))
    moves_axes = name == "reshape" and eqn.params["dimensions"] is not None
    if moves_axes or (old.dtype, old.size) != (new.dtype, new.size):
        return Origin(0, "loose")
    return Origin(0, "reshaped") if name in _RESHAPES else _whole(0, eqn.invars[0])


def _of_body(eqn: Any, body: Any) -> list[Origin | None]:
    skipped = len(eqn.invars) - len(opened(body)[0].invars)
    return [found and found._replace(place=found.place + skipped) for found in output_origins(body)]


def _carried(inner: Sequence[Origin | None], first: int) -> list[Origin | None]:
    """A loop may run any number of times, so only what each round leaves alone is known."""
    return [o if o and o.place == i and o.is_exact else None for i, o in enumerate(inner, first)]


def _stacked(found: Origin | None, first_scanned: int) -> Origin | None:
    if found is None or found.place < first_scanned:
        return None
    if isinstance(found.order, str):
        return found
    return Origin(found.place, (0, *(axis + 1 for axis in found.order)))
