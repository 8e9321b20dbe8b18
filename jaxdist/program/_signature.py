"""What a program takes and returns, and the checks of a call against it."""

import dataclasses
import functools
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist._compat.sizes import value_at
from jaxdist.program import trees
from jaxdist.program._spec import Variable, as_dtype, dtype_name, symbols, type_text

_VERSION = 2
_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "==": operator.eq}

# What plain data of the wrong form raises, besides a ValueError, while it is read as a signature.
DAMAGE = (LookupError, TypeError, AttributeError, SyntaxError, RecursionError, ArithmeticError)


@dataclasses.dataclass(frozen=True)
class Signature:
    """All that a call needs besides the StableHLO, whose `main` takes the weights, then the inputs.

    Attributes:
        arguments: The name and layout of each argument of a call.
        result: The layout of what a call returns.
        platforms: In the order of `main`'s platform index. Empty if any platform will do.
        kept: Which of the weights and inputs `main` takes, if not all.
        named: False for a program from another tool, whose weights are inputs like any other.
        state: The weights that a call changes. The last outputs are their new values.
        branches: The constraints that keep out a branch of the model, each with its condition.
    """

    weights: tuple[Variable, ...]
    inputs: tuple[Variable, ...]
    outputs: tuple[Variable, ...]
    arguments: tuple[tuple[str, trees.Layout], ...]
    result: trees.Layout
    constraints: tuple[str, ...] = ()
    platforms: tuple[str, ...] = ()
    devices: int = 1
    kept: tuple[int, ...] | None = None
    named: bool = True
    state: tuple[str, ...] = ()
    branches: tuple[tuple[str, str], ...] = ()

    @property
    def parameters(self) -> list[Variable]:
        """The arguments of `main`, after its platform index."""
        everything = [*self.weights, *self.inputs]
        return everything if self.kept is None else [everything[i] for i in self.kept]

    @property
    def results(self) -> int:
        """The number of outputs that a call returns, before those of the state."""
        return len(self.outputs) - len(self.state)

    def to_json(self) -> dict[str, Any]:
        def rows(variables: Sequence[Variable]) -> list[dict[str, Any]]:
            return [
                {"name": v.name, "dtype": dtype_name(v.dtype), "shape": list(v.shape)}
                | ({"dims": list(v.dims)} if v.dims != v.shape else {})
                for v in variables
            ]

        return {
            "version": _VERSION,
            "weights": rows(self.weights),
            "inputs": rows(self.inputs),
            "outputs": rows(self.outputs),
            "arguments": [list(argument) for argument in self.arguments],
            "result": self.result,
            "constraints": list(self.constraints),
            "platforms": list(self.platforms),
            "devices": self.devices,
            "named": int(self.named),
            "state": list(self.state),
            "branches": [list(branch) for branch in self.branches],
        } | ({} if self.kept is None else {"kept": list(self.kept)})

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Signature":
        def variables(key: str) -> tuple[Variable, ...]:
            return tuple(
                Variable(
                    str(row["name"]),
                    tuple(row["shape"]),
                    as_dtype(row["dtype"]),
                    persistable=key == "weights",
                    dims=tuple(row.get("dims", ())),
                )
                for row in data[key]
            )

        if data["version"] > _VERSION:
            raise ValueError(
                f"its signature has version {data['version']}, and this jaxdist reads up to "
                f"{_VERSION}. Upgrade jaxdist"
            )
        signature = cls(
            variables("weights"),
            variables("inputs"),
            variables("outputs"),
            tuple((name, layout) for name, layout in data["arguments"]),
            data["result"],
            tuple(data["constraints"]),
            tuple(data["platforms"]),
            int(data["devices"]),
            tuple(data["kept"]) if "kept" in data else None,
            bool(data["named"]),
            tuple(data["state"]) if data["version"] > 1 else (),
            tuple((str(rule), str(condition)) for rule, condition in data.get("branches", ())),
        )
        signature._validate()
        return signature

    def _validate(self) -> None:
        trees.builder(self.result)(self.outputs[: self.results])
        for _, layout in self.arguments:
            trees.builder(layout)(self.inputs)
        if self.results < 0 or not set(self.state) <= {weight.name for weight in self.weights}:
            raise LookupError(f"the state {self.state} is not among its weights and outputs")
        scope = jax.export.SymbolicScope(self.constraints)
        for variable in (*self.parameters, *self.outputs):
            if not all(isinstance(size, int | str) for size in (*variable.shape, *variable.dims)):
                raise TypeError(f"{variable.name!r} has the shape {variable.shape}")
            if -1 not in variable.dims:
                variable.struct(scope)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Returns a value for each input, given by position, by argument or by input name."""
        if not kwargs and len(args) == len(self.inputs) and all(hasattr(a, "dtype") for a in args):
            return list(args)
        names = [variable.name for variable in self.inputs]
        layouts = dict(self.arguments)
        if len(args) > len(layouts):
            raise TypeError(
                f"Got {len(args)} arguments, but the program takes only {list(layouts)}. "
                "Constants and pruned inputs are not passed."
            )
        found: dict[int, Any] = {}
        for (name, layout), value in zip(self.arguments, args, strict=False):
            trees.match(layout, value, name, found)
        for name, value in kwargs.items():
            if name not in layouts and name not in names:
                raise TypeError(f"The program has no input {name!r}. Its inputs are {names}.")
            more: dict[int, Any] = {}
            trees.match(names.index(name) if name in names else layouts[name], value, name, more)
            if more.keys() & found.keys():
                raise TypeError(f"Input {name!r} was given twice.")
            found |= more
        if missing := [name for i, name in enumerate(names) if i not in found]:
            raise TypeError(f"The call lacks the inputs {missing}.")
        return [found[i] for i in range(len(names))]


def _label(variable: Variable) -> str:
    return f"{'Weight' if variable.persistable else 'Input'} {variable.name!r}"


def conform(variable: Variable, value: Any) -> Any:
    """Returns `value` in the variable's dtype. Only 64-bit and Python numbers are converted."""
    given = getattr(value, "dtype", None)
    if given is not None and given == variable.dtype:
        return value
    weak = given is None or getattr(value, "weak_type", False)
    if isinstance(value, jax.core.Tracer):
        if weak and jnp.result_type(value, variable.dtype) == variable.dtype:
            return jnp.asarray(value, variable.dtype)
    elif given is None or isinstance(given, np.dtype):
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{_label(variable)} is not an array: {error}") from None
        given, kind = array.dtype, array.dtype.kind
        if given.newbyteorder("=") == variable.dtype:
            return array.astype(variable.dtype)
        to_integer = kind in "iu" and jnp.issubdtype(variable.dtype, jnp.integer)
        to_float = kind in ("fiu" if weak else "f") and jnp.issubdtype(variable.dtype, jnp.floating)
        to_complex = kind == "c" and jnp.issubdtype(variable.dtype, jnp.complexfloating)
        wide = given.itemsize == (16 if kind == "c" else 8)
        if (weak or wide) and (to_integer or to_float or to_complex):
            return _narrow(variable, array)
    raise ValueError(
        f"{_label(variable)} must be {variable.dtype}, but is {given}. "
        "Convert it, for example with .astype()."
    )


