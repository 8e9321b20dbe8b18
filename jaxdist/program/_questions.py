"""Hears what a function asks of its dynamic sizes while it is traced, and who asks."""

import collections
import contextlib
import dis
import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import numpy as np

from jaxdist._compat import sizes as compat
from jaxdist.program._equalities import Equality, Sizes

# These compare sizes to choose among equal ways to compute a thing. Other code may mean more.
_LIBRARIES = {"einops", "equinox", "flax", "jax", "jaxdist", "jaxlib", "numpy", "opt_einsum"}
_LITERALS = {"BUILD_CONST_KEY_MAP", "BUILD_MAP"}
_MAX_DEPTH = 6


def _asker(frame: FrameType | None) -> FrameType | None:
    """Returns the frame of the model's own code that asks, or None if a library does."""
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in sys.stdlib_module_names:
            return None if package in _LIBRARIES else frame
        frame = frame.f_back
    return None


def _numbers(value: Any, names: tuple[str, ...], is_key: bool, depth: int = 0) -> Iterator[int]:
    """Yields the numbers in the keys of each set and dict that these attributes lead to."""
    found: list[tuple[Any, bool]] = []
    if isinstance(value, int | float | np.integer):
        yield from [int(value)] if is_key and 0 <= value < 2**31 else []
    elif isinstance(value, Mapping):
        found = [*((key, True) for key in value), *((item, False) for item in value.values())]
    elif isinstance(value, set | frozenset | list | tuple):
        found = [(item, is_key or isinstance(value, set | frozenset)) for item in value]
    elif value is not None and not isinstance(value, str | bytes):
        found = [(inspect.getattr_static(value, name, None), False) for name in names]
        slots = (s for s, _ in found if inspect.ismemberdescriptor(s))
        with contextlib.suppress(AttributeError, TypeError):
            found += [(slot.__get__(value), False) for slot in slots]
    for item, item_is_key in found if depth < _MAX_DEPTH else ():
        yield from _numbers(item, names, item_is_key, depth + 1)


def _expression(frame: FrameType) -> list[dis.Instruction]:
    """Returns the steps of the expression that a frame is evaluating, up to the present one."""
    steps = [step for step in dis.get_instructions(frame.f_code) if step.offset <= frame.f_lasti]
    first, pushed = len(steps), 0
    while first and pushed < 1:  # A whole expression leaves one value on the stack.
        first -= 1
        pushed += dis.stack_effect(steps[first].opcode, steps[first].arg, jump=False)
    return steps[first:]


def _searches_what_it_makes(steps: Sequence[dis.Instruction]) -> bool:
    """Whether the last step looks into a set or dict whose keys no variable or constant shows."""
    kinds = [step.opname for step in steps]
    gets = [i for i, step in enumerate(steps) if step.argval == "get" and "LOAD" in step.opname]
    if kinds[-1] == "CONTAINS_OP":
        return not kinds[-2].startswith("LOAD_")
    if not (gets or kinds[-1] in ("BINARY_OP", "BINARY_SUBSCR")):
        return False
    making = kinds[: gets[-1] if gets else -1]
    built = max((i for i, kind in enumerate(making) if kind in _LITERALS), default=0)
    has_variables = any(kind not in ("LOAD_CONST", "LOAD_SMALL_INT") for kind in making[:built])
    return has_variables or any(kind.startswith(("CALL", "MAP_ADD")) for kind in making)


def _keys_in_reach(frame: FrameType) -> set[int]:
    """Returns the numbers that a lookup in this frame may find, as a hash does not tell them."""
    code, steps = frame.f_code, _expression(frame)
    if _searches_what_it_makes(steps):
        raise ValueError(
            f"{code.co_filename}, line {frame.f_lineno}, looks a dynamic size up in a set or dict "
            "that it makes there, and a trace cannot tell which sizes that holds. Use a tuple, "
            "as in `n in (2, 4)`, or give the size a fixed value in its InputSpec."
        )
    named = [*frame.f_locals.values(), *map(frame.f_globals.get, code.co_names)]
    for value, step in itertools.product(named.copy(), steps):
        getter = inspect.getattr_static(type(value), str(step.argval), None)
        if step.opname == "LOAD_ATTR" and isinstance(getter, property):
            with contextlib.suppress(Exception):  # The model may have read that of another object.
                named.append(getter.__get__(value))
    return {*_numbers(code.co_consts, (), True), *_numbers(named, code.co_names, False)}


class Questions:
    """Answers as JAX does: that sizes are equal only if they always are.

    Attributes:
        asked: How often each equality was taken to be false.
        own: Those of them that the model's own code asked about.
    """

    def __init__(self, pretended: Sizes | None = None) -> None:
        """With `pretended`, the model's own code is answered as if the sizes had those values."""
        self._pretended = pretended
        self.asked = collections.Counter[Equality]()
        self.own: set[Equality] = set()

    def equal(self, a: Any, b: Any, frame: FrameType) -> bool:
        equality, is_own = Equality.of(a, b), _asker(frame) is not None
        self.asked[equality] += 1
        self.own.update([equality] * is_own)
        return bool(is_own and self._pretended and equality.holds(self._pretended))

    def hashed_as(self, size: Any, frame: FrameType) -> int | None:
        """Returns the number whose hash the size is to have, if not its own."""
        if (asker := _asker(frame)) is None:
            return None
        if self._pretended:
            return int(compat.value_at(size, self._pretended))
        equalities = [Equality.of(size, key) for key in _keys_in_reach(asker)]
        self.asked.update(equalities)
        self.own.update(equalities)
        return None
