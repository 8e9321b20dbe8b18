"""Decides whether two traces of one function compute the same at given sizes."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import subjaxprs

from jaxdist._compat import export as compat
from jaxdist._compat import numbering
from jaxdist._compat.sizes import is_symbolic, value_at
from jaxdist.program import mlir, tracing
from jaxdist.program._equalities import Sizes
from jaxdist.program._runner import Runner
from jaxdist.program._spec import Variable, is_key

_MAX_ELEMENTS = 2**28


class _Run(NamedTuple):
    """How the inputs of one trial are drawn."""

    spread: float  # Of floats.
    bound: int = 2  # Of integers.
    positive: bool = False
    alike: bool = False  # Whether inputs of one type are equal.


_RUNS = (_Run(1), _Run(1, 4, positive=True, alike=True), _Run(10, 16), _Run(300, 128))


def _by_name(traced: tracing.Traced, outputs: Any, results: Collection[str] | None) -> dict:
    """Returns the chosen results, and the new state under `(name,)`."""
    signature = traced.signature
    names = [variable.name for variable in signature.outputs[: signature.results]]
    found: dict[Any, Any] = dict(zip(names, outputs, strict=False))
    found = {name: value for name, value in found.items() if results is None or name in results}
    state = zip(signature.state, outputs[signature.results :], strict=False)
    return found | {(name,): value for name, value in state}


def _same_layout(a: tracing.Traced, b: tracing.Traced, results: Collection[str] | None) -> bool:
    return results is not None or a.signature.result == b.signature.result


def by_structure(
    a: tracing.Traced, b: tracing.Traced, sizes: Sizes, results: Collection[str] | None
) -> bool:
    """Whether the two are the same operations. If not, they may still agree."""
    numbers = numbering.Numbering(sizes)
    first, second = (_by_name(each, numbers.outputs(each.jaxpr), results) for each in (a, b))
    return _same_layout(a, b, results) and first == second


def _types(jaxpr: Any) -> Iterator[Any]:
    made = (var for eqn in jaxpr.eqns for var in eqn.outvars)
    yield from (var.aval for var in (*jaxpr.invars, *made) if hasattr(var.aval, "shape"))
    for inner in subjaxprs(jaxpr):
        yield from _types(inner)


def can_run(traced: tracing.Traced, sizes: Sizes) -> bool:
    """Whether the arrays that grow with the sizes stay small enough for a trial."""
    shapes = (t.shape for t in _types(traced.jaxpr.jaxpr) if any(map(is_symbolic, t.shape)))
    return all(math.prod(value_at(n, sizes) for n in shape) <= _MAX_ELEMENTS for shape in shapes)


def _tolerance(traced: tracing.Traced) -> float:
    dtypes = {t.dtype for t in _types(traced.jaxpr.jaxpr) if jnp.issubdtype(t.dtype, jnp.inexact)}
    # Accelerators multiply float32 matrices with fewer bits.
    least = 1e-4 if jax.default_backend() == "cpu" else 5e-3
    return max([least, *(4 * float(jnp.finfo(dtype).eps) for dtype in dtypes)])


def _input(variable: Variable, shape: Any, run: _Run, generator: np.random.Generator) -> Any:
    spread, bound, positive, alike = run
    generator = np.random.default_rng(1) if alike else generator
    dtype = mlir.physical(variable).dtype
    if jnp.issubdtype(dtype, jnp.inexact):
        values = spread * generator.standard_normal(shape, np.float32)
        return np.asarray(abs(values) if positive else values).astype(dtype)
    values = generator.integers(2 if dtype == np.bool_ else bound, size=shape).astype(dtype)
    return mlir.from_physical(variable.dtype, values)


def _weight(variable: Variable, value: Any, generator: np.random.Generator) -> Any:
    """Returns `value`, unless it is missing or all zeros, which would hide a difference."""
    known = not isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer)
    shape: Any = mlir.physical(variable).shape
    if is_key(variable.dtype) or not jnp.issubdtype(variable.dtype, jnp.inexact):
        return value if known else _input(variable, shape, _RUNS[0], generator)
    if known and value.any():
        return value
    run = _Run(1 / math.sqrt(math.prod(shape[:-1]) or 1), positive=len(shape) < 2)
    return _input(variable, shape, run, generator)


def _close(a: Any, b: Any, tolerance: float) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if is_key(a.dtype) or not jnp.issubdtype(a.dtype, jnp.inexact):
        return np.array_equal(mlir.to_physical(a), mlir.to_physical(b))
    a, b = (np.asarray(x, np.complex128 if np.iscomplexobj(x) else np.float64) for x in (a, b))
    scale = np.abs(b[np.isfinite(b)])
    margin = tolerance * (scale.mean() if scale.size else 0)
    return np.allclose(a, b, rtol=tolerance, atol=margin, equal_nan=True)


def _runner(traced: tracing.Traced) -> Runner:
    code, signature = tracing.lower(traced, None, one_device=True)
    return Runner(code, compat.parse(code), signature, "")


def by_value(
    general: tracing.Traced,
    fixed: tracing.Traced,
    variables: Mapping[str, Any],
    results: Collection[str] | None,
) -> bool:
    """Whether the two agree on seeded inputs of the sizes that `fixed` was traced for."""
    if not _same_layout(general, fixed, results):
        return False
    generator, tolerance, signature = np.random.default_rng(0), _tolerance(fixed), fixed.signature
    runners = [(each, _runner(each)) for each in (general, fixed)]
    weights = {v.name: _weight(v, variables[v.name], generator) for v in signature.weights}
    shapes = [aval.shape for aval in fixed.jaxpr.in_avals[len(weights) :]]
    stateful = {*general.signature.state, *signature.state}
    telling: set[Any] = set()  # The outputs that were more than NaN in some run.
    for run in _RUNS:
        inputs = [_input(*x, run, generator) for x in zip(signature.inputs, shapes, strict=True)]
        found, expected = (
            {(name,): weights[name] for name in stateful}
            | _by_name(each, runner.flat(runner.weights(weights), inputs), results)
            for each, runner in runners
        )
        if found.keys() != expected.keys():
            return False
        if not all(_close(found[key], expected[key], tolerance) for key in found):
            return False
        values = {key: np.asarray(mlir.to_physical(value)) for key, value in expected.items()}
        telling |= {key for key, x in values.items() if not x.size or (x == x).any()}
        weights |= {name: expected[(name,)] for name in stateful}
    return telling == expected.keys()
