"""Reads arithmetic whatever its order, since each library spells a layer in its own way."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from jaxdist.export.onnx.patterns._terms import Term, make

_MAX_DEPTH = 6


def is_close(a: float | None, b: float) -> bool:
    """Whether two constants are the same but for their rounding to float32."""
    return a is not None and math.isclose(a, b, rel_tol=4e-7)


def scalar(term: Term) -> float | None:
    return term.number if term.shape == () else None


class Product(NamedTuple):
    number: float
    above: list[Term]
    below: list[Term]

    def times(self, other: "Product") -> "Product":
        return Product(
            self.number * other.number, self.above + other.above, self.below + other.below
        )

    def without(self, above: Sequence[Term], below: Sequence[Term] = ()) -> "Product | None":
        """Returns the other factors, if it has these."""
        rest = Product(self.number, self.above.copy(), self.below.copy())
        for factors, unwanted in ((rest.above, above), (rest.below, below)):
            for term in unwanted:
                if term not in factors:
                    return None
                factors.remove(term)
        return rest

    def applied_to(self, x: Term) -> Term:
        x = x if is_close(self.number, 1) else make("Mul", x, self.number)
        x = functools.reduce(functools.partial(make, "Mul"), self.above, x)
        return functools.reduce(functools.partial(make, "Div"), self.below, x)


def factors(term: Term, keep: Term | None = None, depth: int = _MAX_DEPTH) -> Product:
    """Splits a product of float32 arrays into its factors. `keep` is not split."""
    if (number := scalar(term)) and math.isfinite(number):
        return Product(number, [], [])
    if term is keep or not depth or term.dtype != np.float32:
        return Product(1, [term], [])
    if term.kind not in ("Div", "Mul", "Reciprocal"):
        return Product(1, [term], [])
    *first, last = (factors(x, keep, depth - 1) for x in term.inputs)
    if term.kind != "Mul":
        last = Product(1 / last.number, last.below, last.above)
    return functools.reduce(Product.times, first, last)


def polynomial(term: Term, x: Term, depth: int = _MAX_DEPTH) -> Polynomial | None:
    """Returns `term` as a polynomial in `x`, if it is one."""
    if term is x or scalar(term) is not None:
        return Polynomial([0, 1] if term is x else [term.number])
    if not depth or term.kind not in ("Add", "Div", "Mul", "Neg", "Pow", "Sub"):
        return None
    parts = [polynomial(each, x, depth - 1) for each in term.inputs]
    if (a := parts[0]) is None or (b := parts[-1]) is None:
        return None
    if term.kind == "Div":
        return a / b.coef[0] if scalar(term.inputs[1]) else None
    if term.kind == "Pow":
        return a ** int(b.coef[0]) if scalar(term.inputs[1]) in (2, 3) else None
    return {"Add": a + b, "Mul": a * b, "Neg": -a, "Sub": a - b}[term.kind]


def is_polynomial(term: Term, x: Term, coefficients: Sequence[float]) -> bool:
    found = polynomial(term, x)
    if found is None or len(found.coef) != len(coefficients):
        return False
    return all(map(is_close, map(float, found.coef.real), coefficients))
