"""One equation, as both traces have it."""

import dataclasses
import math
from typing import Any

from jaxdist.jaxprs.rows._tags import Blame, Rows, growing_axes, require

# These may differ between the traces, since the shapes of the results show what they do.
_SIZES = {"shape", "new_sizes", "sizes", "slice_sizes", "limit_indices", "reps"}
_CHECKED_ELSEWHERE = {"start_indices", "update_jaxpr", "update_consts"}


def _shape(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


@dataclasses.dataclass(frozen=True)
class Operation:
    """`eqn` of the first trace and `twin` of the second, which had `sizes` rows."""

    eqn: Any
    twin: Any
    sizes: tuple[int, int]

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    def shape(self, operand: int = 0) -> tuple[int, ...]:
        return _shape(self.eqn.invars[operand])

    def result_shape(self, result: int = 0) -> tuple[int, ...]:
        return _shape(self.eqn.outvars[result])

    def grows(self, operand: int = 0) -> list[int]:
        return growing_axes(self.shape(operand), _shape(self.twin.invars[operand]))

    def result_grows(self, result: int = 0) -> list[int]:
        return growing_axes(self.result_shape(result), _shape(self.twin.outvars[result]))

    def growth(self, operand: int = 0) -> float:
        """Returns how many times as large an operand is in the first trace as in the second."""
        return math.prod(self.shape(operand)) / (math.prod(_shape(self.twin.invars[operand])) or 1)

    def cause(self, what: str) -> Blame:
        return Blame(what, self.eqn)

    def require_same_params(self) -> None:
        for key in self.params.keys() - _SIZES - _CHECKED_ELSEWHERE:
            a, b = self.params[key], self.twin.params[key]
            require(a is b or repr(a) == repr(b), "depends on the batch size")

    def rows(self, inner: int | None, result: int = 0) -> Rows:
        """Returns the tag of a result that keeps the rows apart, along its one growing axis."""
        axes = self.result_grows(result)
        require(len(axes) == 1)
        lengths = [_shape(eqn.outvars[result])[axes[0]] for eqn in (self.eqn, self.twin)]
        (each, rest), other = map(divmod, lengths, self.sizes)
        require((each, 0) == (each, rest) == other and each % (inner or 1) == 0)
        return Rows(axes[0], inner)

    def definite(self, tag: Rows, operand: int = 0) -> int:
        """Returns an operand's `inner`. One that fits any arrangement has its rows outermost."""
        return tag.inner or self.shape(operand)[tag.axis] // self.sizes[0]
