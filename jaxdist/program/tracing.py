"""Traces a function to a jaxpr with named arguments, and lowers that to StableHLO."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import InconclusiveDimensionOperation, subjaxprs

from jaxdist._compat import export as compat
from jaxdist._compat import mlir_probe
from jaxdist._compat.export import ir
from jaxdist.program import mlir, trees
from jaxdist.program._signature import Signature
from jaxdist.program._spec import InputSpec, Variable, input_variables, is_key, symbols

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")

_ARRAYS = (jax.Array, np.ndarray, np.generic)


@dataclasses.dataclass(frozen=True)
class Traced:
    """A jaxpr from the weights and inputs to the outputs, all flat, with keys as their data."""

    jaxpr: Any
    signature: Signature
    scope: Any

    def state_outputs(self, names: Collection[str]) -> list[int]:
        """Returns the positions of the outputs that are the new values of these weights."""
        signature = self.signature
        return [signature.results + i for i, name in enumerate(signature.state) if name in names]

    def weights_read(self, outputs: Collection[int]) -> set[str]:
        """Returns the names of the weights on which these outputs depend."""
        wanted = [i in outputs for i in range(len(self.jaxpr.out_avals))]
        _, used = compat.eliminate_dead_code(self.jaxpr, wanted, [False] * len(self.jaxpr.in_avals))
        return {v.name for v, read in zip(self.signature.weights, used, strict=False) if read}


@dataclasses.dataclass(frozen=True)
class Changed:
    """What a traced function returns to make the new values of some weights outputs too."""

    result: Any
    state: Mapping[str, Any]


def is_spec(value: Any) -> bool:
    """Whether this leaf of a spec stands for an input. Any other is a constant."""
    return isinstance(value, InputSpec | jax.ShapeDtypeStruct | jax.Array | np.ndarray)


def is_constant(node: Any) -> bool:
    """Whether this part of a spec holds no input."""
    return not trees.flatten(node, is_spec, keep_constants=False)[0]


def flatten_specs(specs: Any) -> tuple[list[Any], Any]:
    """Flattens down to inputs and whole constants, which stay the very objects given."""
    return jax.tree.flatten(specs, is_leaf=lambda n: n is not specs and is_constant(n))


def canonical(dtype: Any) -> Any:
    return dtype if is_key(dtype) else jax.dtypes.canonicalize_dtype(dtype)


def positional_names(fn: Callable[..., Any]) -> list[str]:
    """Returns the names of the parameters that can be given by position."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def describe_inputs(
    specs: Sequence[Any], parameters: Sequence[str]
) -> tuple[list[Variable], tuple[tuple[str, trees.Layout], ...]]:
    """Returns the inputs that `specs` declare, and each argument that holds one with its layout."""
    names = [*parameters, *(f"input{i}" for i in range(len(parameters), len(specs)))]
    leaves, layout = trees.flatten(list(specs), is_spec, keep_constants=False)
    given = [InputSpec.from_tensor(leaf) for _, leaf in leaves]
    given = [InputSpec(spec.shape, canonical(spec.dtype), spec.name) for spec in given]
    labels = [
        spec.name or ".".join((names[int(path[0])], *path[1:]))
        for (path, _), spec in zip(leaves, given, strict=True)
    ]
    if twice := sorted({label for label in labels if labels.count(label) > 1}):
        raise ValueError(f"Several inputs are called {twice[0]!r}. Give each a name of its own.")
    positions = dict.fromkeys(int(path[0]) for path, _ in leaves)
    arguments = tuple(
        (labels[child] if isinstance(child, int) else names[position], child)
        for position, child in zip(positions, layout["children"] if layout else (), strict=True)
    )
    return input_variables(given, labels), arguments


