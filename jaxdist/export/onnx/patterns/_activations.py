"""Patterns for activations. Opset 18 has no GELU, so it gets the spelling that runtimes fuse."""

import math
from collections.abc import Iterator

import numpy as np

from jaxdist.export.onnx.patterns._algebra import factors, is_polynomial, scalar
from jaxdist.export.onnx.patterns._inference import ELEMENTWISE
from jaxdist.export.onnx.patterns._terms import Term, in_order, make
from jaxdist.export.onnx.patterns._tidying import evaluated

_ROOT_2, _ROOT_2_OVER_PI, _CUBIC = math.sqrt(2), math.sqrt(2 / math.pi), 0.044715
_ERFC_TERMS = range(30, 200)
_SMOOTH = ELEMENTWISE - {"Cast", "Ceil", "Equal", "Floor", "Gelu", "Mod", "Round"}


def relu(term: Term) -> Term | None:
    if term.dtype != np.float32:
        return None
    return next((make("Relu", x) for x, zero in term.orders("Max") if scalar(zero) == 0), None)


def capped_relu(term: Term) -> Term | None:
    for x, cap in term.orders("Min"):
        if x.kind == "Relu" and (scalar(cap) or 0) > 0:
            return make("Clip", x.inputs[0], 0, cap)
    return None


def hard_sigmoid(term: Term) -> Term | None:
    if term.kind != "Div" or (clip := term.inputs[0]).kind != "Clip" or term.dtype != np.float32:
        return None
    if [scalar(x) for x in (*clip.inputs[1:], term.inputs[1])] != [0, 6, 6]:
        return None
    found = (x for x, shift in clip.inputs[0].orders("Add") if scalar(shift) == 3)
    return next((make("HardSigmoid", x, alpha=1 / 6, beta=0.5) for x in found), None)


def leaky_relu(term: Term) -> Term | None:
    if term.kind != "Where" or term.dtype != np.float32:
        return None
    test, x, other = term.inputs
    if test.kind not in ("Greater", "GreaterOrEqual") or test.inputs[0] is not x:
        return None
    for same, slope in other.orders("Mul"):
        if same is x and scalar(slope) and scalar(test.inputs[1]) == 0:
            return make("LeakyRelu", x, alpha=slope.number)
    return None


def _one_plus(term: Term, kind: str) -> Term | None:
    """Returns `y` in `1 + kind(y)`."""
    return next(
        (b.inputs[0] for a, b in term.orders("Add") if scalar(a) == 1 and b.kind == kind), None
    )


def _sources(term: Term, depth: int = 5) -> Iterator[Term]:
    """Yields the terms that `term` may be a polynomial in."""
    if scalar(term) is None:
        yield term
        if depth and term.kind in ("Add", "Div", "Mul", "Neg", "Pow"):
            yield from (source for x in term.inputs for source in _sources(x, depth - 1))


def _erfc_argument(term: Term) -> Term | None:
    """Returns `z` if `term` is `erfc(z)`.

    Each release of JAX expands `erfc` into other polynomials of `abs(z)`, and leaves no name on
    them. So they are evaluated: across float32, and at each number that they mention.
    """
    if term.kind != "Where" or not term.inputs[0].inputs:
        return None
    z = term.inputs[0].inputs[0]
    z = z.inputs[0] if z.kind == "Abs" else z
    *_, last = steps = in_order([term], until=z)
    numbers = [step.number for step in steps if scalar(step) is not None]
    operators = [step for step in steps if step is not z and scalar(step) is None]
    if len(operators) not in _ERFC_TERMS or any(step.kind not in _SMOOTH for step in operators):
        return None
    sizes = np.array([*np.linspace(0, 11, 4001), *np.geomspace(1e-30, 3e38, 500), *numbers], "f4")
    values = {z: np.nan_to_num(np.concatenate([sizes, -sizes]))}
    for step in operators:
        inputs = [values.get(x, x.array) for x in step.inputs]
        values[step] = evaluated(step.kind, inputs, step.attributes)
    exact = [math.erfc(value) for value in values[z]]
    allowed = np.minimum(4e-7, 1e-4 * np.array(exact) + 1e-30)  # The tails have fewer digits.
    return z if (abs(values[last] - exact) <= allowed).all() else None


def _gates(term: Term) -> Iterator[tuple[Term, str]]:
    """Yields `x` and GELU's approximation, if `term` is twice the factor that GELU gives `x`."""
    forms = [
        (_one_plus(term, "Erf"), [0, 1 / _ROOT_2], "none"),
        (_one_plus(term, "Tanh"), [0, _ROOT_2_OVER_PI, 0, _ROOT_2_OVER_PI * _CUBIC], "tanh"),
        (_erfc_argument(term), [0, -1 / _ROOT_2], "none"),
    ]
    for argument, coefficients, approximation in forms:
        for x in _sources(argument) if argument else ():
            if argument and is_polynomial(argument, x, coefficients):
                yield x, approximation


def gelu(term: Term) -> Term | None:
    for gate in factors(term).above if term.kind in ("Div", "Mul") else ():
        for x, approximation in _gates(gate):
            if rest := factors(term, keep=x).without([x, gate]):
                result = make("Gelu", x, approximate=approximation)
                return rest._replace(number=2 * rest.number).applied_to(result)
    return None


def doubled_and_halved(term: Term) -> Term | None:
    """Where the half comes after the product, `gelu` leaves `gelu(x) * 2 * 0.5`."""
    product = factors(term)
    is_bare = product.number == 1 and len(product.above) == 1 and not product.below
    return (
        product.above[0]
        if is_bare
        and product.above[0].kind in ("AveragePool", "Gelu")
        and product.above[0] is not term
        else None
    )


def silu(term: Term) -> Term | None:
    """A sigmoid by itself stays as it is: ONNX Runtime's gives 0 for its small values."""
    for gate in factors(term).below if term.kind in ("Div", "Mul") else ():
        exponent = _one_plus(gate, "Exp")
        if exponent and exponent.kind == "Neg":
            (x,) = exponent.inputs
            if rest := factors(term, keep=x).without([x], [gate]):
                return rest.applied_to(make("Mul", x, make("Sigmoid", x)))
    return None


def spelled_gelu(term: Term) -> Term | None:
    if term.kind != "Gelu":
        return None
    (x,) = term.inputs
    if term.attributes["approximate"] == "none":
        gate = make("Add", make("Erf", make("Div", x, _ROOT_2)), 1)
        return make("Mul", make("Mul", x, gate), 0.5)
    cubic = make("Add", x, make("Mul", make("Pow", x, 3), _CUBIC))
    gate = make("Add", make("Tanh", make("Mul", cubic, _ROOT_2_OVER_PI)), 1)
    return make("Mul", make("Mul", x, 0.5), gate)


def as_output(term: Term) -> Term:
    """ONNX Runtime fuses no GELU with tanh that is an output, and sees through an `Identity`."""
    is_gelu = term.kind == "Mul" and _one_plus(term.inputs[1], "Tanh")
    return make("Sum", term, known=term.shape) if is_gelu else term


PATTERNS = (relu, capped_relu, hard_sigmoid, leaky_relu, gelu, doubled_and_halved, silu)
SPELLINGS = (spelled_gelu,)
