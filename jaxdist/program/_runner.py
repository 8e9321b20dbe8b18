"""Calls a stored program: checks arguments, compiles once for each shape, and differentiates."""

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxdist import _names
from jaxdist._compat import export as compat
from jaxdist._compat import mlir_probe
from jaxdist.program import mlir, trees
from jaxdist.program._signature import Signature, check_shapes, conform
from jaxdist.program._spec import Variable, is_key
from jaxdist.program.tracing import differentiable

_DTYPE = operator.attrgetter("dtype")
_ONCE = "A loaded model can be differentiated only once. Use its source for higher derivatives."


def precision(variables: Sequence[Variable]) -> Callable[[], contextlib.AbstractContextManager]:
    """Returns a context that turns on 64-bit types, if the variables need them."""
    wide = (np.int64, np.uint64, np.float64, np.complex128)
    if any(not is_key(v.dtype) and v.dtype in wide for v in variables):
        return functools.partial(jax.enable_x64, True)
    return contextlib.nullcontext


def _varying_like(values: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """Inside `shard_map`, marks `values` as differing along each axis that any of `others` does."""
    axes = frozenset().union(*map(compat.varying_axes, others))
    lacking = (tuple(axes - compat.varying_axes(value)) for value in values)
    return [
        jax.lax.pcast(value, more, to="varying") if more else value
        for value, more in zip(values, lacking, strict=True)
    ]


def _opaque(function: Callable[..., list[Any]], no_gradient: str) -> Callable[..., list[Any]]:
    """JAX cannot transform StableHLO: `vmap` runs it in a loop, and `grad` says why it cannot."""
    mapped = jax.custom_batching.sequential_vmap(function)
    call = jax.custom_jvp(lambda *args: _varying_like(mapped(*args), args))

    @call.defjvp
    def refuse(*_: Any) -> Any:
        raise ValueError(no_gradient)

    return call


def _with_gradient(
    forward: Callable[..., list[Any]],
    backward: Callable[..., list[Any]],
    varied: Sequence[int],
    measured: Sequence[int],
) -> Callable[..., list[Any]]:
    @jax.custom_vjp
    def call(*args: Any) -> list[Any]:
        return forward(*args)

    def pull_back(args: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        found = backward(*args, *(cotangents[i] for i in measured))
        by_position = dict(zip(varied, found, strict=True))
        return tuple(by_position.get(i) for i in range(len(args)))

    call.defvjp(lambda *args: (call(*args), args), pull_back)
    return call


def _cannot_run(error: Exception) -> ValueError:
    return ValueError(f"JAX {jax.__version__} cannot run the program: {error}")


class Runner:
    """Runs `code`. With a `gradient` (bytecode; else the reason for none) it has a VJP."""

    def __init__(self, code: bytes, module: Any, signature: Signature, gradient: bytes | str):
        self._code, self._signature, self._gradient = code, signature, gradient
        self._ins = [mlir.physical(v) for v in (*signature.weights, *signature.inputs)]
        self._outs = [mlir.physical(v) for v in signature.outputs]
        self._check_runnable(module)
        self._needs_refinement = (
            len(signature.platforms) > 1
            or bool(mlir.module_attribute(module, "jax.uses_shape_polymorphism"))
            or any(variable.size is None for variable in self._ins)
        )
        self.nest = trees.builder(signature.result)
        self._precision = precision([*self._ins, *self._outs])
        self._jitted = self._jit(self._call)

    def _jit(self, function: Callable[..., list[Any]], donated: Sequence[int] = ()) -> Any:
        if self._signature.devices == 1:
            return jax.jit(function, donate_argnums=donated)
        mesh = jax.sharding.Mesh(jax.devices()[: self._signature.devices], "devices")
        everywhere = jax.NamedSharding(mesh, jax.P())
        return jax.jit(
            function, in_shardings=everywhere, out_shardings=everywhere, donate_argnums=donated
        )

    def _check_runnable(self, module: Any) -> None:
        signature = self._signature
        if odd := [v.name for v in (*self._ins, *self._outs) if v.dtype == object]:
            raise ValueError(f"The program cannot be run: {odd[0]!r} is not an array.")
        extra = len(mlir.main_block(module).arguments) - len(signature.parameters)
        if extra and len(signature.platforms) < 2:
            raise ValueError(
                "The program serves several platforms but does not say which. Export it for one, "
                "or give jaxdist the bytes of Exported.serialize()."
            )
        if signature.devices > jax.device_count():
            raise ValueError(
                f"The program runs on {signature.devices} devices, and this process has "
                f"{jax.device_count()}. On a CPU, set JAX_NUM_CPU_DEVICES={signature.devices} "
                "before JAX starts."
            )

    def _function(self, code: bytes, ins: Any, outs: Any, no_gradient: str) -> Any:
        function = compat.as_function(
            code,
            ins,
            outs,
            platforms=self._signature.platforms,
            needs_refinement=self._needs_refinement,
            devices=self._signature.devices,
            kept=self._signature.kept,
        )
        return _opaque(function, no_gradient)

    @functools.cached_property
    def _general(self) -> Callable[..., list[Any]]:
        scope = jax.export.SymbolicScope(self._signature.constraints)
        ins, outs = ([v.struct(scope) for v in group] for group in (self._ins, self._outs))
        if isinstance(self._gradient, str):
            return self._function(self._code, ins, outs, self._gradient)
        varied, measured = differentiable(ins), differentiable(outs)
        backward_types = [*ins, *(outs[i] for i in measured)], [ins[i] for i in varied]
        backward = self._function(self._gradient, *backward_types, _ONCE)
        forward = self._function(self._code, ins, outs, _ONCE)
        return _with_gradient(forward, backward, varied, measured)

    def _special(self, args: Sequence[Any]) -> Callable[..., list[Any]]:
        """Serves a program from another tool, whose outputs' sizes only refinement can tell."""
        module = mlir.specialize(self._code, [arg.shape for arg in args], None)
        types = (value.type for value in mlir.returned(mlir.main_block(module)))
        outs = [jax.ShapeDtypeStruct(*mlir.shape_and_dtype(t)) for t in types]
        return self._function(mlir_probe.serialize(module), args, outs, str(self._gradient))

    def _call(self, weights: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        args = [mlir.to_physical(value) for value in (*weights, *inputs)]
        signature = self._signature
        check_shapes(self._ins, [a.shape for a in args], signature.constraints, signature.branches)
        unknown_sizes = any(-1 in variable.dims for variable in self._outs)
        function = self._special(args) if unknown_sizes else self._general
        results = function(*_varying_like(args, args))
        outputs = zip(signature.outputs, results, strict=True)
        return [mlir.from_physical(variable.dtype, value) for variable, value in outputs]

    def weights(self, variables: Any) -> list[Any]:
        """Returns the program's weights, in order, from a flat dict or a model."""
        wanted = self._signature.weights
        if not (isinstance(variables, Mapping) and all(v.name in variables for v in wanted)):
            variables = _names.split(variables)[1]
        if missing := [v.name for v in wanted if v.name not in variables]:
            more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
            raise ValueError(f"The variables lack the weights {missing[:5]}{more}.")
        return [conform(variable, variables[variable.name]) for variable in wanted]

    def _run(self, jitted: Any, weights: Any, inputs: Sequence[Any]) -> list[Any]:
        inputs = [conform(*pair) for pair in zip(self._signature.inputs, inputs, strict=True)]
        try:
            with self._precision():
                return jitted(weights, inputs)
        except jax.errors.JaxRuntimeError as error:
            raise _cannot_run(error) from error

    def flat(self, weights: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """Returns the flat outputs. Shapes are checked while tracing, so only once each."""
        return self._run(self._jitted, weights, inputs)

    def in_place(self, donated: Collection[int]) -> Callable[[Any, Sequence[Any]], list[Any]]:
        """Returns a `flat` whose outputs reuse the memory of the state and the `donated` inputs.

        Its first argument is a pair: the weights with None for each of the state, and the state.
        """
        names = [weight.name for weight in self._signature.weights]

        # The state comes last, as in the outputs: JAX pairs arrays of one type in their order.
        def program(weights: Sequence[Any], *args: Any) -> list[Any]:
            state = dict(zip(self._signature.state, args[-1], strict=True))
            return self._call(list(map(state.get, names, weights)), args[:-1])

        jitted = self._jit(program, [1 + i for i in (*donated, len(self._signature.inputs))])
        return functools.partial(self._run, lambda held, inputs: jitted(held[0], *inputs, held[1]))

    def bound(self, weights: Sequence[Any], donated: Collection[int]) -> Callable[..., Any]:
        """Returns `call(args, kwargs)` for a program without state, which gives the nested result.

        A decode step can take as little as 50 microseconds, so arguments that need no conversion
        pass through as little Python as possible.
        """
        signature, nest = self._signature, self.nest
        jitted = self._jit(lambda held, *args: self._call(held, args), [1 + i for i in donated])
        dtypes = [variable.dtype for variable in signature.inputs]
        numbered = (trees.builder(layout)(range(len(dtypes))) for _, layout in signature.arguments)
        order, usual = jax.tree.flatten(tuple(numbered))
        direct = order == list(range(len(dtypes))) and self._precision is contextlib.nullcontext
        flatten = jax.tree_util.default_registry.flatten

        def call(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
            try:
                inputs, given = flatten(args)
                fits = direct and not kwargs and given == usual and [*map(_DTYPE, inputs)] == dtypes
            except (AttributeError, TypeError, ValueError):  # `bind` converts it, or explains.
                fits = False
            if not fits:
                inputs = signature.bind(args, kwargs)
                return nest(self._run(lambda held, given: jitted(held, *given), weights, inputs))
            try:
                return nest(jitted(weights, *inputs))
            except jax.errors.JaxRuntimeError as error:
                raise _cannot_run(error) from error

        return call

    def compile(self, weights: Sequence[Any], inputs: Sequence[Any]) -> Any:
        """Returns XLA's executable for arguments of these types."""
        with self._precision():
            return self._jitted.lower(weights, inputs).compile()
