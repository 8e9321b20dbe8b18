"""Numbers the values of jaxprs, so that two with one number are equal at given sizes.

JAX chooses among slices, gathers, broadcasts and reshapes by the sizes that it knows. All of these
are strided views here, and arithmetic on indices is worked out, so that the choice does not show.
"""

import dataclasses
import hashlib
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxdist._compat.sizes import value_at
from jaxdist._compat.tracing import CALLS

Shape = tuple[int, ...]

_MAX_FOLDED = 16  # Elements.
_NEUTRAL = {"add": 0, "mul": 1}
_FOLDS: dict[str, Any] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "max": np.maximum, "min": np.minimum},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "and": np.bitwise_and, "or": np.bitwise_or},
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "convert_element_type": lambda x: x,
    "concatenate": lambda *parts: np.concatenate([part.ravel() for part in parts]),
}


@dataclasses.dataclass(frozen=True)
class _View:
    """Some elements of the array with the number `base`, which is stored in row-major order."""

    base: int
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def whole(cls, base: int, shape: Shape) -> "_View":
        return cls(base, shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))))

    def runs(self) -> tuple[tuple[int, int], ...]:
        """Returns sizes and strides for the same elements in the same order, with fewest axes."""
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size != 1:
                joins = runs and runs[-1][1] == size * stride
                runs.append((size * runs.pop()[0] if joins else size, stride))
        return tuple(runs)

    def spread(self, shape: Shape, axes: Iterable[int]) -> "_View":
        """Puts the axes at these positions of `shape`, and repeats the elements along others."""
        own = {a: s for a, n, s in zip(axes, self.shape, self.strides, strict=True) if n != 1}
        return _View(self.base, shape, tuple(own.get(i, 0) for i in range(len(shape))), self.offset)

    def reshaped(self, shape: Shape) -> "_View | None":
        runs, strides = list(self.runs()), []
        for size in reversed(shape):
            length, stride = runs.pop() if runs and size != 1 else (1, 0)
            if not size or length % size:
                return None
            runs += [(length // size, stride * size)] * int(length != size)
            strides.append(stride)
        return _View(self.base, shape, tuple(reversed(strides)), self.offset)

    def window(self, starts: Sequence[int], shape: Shape, steps: Any = None) -> "_View":
        offset = self.offset + sum(map(math.prod, zip(starts, self.strides, strict=True)))
        strides = map(math.prod, zip(self.strides, steps or [1] * len(shape), strict=True))
        return _View(self.base, shape, tuple(strides), int(offset))


def _long(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _essence(name: str, params: dict[str, Any], shapes: Sequence[Shape]) -> Hashable:
    """Returns what an operation does, given the shapes of its operands and then of its results."""
    if name != "dot_general":
        return *sorted(params.items()), *shapes
    axes = (  # As they would be without the axes of size 1.
        tuple(len(_long(shape[:axis])) for axis in listed if shape[axis] != 1)
        for pair in params["dimension_numbers"]
        for listed, shape in zip(pair, shapes, strict=False)
    )
    return *axes, params["precision"], *map(_long, shapes)


class Numbering:
    """Gives out the numbers, for the dynamic sizes in `sizes`."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self._sizes = sizes
        self._numbers: dict[Hashable, int] = {}
        self._lengths: dict[int, int] = {}
        self._constants: dict[int, np.ndarray] = {}  # The small ones.
        self._effects = -1  # The number of the latest operation that has any.

    def outputs(self, closed: Any) -> list[tuple[int, Shape]]:
        """Returns the number and shape of each output. Arguments are told apart by position."""
        jaxpr, outer = getattr(closed, "jaxpr", closed), self._effects
        arguments = [self._new(self._shape(v), "argument", i) for i, v in enumerate(jaxpr.invars)]
        found = [(self._number(view), view.shape) for view in self._call(closed, arguments)]
        last, self._effects = self._effects, outer
        return found if last == outer else [*found, (last, ())]

    def _new(self, shape: Shape, *key: Hashable) -> _View:
        number = self._numbers.setdefault((math.prod(shape), *key), len(self._numbers))
        self._lengths[number] = math.prod(shape)
        return _View.whole(number, shape)

    def _number(self, view: _View) -> int:
        if (value := self._value(view)) is not None:
            return self._constant(value, value.dtype).base
        if (view.offset, view.runs()) == (0, _View(0, (self._lengths[view.base],), (1,)).runs()):
            return view.base
        return self._new(view.shape, "view", view.base, view.offset, view.runs()).base

    def _shape(self, var: Any) -> Shape:
        return tuple(int(value_at(size, self._sizes)) for size in getattr(var.aval, "shape", ()))

    def _constant(self, value: Any, dtype: Any) -> _View:
        if isinstance(value, jax.core.Tracer) or jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
            return self._new(value.shape, "object", id(value))
        array = np.asarray(value).astype(dtype, copy=False)
        view = self._new(array.shape, "constant", dtype, hashlib.sha256(array.tobytes()).digest())
        if array.size <= _MAX_FOLDED:
            self._constants[view.base] = array.ravel()
        return view

    def _value(self, view: _View) -> np.ndarray | None:
        if view.base not in self._constants or math.prod(view.shape) > _MAX_FOLDED:
            return None
        steps = np.tensordot(np.array(view.strides, int), np.indices(view.shape), 1)
        return np.asarray(self._constants[view.base][view.offset + steps])

    def _parameter(self, value: Any) -> Hashable:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return tuple(self.outputs(value))
        if isinstance(value, tuple | list):
            return tuple(map(self._parameter, value))
        return value_at(value, self._sizes) if isinstance(value, Hashable) else id(value)

    def _call(self, closed: Any, arguments: Sequence[_View]) -> list[_View]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(map(id, jaxpr.invars), arguments, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            known[id(var)] = self._constant(value, var.aval.dtype)

        def read(var: Any) -> _View:
            is_literal = isinstance(var, core.Literal)
            return self._constant(var.val, var.aval.dtype) if is_literal else known[id(var)]

        for eqn in jaxpr.eqns:
            results = self._equation(eqn, list(map(read, eqn.invars)))
            known.update(zip(map(id, eqn.outvars), results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, eqn: Any, operands: list[_View]) -> list[_View]:
        name, shapes = eqn.primitive.name, list(map(self._shape, eqn.outvars))
        if name in CALLS:
            bodies = (eqn.params.get(key) for key in ("jaxpr", "call_jaxpr", "call"))
            return self._call(next(body for body in bodies if body is not None), operands)
        params = {key: self._parameter(value) for key, value in eqn.params.items()}
        params.pop("weak_type", None)
        dtypes = [getattr(var.aval, "dtype", None) for var in eqn.outvars]
        if name == "dim_as_value":
            return [self._constant(params["dim"], dtypes[0])]
        if name in _FOLDS and math.prod(shapes[0]) == max((1, *shapes[0])):
            values = list(map(self._value, operands))
            if all(value is not None for value in values):
                return [self._constant(_FOLDS[name](*values).reshape(shapes[0]), dtypes[0])]
        if name in _NEUTRAL and np.issubdtype(dtypes[0], np.integer):  # As in a dynamic `arange`.
            for x, other in (operands, operands[::-1]):
                if not x.shape and self._value(x) == _NEUTRAL[name]:
                    return [other]
        if name == "convert_element_type" and eqn.invars[0].aval.dtype == dtypes[0]:
            return operands
        if operands and (views := self._moved(name, params, operands, shapes)):
            return views
        essence = _essence(name, params, [*(operand.shape for operand in operands), *shapes])
        key = (name, essence, *dtypes, *map(self._number, operands))
        if eqn.effects:
            self._effects = self._new((), *key, self._effects).base
            key = (self._effects,)
        return [self._new(shape, *key, i) for i, shape in enumerate(shapes)]

    def _reshaped(self, view: _View, shape: Shape) -> _View:
        return view.reshaped(shape) or _View.whole(self._number(view), shape)

    def _moved(
        self, name: str, params: Mapping[str, Any], operands: list[_View], shapes: list[Shape]
    ) -> list[_View]:
        """Returns the results of an operation that only picks elements, or else nothing."""
        x, shape = operands[0], shapes[0] if shapes else ()
        if name == "broadcast_in_dim":
            return [x.spread(shape, params["broadcast_dimensions"])]
        if name == "transpose":
            return [x.spread(shape, np.argsort(params["permutation"]))]
        if name in ("squeeze", "copy") or (name == "reshape" and not params["dimensions"]):
            return [self._reshaped(x, shape)]
        if name == "slice":
            return [x.window(params["start_indices"], shape, params["strides"])]
        if name in ("split", "unstack"):
            axis, sizes = params["axis"], params.get("sizes") or [1] * len(shapes)
            along, starts = np.arange(len(x.shape)) == axis, np.cumsum([0, *sizes])
            parts = (
                x.window(along * start, tuple(np.where(along, size, x.shape).tolist()))
                for start, size in zip(starts, sizes, strict=False)
            )
            return list(map(self._reshaped, parts, shapes))
        if name in ("dynamic_slice", "gather") and (part := self._window(name, params, operands)):
            return [self._reshaped(part, shape)]
        return []

    def _window(self, name: str, params: Mapping[str, Any], operands: list[_View]) -> _View | None:
        """Returns the one window that an operation reads, if its place is known and in bounds."""
        x, sizes, indices = operands[0], params["slice_sizes"], list(map(self._value, operands[1:]))
        if any(index is None for index in indices):
            return None
        given = [int(i) for index in indices for i in np.ravel(index)]  # type: ignore[arg-type]
        axes = params["dimension_numbers"][2] if name == "gather" else range(len(sizes))
        if len(given) != len(axes) or (name == "gather" and params["dimension_numbers"][3]):
            return None
        starts = [dict(zip(axes, given, strict=True)).get(i, 0) for i in range(len(sizes))]
        fits = all(0 <= i <= n - size for i, n, size in zip(starts, x.shape, sizes, strict=True))
        return x.window(starts, sizes) if fits and (given or name != "gather") else None
