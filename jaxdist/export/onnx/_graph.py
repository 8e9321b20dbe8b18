"""An ONNX graph under construction, and its values, which rules combine as they would arrays."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx

OPSET = 18

_SHARED_BYTES = 256  # Equal constants up to this size are stored once.
_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN"}
_FLOAT32_ONLY = {"Atan", "AveragePool", "Conv", "ConvTranspose", "Erf", "Tan"}  # In ONNX Runtime.


class Unsupported(Exception):
    """A rule cannot express this use of its operation. The text reads after its name."""


def _operator(kind: str, *, reflected: bool = False) -> Any:
    return lambda a, b: node(kind, b, a) if reflected else node(kind, a, b)


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An array in a graph. Its operators broadcast, and take Python numbers too.

    Attributes:
        shape: With None for a dynamic size. Known for an operation's operands, but not for what a
            rule makes on the way to its result.
        entries: The flat elements of a small array, with None for those that depend on an input.
        compact: For the result of a broadcast, a smaller array that broadcasts to it.
        written: For an array with one block replaced: the older array, the block and its start.
        unrounded: For the result of bfloat16 arithmetic, its value before it was rounded.
        imaginary: For a complex array, its imaginary part. The other fields are its real part's.
    """

    graph: "OnnxGraph"
    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...] | None = None
    entries: tuple[Any, ...] | None = None
    compact: "Value | None" = None
    written: "tuple[Value, Value, Sequence[Value]] | None" = None
    unrounded: "Value | None" = None
    imaginary: "Value | None" = None

    @property
    def dims(self) -> tuple[int | None, ...]:
        """The shape, where it has to be known."""
        if self.shape is None:
            raise AssertionError(f"The shape of {self.name} is not known.")
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def scalar(self) -> Any:
        """The value of a constant scalar, or None."""
        return self.entries[0] if self.entries and self.shape == () else None

    def shaped(self, shape: Iterable[int | None]) -> "Value":
        sizes = tuple(shape)
        return self if sizes == self.shape else dataclasses.replace(self, shape=sizes)

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__ = _operator("And"), _operator("Or")

    def __invert__(self) -> "Value":
        return node("Not", self)


@dataclasses.dataclass(frozen=True)
class Node:
    kind: str
    label: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    dtypes: tuple[np.dtype, ...]
    attributes: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Body:
    """The main graph, or that of a loop or branch, which may read the values around it."""

    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    reads: frozenset[str]


def _refuse_complex(values: Iterable[Value | None]) -> None:
    if any(value and value.imaginary for value in values):
        raise Unsupported("of complex numbers")


class OnnxGraph:
    """Collects nodes and constants. A node that repeats an earlier one is not added again."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.shapes: dict[str, tuple[int | None, ...]] = {}  # Those that the program declares.
        self.label = ""  # Starts the names of new nodes, which a runtime's errors quote.
        self._reserved = frozenset(reserved)
        self._numbers = itertools.count()
        self._constants: dict[Any, str] = {}
        self._scopes: list[dict[Any, Node]] = [{}]

    @property
    def is_nested(self) -> bool:
        """Whether new nodes go into a loop or branch."""
        return len(self._scopes) > 1

    def new_name(self, wanted: str = "") -> str:
        if wanted and wanted not in self._reserved and wanted not in self.arrays:
            return wanted
        names = (f"{wanted or 'v'}{n}" for n in self._numbers)
        return next(name for name in names if name not in self._reserved)

    def parameter(self, dtype: Any, shape: Iterable[int | None]) -> Value:
        return Value(self, self.new_name(), np.dtype(dtype), tuple(shape))

    def weight(self, name: str, array: np.ndarray) -> Value:
        self.arrays[name] = array
        return Value(self, name, array.dtype, array.shape)

    def constant(self, value: Any, dtype: Any) -> Value:
        array = np.asarray(value, dtype)
        if array.nbytes > _SHARED_BYTES:
            return self.weight(self.new_name(), array)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.weight(self.new_name(), array).name
        entries = tuple(array.ravel().tolist())
        return Value(self, self._constants[key], array.dtype, array.shape, entries)

    def add(
        self,
        kind: str,
        inputs: Sequence[Value | None],
        dtypes: Sequence[Any],
        names: Sequence[str] = (),
        **attributes: Any,
    ) -> list[Value]:
        """Adds a node with an output of each dtype. None stands for an optional input left out."""
        _refuse_complex(inputs)
        reads = tuple(value.name if value else "" for value in inputs)
        settings = {k: id(v) if isinstance(v, Body) else v for k, v in attributes.items()}
        key = (kind, reads, repr(settings))
        found = next((scope[key] for scope in self._scopes if key in scope), None)
        if found is None:
            outputs = tuple(names or (self.new_name() for _ in dtypes))
            found = Node(kind, self.label, reads, outputs, tuple(map(np.dtype, dtypes)), attributes)
            self._scopes[-1][key] = found
        return [Value(self, n, np.dtype(t)) for n, t in zip(found.outputs, dtypes, strict=True)]

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Keeps the nodes that are added meanwhile apart, for the `body` of a loop or branch."""
        self._scopes.append({})
        try:
            yield
        finally:
            self._scopes.pop()

    def needed(self, outputs: Iterable[Value]) -> tuple[list[Node], set[str]]:
        """Returns the nodes of this scope that `outputs` need, and every name that those read."""
        live, kept = {value.name for value in outputs}, []
        for made in reversed(self._scopes[-1].values()):
            if not live.isdisjoint(made.outputs):
                kept.append(made)
                bodies = [a for a in made.attributes.values() if isinstance(a, Body)]
                live.update(made.inputs, *(body.reads for body in bodies))
        return kept[::-1], live

    def body(
        self, inputs: Sequence[Value], outputs: Sequence[Value], names: Sequence[str] = ()
    ) -> Body:
        """Returns this scope as a graph. ONNX wants each output made by a node of its own."""
        _refuse_complex(outputs)
        nodes, reads = self.needed(outputs)
        results = []
        for value, name in zip(outputs, names or [self.new_name() for _ in outputs], strict=True):
            if value.name != name:
                nodes.append(Node("Identity", "output", (value.name,), (name,), (value.dtype,), {}))
            results.append(Value(self, name, value.dtype, value.shape))
        return Body(nodes, inputs, results, frozenset(reads))


def node(kind: str, *inputs: Any, dtype: Any = None, **attributes: Any) -> Value:
    """Adds a node with one output, whose dtype is by default that of the first `Value` given.

    A Python number becomes a constant of that dtype too, and a list becomes one of int64.
    """
    first = next(value for value in inputs if isinstance(value, Value))
    if kind in _FLOAT32_ONLY and first.dtype != np.float32:
        raise Unsupported(f"of {first.dtype}")
    values = [
        given
        if isinstance(given, Value | None)
        else first.graph.constant(given, np.int64 if isinstance(given, list) else first.dtype)
        for given in inputs
    ]
    if dtype is None:
        dtype = np.bool_ if kind in _COMPARISONS else first.dtype
    return first.graph.add(kind, values, [dtype], **attributes)[0]


def cast(x: Value, dtype: Any) -> Value:
    if x.dtype == dtype:
        return x
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return dataclasses.replace(node("Cast", x, dtype=dtype, to=code), shape=x.shape)
