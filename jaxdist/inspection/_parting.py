"""Finds the first module at which two models part, from what each module takes and gives."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxdist._nans import Followed
from jaxdist.inspection import _differences, _origin
from jaxdist.program import BRANCHES, INLINED, Place, Program, callee, mlir, op_type
from jaxdist.program.boundaries import Boundary, Crossing, Recording

_MAX_BYTES, _MAX_OPS = 4 << 30, 500_000

Boundaries = Mapping[Crossing, Boundary]


class _Recorder(_origin._Interpreter):
    def __init__(self, module: Any, recording: Recording) -> None:
        super().__init__(module)
        self._recording, self._bytes, self._ops = recording, 0, 0

    def _op(self, op: Any, operands: list[Any], env: dict, at: Place) -> list[Any]:
        results = super()._op(op, operands, env, at)
        is_control = op.name in {*BRANCHES, *INLINED, "stablehlo.while"}
        if not is_control and callee(op, self._functions) is None:
            self._recording.note(op_type(op), at.of(op).module, operands, results)
            self._bytes += sum(value.array.nbytes for value in results)
            self._ops += 1
        if self._bytes > _MAX_BYTES or self._ops > _MAX_OPS:
            raise NotImplementedError(
                f"it makes over {_MAX_BYTES >> 30} GiB of arrays or runs over {_MAX_OPS:,} "
                "operations. Give smaller feeds or sizes"
            )
        return results


def boundaries_of(program: Program, values: Sequence[Any]) -> Boundaries:
    """Runs a bundle's program one operation at a time, given the weights and then the inputs."""
    args = [Followed(np.asarray(mlir.to_physical(value))) for value in values]
    recording = Recording({v.name: arg for v, arg in zip(program.weights, args, strict=False)})
    module = program._specialized([arg.array.shape for arg in args])
    with jax.enable_x64(True), np.errstate(all="ignore"):
        outputs = _Recorder(module, recording).block(mlir.main_block(module), args, {}, Place())
    return {
        crossing: Boundary([value.array for value in boundary.values], boundary.maker)
        for crossing, boundary in recording.boundaries(outputs).items()
    }


def _agree(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray], share: float) -> bool:
    """One side may show more values than the other, and in another order."""

    def are_close(a: np.ndarray, b: np.ndarray) -> bool:
        return _differences.difference(a, b, _differences.share_of_largest(share, a, b)).ok

    groups: dict[Any, tuple[list, list]] = collections.defaultdict(lambda: ([], []))
    for side, arrays in enumerate((ours, theirs)):
        for array in arrays:
            groups[array.shape, array.dtype.kind in "biu"][side].append(array)
    close = [
        np.array([[are_close(a, b) for b in ys] for a in xs])
        for xs, ys in groups.values()
        if xs and ys
    ]
    return bool(close) and all(each.any(0).all() or each.any(1).all() for each in close)


def first_difference(a: Boundaries, b: Boundaries, share: float) -> tuple[str | None, str]:
    """Returns the module to blame, which is '' for the model's own code, and that in words."""
    common = [crossing for crossing in a if crossing in b]
    if not common:
        return None, ""
    for crossing in common:
        if _agree(a[crossing].values, b[crossing].values, share):
            continue
        module, place = a[crossing].maker, f"{crossing.module!r}"
        if crossing._replace(call=1) in a or crossing.call:
            place += f" (call {crossing.call + 1})"
        if crossing.leaving:
            return module, f"The first module whose output differs is {place}."
        owner = f"module {module!r}" if module else "the model's own code"
        return module, f"The first difference arises in {owner}, before it calls {place}."
    return "", f"The first difference arises in the model's own code, after {common[-1].module!r}."