def _narrow(variable: Variable, array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        narrow = array.astype(variable.dtype)
    if jnp.issubdtype(variable.dtype, jnp.integer):
        limits = jnp.iinfo(variable.dtype)
        lost = (array < limits.min) | (array > limits.max)
    else:
        lost = np.isfinite(array) & ~np.isfinite(narrow)
    if lost.any():
        raise ValueError(
            f"{_label(variable)} holds {array[lost][0]}, which does not fit in {variable.dtype}."
        )
    return narrow


@functools.lru_cache(maxsize=1024)
def _parsed(expression: str) -> Any:
    return jax.export.symbolic_shape(expression)[0]


def evaluate(expression: str, sizes: Mapping[str, int]) -> int:
    """Returns the value of a size such as `2*t` or `mod(t, 4)`."""
    return int(value_at(_parsed(expression), sizes))


def holds(constraint: str, sizes: Mapping[str, int]) -> bool:
    left, comparison, right = re.split("(<=|>=|==)", constraint)
    return _COMPARISONS[comparison](evaluate(left, sizes), evaluate(right, sizes))


def check_shapes(
    variables: Sequence[Variable],
    shapes: Sequence[Sequence[Any]],
    constraints: Sequence[str] = (),
    branches: Sequence[tuple[str, str]] = (),
) -> None:
    """Raises a ValueError that names the input whose rank or size does not fit."""
    sizes: dict[str, int] = {}
    origins: dict[str, str] = {}
    derived: list[tuple[str, str]] = []
    for variable, shape in zip(variables, shapes, strict=True):
        problem = f"{_label(variable)} must be {variable.type}, but has shape {tuple(shape)}"
        if len(shape) != len(variable.dims):
            raise ValueError(f"{problem}: its rank is {len(shape)}, not {len(variable.dims)}.")
        for axis, (dim, size) in enumerate(zip(variable.dims, shape, strict=True)):
            if isinstance(dim, int):
                if dim != size:
                    raise ValueError(f"{problem}: axis {axis} has size {size}, not {dim}.")
            elif jax.export.is_symbolic_dim(size):
                continue  # The call is itself being exported, and JAX adds the check to it.
            elif size < 1:
                raise ValueError(f"{problem}: a dynamic size must be at least 1.")
            elif not dim.isidentifier():
                derived.append((f"{dim} == {size}", problem))
            elif sizes.setdefault(dim, size) != size:
                raise ValueError(f"{problem}: {dim} is {sizes[dim]} in {origins[dim]}.")
            else:
                origins.setdefault(dim, f"axis {axis} of input {variable.name!r}")
    rules = [(c, f"The inputs break the constraint {c!r}") for c in constraints]
    unsaved = [
        (rule, f"The model takes a branch that this program lacks where {condition}")
        for rule, condition in branches
    ]
    for rule, problem in (*derived, *unsaved, *rules):
        used = symbols([rule])
        if all(name in sizes for name in used) and not holds(rule, sizes):
            found = ", ".join(f"{name} is {sizes[name]} in {origins[name]}" for name in used)
            raise ValueError(f"{problem}: {found}.")


def difference(variable: Variable, other: Any) -> str | None:
    """Returns the type of `other`, an array or a variable, if it is not that of `variable`."""
    same = tuple(other.shape) == variable.shape and other.dtype == variable.dtype
    return None if same else type_text(other.dtype, other.shape)
