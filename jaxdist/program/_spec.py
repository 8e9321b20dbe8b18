"""Describes arrays: `InputSpec` for what users declare, `Variable` for what a program holds."""

import dataclasses
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist._compat import export as compat

# A name in a size such as `2*t` or a constraint such as `mod(t, 2) == 0`, but not a function's.
SYMBOL = re.compile(r"\b[^\W\d]\w*\b(?!\s*\()")


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def dtype_name(dtype: Any) -> str:
    return f"key<{compat.key_impl_name(dtype)}>" if is_key(dtype) else dtype.name


def as_dtype(dtype: Any) -> Any:
    """Returns a NumPy dtype or a PRNG key dtype, for a name or any other spelling of one."""
    if isinstance(dtype, str):
        return jax.random.key_dtype(dtype[4:-1]) if dtype.startswith("key<") else np.dtype(dtype)
    return dtype if is_key(dtype) else np.dtype(dtype)


def symbols(texts: Iterable[int | str]) -> list[str]:
    """Returns the names that these sizes or constraints use, once each and in order."""
    return list(dict.fromkeys(name for text in texts for name in SYMBOL.findall(str(text))))


def _size(size: Any) -> int | str:
    if jax.export.is_symbolic_dim(size):
        return str(size)
    if size is None:
        return -1
    if isinstance(size, int | np.integer) and not isinstance(size, bool) and size >= -1:
        return int(size)
    if isinstance(size, str) and size != "None" and symbols([size]) and _is_expression(size):
        return size
    raise ValueError(
        f"{size!r} is not a size. Use a whole number, None or -1 (without quotes) for a dynamic "
        "size, or a name such as 'batch'."
    )


def _is_expression(text: str) -> bool:
    try:
        return len(jax.export.symbolic_shape(text)) == 1
    except ValueError:
        return False


@dataclasses.dataclass(frozen=True, init=False)
class InputSpec:
    """The shape, dtype and name of one input.

    Unnamed dynamic leading axes are one batch size, called `batch` in constraints. Other unnamed
    dynamic axes are independent. Axes with the same name have the same size.

    Attributes:
        shape: A size for each axis: a number, -1 (given as None or -1) if it is dynamic, or a
            string that names a dynamic size.
        dtype: A NumPy dtype or a PRNG key dtype. Without `jax_enable_x64`, a 64-bit type is
            traced as its 32-bit counterpart.
        name: What calls, feeds and errors call the input. By default, its parameter's name.

    Examples:
        >>> InputSpec([None, "t"], "int32", name="tokens")
        InputSpec(shape=(-1, 't'), dtype=int32, name='tokens')
        >>> InputSpec([10]).batch(16).shape
        (16, 10)
    """

    shape: tuple[int | str, ...]
    dtype: Any
    name: str | None = dataclasses.field(hash=False)

    def __init__(
        self, shape: Sequence[Any], dtype: Any = "float32", name: str | None = None
    ) -> None:
        if not isinstance(shape, list | tuple):
            raise TypeError(f"shape must be a list or tuple, such as [None, 16], not {shape!r}.")
        if not (name is None or (isinstance(name, str) and name)):
            raise TypeError(f"name must be None or a string that is not empty, not {name!r}.")
        dtype = as_dtype("float32" if dtype is None else dtype)
        if not (is_key(dtype) or dtype == np.bool_ or jnp.issubdtype(dtype, jnp.number)):
            raise TypeError(f"An input cannot have dtype {dtype}. Use a number type or bool.")
        object.__setattr__(self, "shape", tuple(_size(size) for size in shape))
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "name", name)

    def __repr__(self) -> str:
        return f"InputSpec(shape={self.shape}, dtype={self.dtype}, name={self.name!r})"

    @classmethod
    def from_tensor(cls, tensor: Any, name: str | None = None) -> "InputSpec":
        """Describes an array, a `jax.ShapeDtypeStruct`, or a program's variable with its name."""
        if not (hasattr(tensor, "shape") and hasattr(tensor, "dtype")):
            raise ValueError(f"Expected something with a shape and a dtype, not {tensor!r}.")
        return cls(tuple(tensor.shape), tensor.dtype, name or getattr(tensor, "name", None))

    @classmethod
    def from_numpy(cls, ndarray: np.ndarray, name: str | None = None) -> "InputSpec":
        """Describes a NumPy array, keeping a 64-bit dtype."""
        return cls.from_tensor(ndarray, name)

    def batch(self, batch_size: int | Sequence[int] | None) -> "InputSpec":
        """Returns a spec with one more leading axis, which is dynamic for None or -1."""
        if isinstance(batch_size, list | tuple):
            if len(batch_size) != 1:
                raise ValueError(f"batch_size must be one size, not {batch_size}.")
            (batch_size,) = batch_size
        if not isinstance(batch_size, int | np.integer | None):
            raise TypeError(f"batch_size must be a whole number or None, not {batch_size!r}.")
        return InputSpec((batch_size, *self.shape), self.dtype, self.name)

    def unbatch(self) -> "InputSpec":
        """Returns a spec without the leading axis."""
        if not self.shape:
            raise ValueError(f"{self} is a scalar: it has no batch axis to remove.")
        return InputSpec(self.shape[1:], self.dtype, self.name)

    def to_shape_dtype_struct(self, scope: Any = None) -> jax.ShapeDtypeStruct:
        """Returns the spec with JAX's symbolic sizes for its dynamic ones.

        Args:
            scope: The `jax.export.SymbolicScope` that all inputs of one function must share.

        Examples:
            >>> InputSpec([None, 3]).to_shape_dtype_struct().shape
            (batch, 3)
        """
        (variable,) = input_variables([self], [self.name or "input"])
        return variable.struct(scope or jax.export.SymbolicScope())


