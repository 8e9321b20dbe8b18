"""A graph as expressions that know their shapes, and the pass that rewrites them."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdist.export.onnx.patterns import _inference
from jaxdist.export.onnx.patterns._inference import Shape

_SHARED_BYTES = 256  # Equal constants up to this size are one term.

Pattern = Callable[["Term"], "Term | None"]


@dataclasses.dataclass(eq=False, repr=False)
class Term:
    """The result of an operator. Two terms that compute the same in the same way are one object.

    Attributes:
        kind: An ONNX operator, or `constant`, `parameter`, `sizes`, or `result` for one output of
            an operator that has several. `Gelu` and `RmsNorm` are spelled out at the end.
        shape: Each size is a number, one of JAX's symbolic sizes, or None. It is None itself if
            not even the rank is known.
        entries: The flat elements of a small array of integers, each of the same three kinds.
        array: A constant's value.
        name: That of a parameter, or of the weight that a constant is or was made from.
        is_weight: Whether it is a weight just as the bundle has it.
        scope: The loop or branch that it is computed in, or None.
        uses: How many terms read it, as far as that was known when the pass began.
    """

    terms: "Terms"
    kind: str
    dtype: Any
    shape: Shape | None
    inputs: tuple[Any, ...] = ()
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    entries: tuple[Any, ...] | None = None
    array: Any = None
    name: str = ""
    is_weight: bool = False
    label: str = ""
    scope: Any = None
    uses: int = 0

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name} {self.dtype}{self.shape}>"

    @property
    def number(self) -> Any:
        """The value of a constant whose elements are all equal, unless a weight went into it."""
        if self.kind != "constant" or self.name or not self.array.size:
            return None
        first = self.array.flat[0]
        return first.item() if (self.array == first).all() or self.array.size == 1 else None

    @property
    def is_fixed(self) -> bool:
        """Whether it is a constant, or one that is stored in fewer bits."""
        return self.kind == "constant" or (self.kind == "Cast" and self.inputs[0].is_fixed)

    def orders(self, kind: str) -> Iterator[tuple["Term", "Term"]]:
        """Yields the two operands in both orders, if the term is of this kind."""
        if self.kind == kind:
            yield from (self.inputs, self.inputs[::-1])

    def remade(self, *inputs: Any, **attributes: Any) -> "Term":
        """Returns the same operator on other inputs."""
        return make(self.kind, *inputs, dtype=self.dtype, **{**self.attributes, **attributes})


@dataclasses.dataclass(frozen=True, eq=False)
class Subgraph:
    """The body of a loop or branch. The `scope` of its terms is this one's."""

    scope: Any
    parameters: Sequence[Term]
    outputs: Sequence[Term]


class Terms:
    """Makes terms, and applies the patterns to each new one.

    Attributes:
        widen: Whether weights of 16 bits are to be stored in 32.
    """

    def __init__(self, *, widen: bool = False) -> None:
        self.widen = widen
        self.patterns: Sequence[Pattern] = ()
        self.label = ""
        self.scope: object = None
        self._made: dict[Any, Term] = {}
        self._constants: dict[Any, Term] = {}

    def constant(self, value: Any, dtype: Any = None, name: str = "") -> Term:
        array = np.asarray(value, dtype)
        is_size = array.dtype.kind in "ib" and array.size <= _inference.MAX_ENTRIES
        entries = tuple(array.ravel().tolist()) if is_size else None
        term = Term(self, "constant", array.dtype, array.shape, (), {}, entries, array, name)
        if name or array.nbytes > _SHARED_BYTES:
            return term
        return self._constants.setdefault((array.dtype, array.shape, array.tobytes()), term)

    def sizes(self, entries: Iterable[Any], dtype: Any = np.int64, shape: Any = None) -> Term:
        """Returns integers that depend on nothing but the inputs' sizes."""
        entries = tuple(entries)
        shape = (len(entries),) if shape is None else shape
        if all(isinstance(entry, int) for entry in entries):
            return self.constant(np.array(entries).astype(dtype).reshape(shape))
        term = Term(self, "sizes", np.dtype(dtype), shape, entries=entries)
        return self._constants.setdefault((term.dtype, shape, str(entries)), term)

    def add(
        self,
        kind: str,
        inputs: Sequence[Term | None],
        dtype: Any,
        attributes: Mapping[str, Any],
        known: Shape | None = None,
    ) -> Term:
        """Returns the operator's result, or what the patterns make of it.

        `known` is as much of its shape as the caller can tell.
        """
        settings = {k: id(v) if isinstance(v, Subgraph) else v for k, v in attributes.items()}
        key = (self.scope, kind, *inputs, repr(sorted(settings.items())))
        if key not in self._made:
            term = Term(self, kind, dtype, None, tuple(inputs), attributes)
            term.label, term.scope = self.label, self.scope
            term.shape = _inference.merged(_inference.shape_of(term), known)
            term.entries = _inference.entries_of(term)
            self._made[key] = term  # A pattern that makes it again gets it as it is.
            found = (pattern(term) for pattern in self.patterns)
            self._made[key] = next((new for new in found if new and new is not term), term)
        result = self._made[key]
        result.shape = _inference.merged(result.shape, known)
        return result

    def rewritten(self, outputs: Sequence[Term], patterns: Sequence[Pattern]) -> dict[Any, Term]:
        """Returns what the patterns make of each term that `outputs` need."""
        order = in_order(outputs)
        uses = collections.Counter([*outputs, *(x for term in order for x in set(_read_by(term)))])
        self.patterns, self._made = patterns, {}
        new: dict[Any, Any] = {None: None}

        def moved(value: Any) -> Any:
            if not isinstance(value, Subgraph):
                return value
            return dataclasses.replace(value, outputs=[new[term] for term in value.outputs])

        for old in order:
            self.label, self.scope, new[old] = old.label, old.scope, old
            if old.kind not in ("constant", "parameter", "sizes"):
                inputs = [new[term] for term in old.inputs]
                attributes = {key: moved(value) for key, value in old.attributes.items()}
                new[old] = self.add(old.kind, inputs, old.dtype, attributes, old.shape)
                new[old].uses += uses[old]
        return new


def _read_by(term: Term) -> list[Term]:
    bodies = [value for value in term.attributes.values() if isinstance(value, Subgraph)]
    return [*filter(None, term.inputs), *(output for body in bodies for output in body.outputs)]


def in_order(outputs: Sequence[Term], until: Term | None = None) -> list[Term]:
    """Returns the terms that `outputs` need, each after those that it reads."""
    done: dict[Term, None] = {}
    pending = list(outputs)[::-1]
    while pending:  # A deep model would overflow Python's stack.
        term = pending[-1]
        unread = [] if term is until or term in done else _read_by(term)
        if waiting := [x for x in unread if x not in done]:
            pending += waiting[::-1]
        else:
            done[pending.pop()] = None
    return list(done)


def make(kind: str, *inputs: Any, dtype: Any = None, known: Any = None, **attributes: Any) -> Term:
    """Returns an operator's result, whose dtype is by default that of the first `Term` given.

    A Python number becomes a constant of that dtype too, and a list becomes sizes.
    """
    first = next(term for term in inputs if isinstance(term, Term))
    dtype = first.dtype if dtype is None else dtype

    def as_term(given: Any) -> Term | None:
        if isinstance(given, list):
            return first.terms.sizes(given)
        return given if isinstance(given, Term | None) else first.terms.constant(given, dtype)

    return first.terms.add(kind, [*map(as_term, inputs)], dtype, attributes, known)
