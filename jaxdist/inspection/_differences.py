"""How far two models' arrays are apart, and whether that is close enough."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import jax.numpy as jnp
import numpy as np

from jaxdist.program import counted, printable, type_text

_CHUNK = 1 << 20  # Elements that are widened at a time, so that a large weight is not copied.

# Takes flat parts of the two arrays, and returns how far each pair of elements may be apart.
Tolerance = Callable[[np.ndarray, np.ndarray], np.ndarray | float]


@dataclasses.dataclass(frozen=True)
class Difference:
    """How one output or weight differs between two models.

    Attributes:
        largest: The largest absolute difference. It is infinite where only one side is finite,
            and None if the arrays cannot be set against each other.
        ok: Whether it is within the tolerance.
        remark: What else there is to know, such as two shapes that differ.
    """

    largest: float | None
    ok: bool
    remark: str = ""

    def __str__(self) -> str:
        largest = "" if self.largest is None else f"{self.largest:.3g}"
        return f"{largest:<9} {'' if self.ok else 'DIFFERS':<7} {self.remark}".rstrip()


def worst(differences: Iterable[Difference]) -> Difference:
    return max(differences, key=lambda d: (not d.ok, d.largest or 0, bool(d.remark)))


def _table(heading: str, differences: Mapping[str, Difference]) -> list[str]:
    names = [printable(name) for name in differences]
    width = max(map(len, names), default=0)
    rows = [f"  {name:<{width}}  {d}" for name, d in zip(names, differences.values(), strict=True)]
    return [heading, *rows] if rows else []


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare_values` found. It is true if the models agree, and prints as a report.

    Attributes:
        outputs: For each output, its largest difference in the first run where that is too large.
            If there is none, its largest in any run on feeds of ordinary scale.
        weights: The largest difference of each weight.
        sizes: Each set of dynamic sizes that random feeds were made for.
        first_difference: The path of the first module whose output differs, or '' if the
            difference arises outside any module. None if the outputs agree, or if that is unknown.
        explanation: The same in words.
    """

    outputs: dict[str, Difference]
    weights: dict[str, Difference]
    sizes: tuple[dict[str, int], ...] = ()
    first_difference: str | None = None
    explanation: str = ""

    @property
    def ok(self) -> bool:
        """Whether every output and weight is within the tolerance."""
        return all(d.ok for d in (*self.outputs.values(), *self.weights.values()))

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        runs = [", ".join(f"{name}={n}" for name, n in sizes.items()) for sizes in self.sizes]
        feeds = "random feeds" if runs else "the feeds given"
        feeds += f" with {' and with '.join(runs)}" if any(runs) else ""
        counts = [
            f"{sum(not d.ok for d in found.values()):,} of {counted(len(found), kind)}"
            for kind, found in (("output", self.outputs), ("weight", self.weights))
            if found
        ]
        shown = {name: d for name, d in self.weights.items() if not d.ok or d.largest}
        alone = sum(d.ok and d.largest is None for d in self.weights.values())
        rest = [
            f"{text}: {count:,}."
            for text, count in (
                ("Equal weights", len(self.weights) - len(shown) - alone),
                ("Weights that only one model has, which the outputs judge", alone),
            )
            if count
        ]
        return "\n".join(
            [
                "The models agree." if self.ok else f"The models differ in {' and '.join(counts)}.",
                *filter(None, [self.explanation]),
                *_table(f"Largest difference of each output, on {feeds}:", self.outputs),
                *_table("Largest difference of each weight that differs:", shown),
                *rest,
            ]
        )


def _pairs(a: np.ndarray, b: np.ndarray) -> Iterable[tuple[np.ndarray, np.ndarray]]:
    a, b = a.reshape(-1), b.reshape(-1)
    return ((a[i : i + _CHUNK], b[i : i + _CHUNK]) for i in range(0, a.size, _CHUNK))


def _widened(x: np.ndarray) -> np.ndarray:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _is_inexact(x: np.ndarray) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def exactly(a: np.ndarray, b: np.ndarray) -> float:
    return 0.0


def as_numpy(atol: float, rtol: float) -> Tolerance:
    return lambda a, b: atol + rtol * np.abs(_widened(a))


def share_of_largest(share: float, a: np.ndarray, b: np.ndarray) -> Tolerance:
    """Allows floats a share of the largest value, since rounding errors grow with that.

    A value that is equal on both sides counts as at most 1, so that a mask of -1e9 hides nothing.
    """
    if a.shape != b.shape or not (_is_inexact(a) and _is_inexact(b)):
        return exactly
    scale = 0.0
    for x, y in _pairs(a, b):
        x, y = _widened(x), _widened(y)
        sizes = np.where(x == y, np.minimum(np.abs(x), 1), np.abs(x))
        scale = max(scale, sizes.max(where=np.isfinite(x), initial=0))
    return lambda a, b: share * scale


def difference(a: np.ndarray, b: np.ndarray, tolerance: Tolerance) -> Difference:
    """A NaN or an infinity counts as equal to the same on the other side, and to nothing else."""
    types = f"{type_text(a.dtype, a.shape)} against {type_text(b.dtype, b.shape)}"
    if a.shape != b.shape:
        return Difference(None, False, types)
    largest, ok, nans = 0.0, True, 0
    for x, y in _pairs(a, b):
        if x.dtype == y.dtype and (x == y).all():
            continue
        wide_x, wide_y = _widened(x), _widened(y)
        both_nan = np.isnan(wide_x) & np.isnan(wide_y)
        with np.errstate(invalid="ignore"):
            gaps = np.where((wide_x == wide_y) | both_nan, 0, np.abs(wide_x - wide_y))
            gaps[np.isnan(gaps)] = np.inf
            if x.dtype.kind in "iu" and y.dtype.kind in "iu":  # float64 rounds them above 2**53.
                gaps = np.maximum(gaps, x != y)
            ok &= bool(((gaps == 0) | (np.isfinite(gaps) & (gaps <= tolerance(x, y)))).all())
        largest, nans = max(largest, float(gaps.max())), nans + int(both_nan.sum())
    remarks = [types] * (a.dtype != b.dtype) + [f"{nans:,} NaN on both sides"] * (nans > 0)
    return Difference(largest, ok, "; ".join(remarks))
