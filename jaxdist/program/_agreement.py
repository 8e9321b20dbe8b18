"""Decides whether two traces of one function compute the same at given sizes."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import subjaxprs

from jaxdist._compat import export as compat
from jaxdist._compat import numbering
from jaxdist._compat.sizes import is_symbolic, value_at
from jaxdist.program import mlir, tracing, trials
from jaxdist.program._equalities import Sizes
from jaxdist.program._graph import build_graph
from jaxdist.program._runner import Runner
from jaxdist.program._spec import Variable, is_key

_MAX_ELEMENTS = 2**28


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


def _weight(variable: Variable, value: Any, generator: np.random.Generator) -> Any:
    """Returns `value`, unless it is missing or all zeros, which would hide a difference."""
    known = not isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer)
    shape: Any = mlir.physical(variable).shape
    if is_key(variable.dtype) or not jnp.issubdtype(variable.dtype, jnp.inexact):
        return value if known else trials.draw(variable, shape, trials.UNIT, generator)
    if known and value.any():
        return value
    trial = trials.Trial(1 / math.sqrt(math.prod(shape[:-1]) or 1), signed=len(shape) > 1)
    return trials.draw(variable, shape, trial, generator)


def _close(a: Any, b: Any, tolerance: float) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if is_key(a.dtype) or not jnp.issubdtype(a.dtype, jnp.inexact):
        return np.array_equal(mlir.to_physical(a), mlir.to_physical(b))
    a, b = (np.asarray(x, np.complex128 if np.iscomplexobj(x) else np.float64) for x in (a, b))
    scale = np.abs(b[np.isfinite(b)])
    margin = tolerance * (scale.mean() if scale.size else 0)
    return np.allclose(a, b, rtol=tolerance, atol=margin, equal_nan=True)


def _lowered(traced: tracing.Traced) -> tuple[Runner, trials.Domain]:
    code, signature = tracing.lower(traced, None, one_device=True)
    module = compat.parse(code)
    domain = trials.domain(build_graph(module, signature), signature.inputs)
    return Runner(code, module, signature, ""), domain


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
    (first, _), (second, domain) = _lowered(general), _lowered(fixed)
    runners = [(general, first), (fixed, second)]
    weights = {v.name: _weight(v, variables[v.name], generator) for v in signature.weights}
    shapes = [aval.shape for aval in fixed.jaxpr.in_avals[len(weights) :]]
    stateful = {*general.signature.state, *signature.state}
    telling: set[Any] = set()  # The outputs that were more than NaN in some run.
    for trial in domain.trials:
        inputs = [
            trials.draw(variable, shape, trial, generator, domain.tables.get(variable.name))
            for variable, shape in zip(signature.inputs, shapes, strict=True)
        ]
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
