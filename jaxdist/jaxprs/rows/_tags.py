"""How a value of a jaxpr depends on the rows of the batch."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist.jaxprs import _source


@dataclasses.dataclass(frozen=True)
class Blame:
    """The operation to blame. It prints with the user's line."""

    what: str  # Such as "combines rows".
    eqn: Any = None

    def __str__(self) -> str:
        return self.what if self.eqn is None else _source.describe(self.eqn, self.what)


@dataclasses.dataclass(frozen=True)
class Same:
    """Equal for every set of rows, as a weight is."""

    zero: bool = False


@dataclasses.dataclass(frozen=True)
class Rows:
    """Each row has its own part of `axis`, whose size is `outer * rows * inner`.

    With `inner` None the value is constant along that axis, so it fits any arrangement.
    """

    axis: int
    inner: int | None = 1


@dataclasses.dataclass(frozen=True)
class RowIndex:
    """Counts along `axis`, as `arange(len(x))` does. It may only pick each row's own part.

    With `column`, only that entry of the last axis counts, and the others are `Rows(axis, inner)`.
    """

    axis: int
    column: int | None = None
    inner: int | None = None


@dataclasses.dataclass(frozen=True)
class Never:
    """Whether a `RowIndex` is negative, which JAX asks of every index."""


@dataclasses.dataclass(frozen=True)
class Sized:
    """A number that depends on the batch size: in the first trace, `ratio` times the second's."""

    ratio: float


@dataclasses.dataclass(frozen=True)
class Total:
    """Linear in a sum over the rows.

    Attributes:
        ratio: How it grows from the second trace to the first, which for a mean is 1.
        cause: The sum, which is to blame if the result is used in any other way.
        mixed: What had mixed the rows before they were summed, if anything.
    """

    ratio: float
    cause: Blame = dataclasses.field(compare=False)
    mixed: "Mixed | None" = None

    @property
    def is_mean(self) -> bool:
        return math.isclose(self.ratio, 1, rel_tol=1e-6)


@dataclasses.dataclass(frozen=True)
class Mixed:
    """Anything else. It does harm only if it reaches an output."""

    cause: Blame = dataclasses.field(compare=False)


Tag = Same | Rows | RowIndex | Never | Sized | Total | Mixed
SAME, ZERO = Same(), Same(zero=True)


class MixesError(Exception):
    """A rule's finding that an operation does not keep the rows apart. It says how."""


def require(condition: Any, what: str = "combines rows") -> None:
    if not condition:
        raise MixesError(what)


def common_inner(*inners: int | None) -> int | None:
    known = set(inners) - {None}
    require(len(known) <= 1)
    return known.pop() if known else None


def growing_axes(first: tuple[int, ...], second: tuple[int, ...]) -> list[int]:
    require(len(first) == len(second), "depends on the batch size")
    return [axis for axis, (a, b) in enumerate(zip(first, second, strict=True)) if a != b]


def _on_host(constant: Any) -> np.ndarray:
    if jnp.issubdtype(getattr(constant, "dtype", float), jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(constant))
    return np.asarray(constant)


def of_constant(first: Any, second: Any) -> Tag:
    """Returns the tag of a constant, given its value in either trace."""
    if first is second and np.ndim(first):
        return SAME
    a, b = _on_host(first), _on_host(second)
    if a.shape == b.shape and a.tobytes() == b.tobytes():
        return Same(zero=not a.any())
    if a.ndim == b.ndim == 0 and np.isrealobj(a) and a and b:
        return Sized(float(a) / float(b))
    if a.ndim == b.ndim and len(axes := growing_axes(a.shape, b.shape)) == 1 and a.size and b.size:
        if all((x == a.take([0], axes[0])).all() for x in (a, b)):
            return Rows(axes[0], None)
        if all((x == np.indices(x.shape, sparse=True)[axes[0]]).all() for x in (a, b)):
            return RowIndex(axes[0])
    return Mixed(Blame("depends on the batch size"))


def blame(tag: Tag, eqn: Any) -> Mixed:
    """Returns what comes of using a value in a way that its tag does not allow."""
    if isinstance(tag, Total):
        return tag.mixed or Mixed(tag.cause)
    if isinstance(tag, Mixed):
        return tag if tag.cause.eqn else Mixed(Blame(tag.cause.what, eqn))
    what = "the batch size" if isinstance(tag, Sized) else "a row's place in the batch"
    return Mixed(Blame(f"depends on {what}", eqn))


def join(first: Tag, second: Tag, eqn: Any) -> Tag:
    """Returns a tag that holds for a value that may be either of two."""
    match first, second:
        case _ if first == second:
            return first
        case Same(), Same():
            return SAME
        case Rows(), Rows() if first.axis == second.axis and None in (first.inner, second.inner):
            return Rows(first.axis, first.inner or second.inner)
        case (Total() as total, Same() as same) | (Same() as same, Total() as total):
            return total if same.zero or total.is_mean else blame(total, eqn)
    odd = next((tag for tag in (first, second) if not isinstance(tag, Same | Rows)), None)
    return blame(odd, eqn) if odd else Mixed(Blame("combines rows", eqn))
