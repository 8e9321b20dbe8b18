"""The private and version-dependent parts of JAX that exporting and running programs need."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax._src import config as _config
from jax._src import core as _core
from jax._src import dispatch as _dispatch
from jax._src.export import _export
from jax.extend import mlir as _extend_mlir
from jax.extend.mlir import ir as _ir
from jax.interpreters import mlir as _mlir
from jax.interpreters import partial_eval as _partial_eval

ir: Any = _ir  # The bindings' stubs know nothing of their automatic downcasts.

_CALLING_CONVENTION = 10

# `Exported.call` under another name. JAX commits the results of its own primitive to a device, so
# a call that is fed the result of an earlier one, as each step of decoding is, would compile again.
_call_program = _core.Primitive("call_program")
_call_program.multiple_results = True
_call_program.def_effectful_abstract_eval(_export.call_exported_p.abstract_eval)
_call_program.def_impl(functools.partial(_dispatch.apply_primitive, _call_program))
_mlir.register_lowering(_call_program, _export._call_exported_lowering)


def parse(code: bytes, context: Any = None) -> Any:
    """Returns the StableHLO module that portable bytecode holds."""
    with context or _mlir.make_ir_context():
        return _extend_mlir.deserialize_portable_artifact(code)


def refine_shapes(module: Any) -> Any:
    """Returns a module whose shapes are all static, given one whose arguments' are."""
    code = _extend_mlir.refine_polymorphic_shapes(
        _mlir.module_to_bytecode(module),
        enable_shape_assertions=True,
        validate_static_shapes=True,
        enable_shardy=True,
    )
    return ir.Module.parse(code, module.context)


def export(fn: Callable[..., Any], avals: Sequence[Any], platforms: Sequence[str] | None) -> Any:
    """Exports `fn` with all its arguments, and without the paths of its source files."""
    with (
        _config.traceback_in_locations_limit(0),
        _config.jax_export_calling_convention_version(_CALLING_CONVENTION),
    ):
        return jax.export.export(jax.jit(fn, keep_unused=True), platforms=platforms)(*avals)


def eliminate_dead_code(
    closed: Any, used_outputs: Sequence[bool], keep_inputs: Sequence[bool]
) -> tuple[Callable[..., list[Any]], list[bool]]:
    """Returns a function for the used outputs alone, and which of the inputs it takes."""
    live, used = _partial_eval.dce_jaxpr(closed.jaxpr, list(used_outputs), list(keep_inputs))

    def program(*args: Any) -> list[Any]:
        return jax.core.eval_jaxpr(live, closed.consts, *args)

    return program, used


def runs_eagerly() -> bool:
    """Whether the caller is outside of `jit`, `grad`, `vmap` and all other transformations."""
    return _core.trace_state_clean()


def constraints_of(scope: Any) -> tuple[str, ...]:
    return tuple(constraint.debug_str for constraint in scope._explicit_constraints)


def keep_constraints(scope: Any, kept: Collection[str]) -> None:
    """Forgets the others: JAX cannot export a constraint on a size that no argument has."""
    scope._explicit_constraints[:] = [c for c in scope._explicit_constraints if c.debug_str in kept]


def varying_axes(value: Any) -> frozenset[Any]:
    """Returns the axes of an enclosing `shard_map` along which `value` is known to differ."""
    return jax.typeof(value).manual_axis_type.varying


def key_impl_name(dtype: Any) -> str:
    return dtype._impl.name


def compiled_opcodes(compiled: Any) -> list[str]:
    """Returns the opcode, such as `kAllReduce`, of each instruction that XLA made."""
    modules = compiled.runtime_executable().hlo_modules()
    return [i.opcode.name for m in modules for c in m.computations() for i in c.instructions()]


@functools.cache
def _blank_exported() -> Any:
    # The constructor's private fields differ between versions, so a real one is altered instead.
    return export(lambda: [], [], ["cpu"])


def as_function(
    code: bytes,
    inputs: Sequence[jax.ShapeDtypeStruct],
    outputs: Sequence[jax.ShapeDtypeStruct],
    *,
    platforms: Sequence[str],
    needs_refinement: bool = False,
    devices: int = 1,
    kept: Sequence[int] | None = None,
) -> Callable[..., list[Any]]:
    """Returns a traceable function that calls the `main` of portable bytecode.

    Args:
        code: The program.
        inputs: The types of the function's arguments.
        outputs: The types of its results.
        platforms: What the program was lowered for. Empty means any platform.
        needs_refinement: Whether the program has dynamic shapes or serves several platforms.
        devices: The number of devices that the program runs on.
        kept: The positions of the arguments that `main` takes, if not all.
    """
    no_inputs, no_outputs = (None,) * len(inputs), (None,) * len(outputs)
    exported = dataclasses.replace(
        _blank_exported(),
        fun_name="program",
        in_tree=jax.tree.structure(((0,) * len(inputs), {})),
        out_tree=jax.tree.structure([0] * len(outputs)),
        in_avals=tuple(jax.core.ShapedArray(a.shape, a.dtype) for a in inputs),
        out_avals=tuple(jax.core.ShapedArray(a.shape, a.dtype) for a in outputs),
        _in_named_shardings=no_inputs,
        _out_named_shardings=no_outputs,
        in_shardings_hlo=no_inputs,
        out_shardings_hlo=no_outputs,
        nr_devices=devices,
        platforms=tuple(platforms) or ("cpu",),
        disabled_safety_checks=() if platforms else (jax.export.DisabledSafetyCheck.platform(),),
        mlir_module_serialized=code,
        module_kept_var_idx=tuple(range(len(inputs)) if kept is None else kept),
        uses_global_constants=needs_refinement,
    )
    return lambda *args: _call_program.bind(*args, exported=exported)