def fill(specs: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """Returns the arguments that `specs` describe, with `values` for the inputs."""
    flat, treedef = flatten_specs(list(specs))
    remaining = iter(values)
    return treedef.unflatten(next(remaining) if is_spec(leaf) else leaf for leaf in flat)


def scope_of(values: Iterable[Any]) -> Any:
    """Returns the scope of the symbolic sizes in the values' shapes, or a new one."""
    sizes = (size for value in values for size in value.shape if jax.export.is_symbolic_dim(size))
    return next((size.scope for size in sizes), jax.export.SymbolicScope())


def new_scope(specs: Sequence[Any], inputs: Sequence[Variable], constraints: Sequence[str]) -> Any:
    if isinstance(constraints, str):
        raise TypeError(f"constraints must be a list, such as [{constraints!r}].")
    inherited = compat.constraints_of(scope_of(filter(is_spec, flatten_specs(list(specs))[0])))
    known = symbols(size for variable in inputs for size in variable.dims)
    for constraint in constraints:
        if unknown := [name for name in symbols([constraint]) if name not in known]:
            raise ValueError(
                f"The constraint {constraint!r} uses {unknown[0]!r}, but the dynamic sizes are "
                f"{known}. Name a size in its spec, as in InputSpec([None, {unknown[0]!r}])."
            )
    return jax.export.SymbolicScope([*inherited, *constraints])


def _explain(error: Exception, inputs: Sequence[Variable]) -> str | None:
    """Returns advice if `error` comes of a dynamic size."""
    text = str(error).strip().split("\n")[0]
    axes: dict[str, str] = {}
    for variable in inputs:
        for axis, size in enumerate(variable.dims):
            for name in symbols([size]):
                axes.setdefault(name, f"axis {axis} of {variable.name!r}")
    involved = [name for name in axes if name in symbols([text])]
    if "_DimExpr" in text:
        return (
            f"{text}. The model needs a dynamic size as a Python int, as len(x) and range() do. "
            "Use x.shape[0] in array operations, or give the size a fixed value in its InputSpec."
        )
    about_sizes = isinstance(error, InconclusiveDimensionOperation | IndexError) or any(
        word in text.lower() for word in ("shape", "dimension", "size", "slice")
    )
    if not (involved and about_sizes):
        return None
    advice = [f"{text.rstrip('.')}.", "; ".join(f"{n} is {axes[n]}" for n in involved) + "."]
    if len(involved) > 1:
        advice.append(
            "If two sizes are always equal, give them the same name, as in InputSpec([None, 't'])."
        )
    advice.append(
        "If the model compares or slices with a size, bound it, as in "
        f"constraints=['{involved[-1]} <= 64']. If it takes only one size, write that in the spec."
    )
    return " ".join(advice)


def _output(path: tuple[str, ...], value: Any, user_sizes: Sequence[str]) -> Variable:
    dims = tuple(size if isinstance(size, int) else str(size) for size in value.shape)
    shape = tuple(size if isinstance(size, int) or size in user_sizes else -1 for size in dims)
    name = ".".join(path if path and not path[0].isdigit() else ("output", *path))
    return Variable(name, shape, value.dtype, dims=dims)


def describe_outputs(
    result: Any, user_sizes: Sequence[str] = ()
) -> tuple[list[Any], tuple[Variable, ...], trees.Layout]:
    """Returns a result's arrays, their variables and their layout."""
    kinds = (*_ARRAYS, jax.ShapeDtypeStruct, int, float, complex)
    leaves, layout = trees.flatten(
        result, lambda leaf: isinstance(leaf, kinds) or jax.export.is_symbolic_dim(leaf)
    )
    values = [v if isinstance(v, jax.ShapeDtypeStruct) else jnp.asarray(v) for _, v in leaves]
    paths = (path for path, _ in leaves)
    outputs = tuple(_output(p, v, user_sizes) for p, v in zip(paths, values, strict=True))
    return values, outputs, layout


def trace(
    fn: Callable[..., Any],
    specs: Sequence[Any],
    variables: Mapping[str, Any],
    parameters: Sequence[str],
    constraints: Sequence[str] = (),
    scope: Any = None,
) -> Traced:
    """Traces `fn(variables, *arguments)`, whose arguments are called `parameters`."""
    inputs, arguments = describe_inputs(specs, parameters)
    scope = scope or new_scope(specs, inputs, constraints)
    for name, value in variables.items():
        if not (isinstance(name, str) and hasattr(value, "shape") and hasattr(value, "dtype")):
            raise TypeError(
                f"variables[{name!r}] is a {type(value).__name__}. variables must be a flat dict "
                "from dotted names to arrays."
            )
    weights = [Variable(n, tuple(v.shape), canonical(v.dtype), True) for n, v in variables.items()]
    user_sizes = symbols(size for variable in inputs for size in variable.shape)
    found: list[Any] = []

    def program(*flat: Any) -> list[Any]:
        values = [
            mlir.from_physical(variable.dtype, value)
            for variable, value in zip([*weights, *inputs], flat, strict=True)
        ]
        result = fn(
            dict(zip(variables, values, strict=False)), *fill(specs, values[len(weights) :])
        )
        changed = result if isinstance(result, Changed) else Changed(result, {})
        arrays, outputs, layout = describe_outputs(changed.result, user_sizes)
        state = {name: jnp.asarray(value) for name, value in changed.state.items()}
        outputs += tuple(_output(("new_state", n), v, user_sizes) for n, v in state.items())
        found[:] = outputs, layout, tuple(state)
        return [mlir.to_physical(array) for array in (*arrays, *state.values())]

    # Bare shapes and dtypes: a sharding here would tie the program to today's devices.
    structs = [mlir.physical(variable).struct(scope) for variable in (*weights, *inputs)]
    try:
        jaxpr = jax.make_jaxpr(program)(*structs)
    except (TypeError, ValueError, IndexError, InconclusiveDimensionOperation) as error:
        if (advice := _explain(error, inputs)) is None:
            raise
        raise ValueError(f"The model cannot be traced with dynamic sizes: {advice}") from error
    outputs, layout, state = found
    bounds = compat.constraints_of(scope)
    signature = Signature(
        tuple(weights), tuple(inputs), outputs, arguments, layout, bounds, state=state
    )
    return Traced(jaxpr, signature, scope)


def _export(
    fn: Callable[..., Any],
    structs: Sequence[Any],
    names: Sequence[str],
    platforms: Sequence[str] | None,
    one_device: bool,
) -> tuple[bytes, Any]:
    exported = compat.export(fn, structs, platforms)
    module = compat.parse(exported.mlir_module_serialized)
    with module.context:
        if one_device:
            mlir.remove_shardings(module)
        arguments = list(mlir.main_block(module).arguments)
        for argument, name in zip(reversed(arguments), reversed(names), strict=False):
            argument.set_location(ir.Location.name(name))
        return mlir_probe.serialize(module), exported


def structs_of(avals: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]


def _live(traced: Traced) -> Callable[..., list[Any]]:
    jaxpr = traced.jaxpr
    keep = [True] * len(jaxpr.out_avals), [True] * len(jaxpr.in_avals)
    return compat.eliminate_dead_code(jaxpr, *keep)[0]


def lower(
    traced: Traced, platforms: Sequence[str] | None, *, one_device: bool = False
) -> tuple[bytes, Signature]:
    """Returns portable bytecode for these platforms, or for the default one."""
    if platforms is not None and (not platforms or not set(platforms) <= {*PLATFORMS}):
        raise ValueError(
            f"platforms must list some of 'cpu', 'cuda', 'rocm' and 'tpu', but is {platforms!r}."
        )
    names = [variable.name for variable in traced.signature.parameters]
    structs = structs_of(traced.jaxpr.in_avals)
    try:
        code, exported = _export(_live(traced), structs, names, platforms, one_device)
    except (NotImplementedError, ValueError, RuntimeError) as error:
        used = _primitives(traced.jaxpr.jaxpr)
        if any(name.endswith("_callback") or name == "debug_print" for name in used):
            raise ValueError(
                "The function calls back into Python, as jax.debug.print and jax.pure_callback "
                "do, and a stored program cannot. Remove the callback."
            ) from error
        if any(name.startswith("dot_product_attention_") for name in used):
            raise ValueError(
                "The function uses cuDNN's attention, which JAX cannot store. Give "
                'dot_product_attention implementation="xla" here: the weights stay the same.'
            ) from error
        able = [p for p in PLATFORMS if _lowers(traced, p)]
        if lacking := [p for p in platforms or () if able and p not in able]:
            raise ValueError(
                f"The model has an operation that JAX cannot store for {' or '.join(lacking)}: "
                f"{str(error).strip().splitlines()[0].rstrip('.')}. Pass platforms={able}."
            ) from error
        raise
    devices = 1 if one_device else exported.nr_devices
    return code, dataclasses.replace(
        traced.signature, platforms=tuple(exported.platforms), devices=devices
    )


def _lowers(traced: Traced, platform: str) -> bool:
    try:
        compat.export(_live(traced), structs_of(traced.jaxpr.in_avals), [platform])
    except (NotImplementedError, ValueError, RuntimeError):
        return False
    return True


def _primitives(jaxpr: Any) -> set[str]:
    return {eqn.primitive.name for eqn in jaxpr.eqns}.union(*map(_primitives, subjaxprs(jaxpr)))


def differentiable(values: Sequence[Any]) -> list[int]:
    """Returns the positions of the values that have a gradient."""
    return [i for i, value in enumerate(values) if jnp.issubdtype(value.dtype, jnp.inexact)]


def lower_gradient(traced: Traced, platforms: Sequence[str]) -> bytes:
    """Lowers `(*arguments, *output cotangents) -> cotangents`, where the values are inexact."""
    primal = _live(traced)
    ins, outs = structs_of(traced.jaxpr.in_avals), structs_of(traced.jaxpr.out_avals)
    varied, measured = differentiable(ins), differentiable(outs)

    def gradient(*flat: Any) -> list[Any]:
        def program(*values: Any) -> list[Any]:
            args = dict(enumerate(flat[: len(ins)])) | dict(zip(varied, values, strict=True))
            results = primal(*args.values())
            return [results[i] for i in measured]

        _, pullback = jax.vjp(program, *(flat[i] for i in varied))
        return list(pullback(list(flat[len(ins) :])))

    structs = [*ins, *(outs[i] for i in measured)]
    return _export(gradient, structs, (), platforms, one_device=True)[0]