@dataclasses.dataclass(frozen=True)
class Variable:
    """A weight, input, output or intermediate value of a program.

    Attributes:
        name: A weight's dotted path, an input's or output's name, or `%n` for the others.
        shape: A size for each axis: a number, -1 if it is dynamic, or the name it was given.
        dtype: A NumPy dtype or a PRNG key dtype; `object` for a value that is no array.
        persistable: Whether it is stored state, such as a weight.
        dims: `shape`, with each dynamic size as an expression in the inputs' sizes where known.
    """

    name: str
    shape: tuple[int | str, ...]
    dtype: Any
    persistable: bool = False
    dims: tuple[int | str, ...] = dataclasses.field(default=(), repr=False)

    def __post_init__(self) -> None:
        if not self.dims:
            object.__setattr__(self, "dims", self.shape)

    @property
    def module(self) -> str:
        """The path of the module that holds a weight. Empty for other variables."""
        return self.name.rpartition(".")[0] if self.persistable else ""

    @property
    def lod_level(self) -> int:
        """The number of dynamic axes after the first."""
        return sum(not isinstance(size, int) or size < 0 for size in self.shape[1:])

    @property
    def size(self) -> int | None:
        """The number of elements, or None if a size is dynamic."""
        static = [size for size in self.shape if isinstance(size, int) and size >= 0]
        return math.prod(static) if len(static) == len(self.shape) else None

    @property
    def nbytes(self) -> int | None:
        """The number of bytes, or None if a size is dynamic."""
        return None if self.size is None else self.size * self.dtype.itemsize

    @property
    def type(self) -> str:
        """The dtype and shape as text, such as `float32[batch,16]`."""
        return type_text(self.dtype, self.dims)

    def struct(self, scope: Any = None) -> jax.ShapeDtypeStruct:
        """Returns this type for JAX, with symbolic sizes in `scope`."""
        shape = [
            jax.export.symbolic_shape(size, scope=scope)[0] if isinstance(size, str) else size
            for size in self.dims
        ]
        return jax.ShapeDtypeStruct(shape, self.dtype)


def type_text(dtype: Any, shape: Sequence[Any]) -> str:
    return f"{dtype}[{','.join('?' if str(size) == '-1' else str(size) for size in shape)}]"


def input_variables(specs: Sequence[InputSpec], names: Sequence[str]) -> list[Variable]:
    """Gives each unnamed dynamic size its symbol: `batch` if it leads, else one of its own."""
    taken = set(symbols(size for spec in specs for size in spec.shape))

    def symbol(name: str, axis: int) -> str:
        if axis == 0:
            return "batch"
        text = re.sub(r"^(?=\d)|\W", "_", f"{name}_{axis}", flags=re.ASCII)
        while text in taken:
            text += "_"
        taken.add(text)
        return text

    variables = []
    for spec, name in zip(specs, names, strict=True):
        dims = tuple(symbol(name, i) if size == -1 else size for i, size in enumerate(spec.shape))
        variables.append(Variable(name, spec.shape, spec.dtype, dims=dims))
    return variables
