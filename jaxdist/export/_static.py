"""`to_static`: a model that is compiled, and whose calls are checked against a spec."""

import copy
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxdist import _names
from jaxdist.export import _constants, _keras, _state
from jaxdist.export._loaded import LoadedFunction, LoadedModel
from jaxdist.program import (
    Program,
    Variable,
    branches,
    check_shapes,
    conform,
    module_scopes,
    tracing,
    trees,
)

_OMITTED = object()


def checked_spec(input_spec: Any) -> list[Any] | None:
    if not isinstance(input_spec, list | tuple | None):
        raise TypeError(
            "input_spec must be a list with an entry for each argument, such as "
            f"[InputSpec([None, 16])], not {input_spec!r}."
        )
    return None if input_spec is None else list(input_spec)


def _collect(spec: Any, value: Any, path: tuple[str, ...], where: str, found: dict) -> None:
    """Checks an argument's constants against the spec, and puts its arrays into `found`."""
    if tracing.is_constant(spec):
        if value is not _OMITTED and not _constants.compatible(spec, value):
            raise ValueError(
                f"Argument {where!r} is {value!r}, but input_spec fixes it at {spec!r}. Leave it "
                "out, or call to_static again with the other value."
            )
    elif value is _OMITTED:
        raise TypeError(f"The call lacks the input {getattr(spec, 'name', None) or where!r}.")
    elif tracing.is_spec(spec):
        found[path] = value
    else:
        kind, wanted = trees.children_of(spec) or ("", {})
        given = trees.children_of(value)
        if given is None or given[1].keys() - wanted.keys():
            got = f"{type(value).__name__}{f' of {list(given[1])}' if given else ''}"
            raise ValueError(f"Argument {where!r} must be a {kind} of {list(wanted)}, not a {got}.")
        for key, child in wanted.items():
            part = given[1].get(key, _OMITTED)
            _collect(child, part, (*path, str(key)), f"{where}.{key}", found)


def _as_spec(leaf: Any) -> Any:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if tracing.is_spec(leaf) else leaf


class StaticFunction:
    """A compiled model that checks its calls. `to_static` makes one.

    Other attributes, such as `train`, `eval` and the layers, are those of the model.

    Attributes:
        input_spec: The spec that was given, or None.
        constraints: The bounds on its dynamic sizes.
        variables: What is passed as the function's first argument, or None. It can be replaced.
    """

    def __init__(
        self, model: Any, input_spec: Any, variables: Any, constraints: Sequence[str]
    ) -> None:
        if not (callable(model) or hasattr(model, "apply")):
            raise TypeError(
                f"A {type(model).__name__} cannot be called. Give an NNX module or a function; "
                "weights go with their function, as in (module.apply, ..., variables=weights)."
            )
        if variables is not None and _constants.is_stateful(getattr(model, "__self__", model)):
            raise TypeError("An NNX module holds its own weights, so leave out variables=.")
        if inspect.isroutine(model):
            functools.update_wrapper(self, model, updated=())
        self._model, self.variables, self.constraints = model, variables, constraints
        self.input_spec = checked_spec(input_spec)
        self._shared: dict[Any, Any] = {}  # With the copies that `__get__` binds to instances.

    def __get__(self, instance: Any, owner: type | None = None) -> "StaticFunction":
        if instance is None or not inspect.isfunction(self._model):
            return self
        bound = copy.copy(self)
        bound._model = types.MethodType(self._model, instance)
        return bound

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._model, name)

    def __repr__(self) -> str:
        name = getattr(self._model, "__name__", type(self._model).__name__)
        return f"<StaticFunction {name}, input_spec={self.input_spec}>"

    @property
    def jaxpr(self) -> Any:
        """The model as it is now, traced for the spec or else for the latest call."""
        return self._trace().jaxpr

    @property
    def program(self) -> Program:
        """The model as it is now, lowered for the spec or else for the latest call."""
        traced = self._trace()
        return Program(*tracing.lower(traced, None), jaxpr=traced.jaxpr)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, owner = self._parts()
        spec = self.input_spec or []
        parameters, inputs, paths = self._described()
        found: dict[tuple[str, ...], Any] = {}
        for i, entry in enumerate(spec):
            name = parameters[i] if i < len(parameters) else f"input{i}"
            alias = entry.name if isinstance(entry, tracing.InputSpec) and entry.name else name
            key = name if name in kwargs else alias
            value = args[i] if i < len(args) else kwargs.pop(key, _OMITTED)
            _collect(entry, value, (str(i),), name, found)
        values = [conform(v, found[path]) for v, path in zip(inputs, paths, strict=True)]
        check_shapes(inputs, [value.shape for value in values], self.constraints)
        rest = (args[len(spec) :], kwargs)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((values, rest))):
            return call(owner, *tracing.fill(spec, values), *rest[0], **kwargs)
        if self.input_spec is None:
            self._shared["latest"] = jax.tree.map(_as_spec, rest, is_leaf=_constants.is_stateful)
        packed = _constants.pack((call, owner, rest))
        nodes = jax.tree.leaves(packed, is_leaf=_constants.is_stateful)
        compiled = self._compiled(any(map(_constants.is_stateful, nodes)))
        return _constants.unpack(compiled(packed, values))

    def _parts(self, *, saving: bool = False) -> tuple[Callable[..., Any], Any]:
        """Returns a function, and what holds the weights, which is its first argument."""
        model = self._model
        if self.variables is not None:
            return model.apply if hasattr(model, "apply") else model, self.variables
        if (layer := _keras.layer_of(model)) is not None:
            return _keras.Stateless(model, saving), _keras.weights(layer)
        if inspect.ismethod(model):
            return model.__func__, model.__self__
        return operator.call, model

    def _parameters(self) -> list[str]:
        call, owner = self._parts()
        if call is operator.call:
            return tracing.positional_names(owner)
        return tracing.positional_names(call)[1:]

    def _described(self) -> tuple[list[str], list[Variable], list[tuple[str, ...]]]:
        key = ("inputs", inspect.ismethod(self._model))
        if key not in self._shared:
            spec, parameters = self.input_spec or [], self._parameters()
            leaves, _ = trees.flatten(spec, tracing.is_spec, keep_constants=False)
            inputs, _ = tracing.describe_inputs(spec, parameters)
            self._shared[key] = parameters, inputs, [path for path, _ in leaves]
        return self._shared[key]

    def _compiled(self, stateful: bool) -> Callable[..., Any]:
        spec = self.input_spec or []
        if "constants" not in self._shared:
            leaves = tracing.flatten_specs(spec)[0]
            self._shared["constants"] = [leaf for leaf in leaves if not tracing.is_spec(leaf)]
        now = _constants.snapshot(self._shared["constants"])  # One may have been changed in place.
        if self._shared.get(("traced with", stateful)) != now:
            self._shared["traced with", stateful] = now

            def static_function(packed: Any, values: list[Any]) -> Any:
                call, owner, (args, kwargs) = _constants.unpack(packed)
                result = call(owner, *tracing.fill(spec, values), *args, **kwargs)
                return _constants.pack(result, result=True)

            jit = sys.modules["flax.nnx"].jit if stateful else jax.jit
            self._shared["compiled", stateful] = jit(static_function)
        return self._shared["compiled", stateful]

    def _trace(self, *, saving: bool = False, kept: Any = None) -> tracing.Traced:
        """Traces the model. For saving, that is in eval mode, and with its changes as outputs."""
        if self.input_spec is None and "latest" not in self._shared:
            raise ValueError(
                "The model's inputs are unknown. Give input_spec=[InputSpec(...), ...], or call "
                "the result of to_static once first."
            )
        args, kwargs = self._shared["latest"] if self.input_spec is None else (self.input_spec, {})
        call, owner = self._parts(saving=saving)
        skeleton, arrays = _names.split(_names.in_eval_mode(owner) if saving else owner)

        def model(variables: Mapping[str, Any], *values: Any) -> Any:
            merged = skeleton.merge(variables)
            named = dict(zip(kwargs, values[len(args) :], strict=True))
            with module_scopes(merged):
                result = call(merged, *values[: len(args)], **named)
            return _state.changes(variables, merged, result) if saving else result

        names = self._parameters()[: len(args)]
        names += [*(f"input{i}" for i in range(len(names), len(args))), *kwargs]
        specs = [*args, *kwargs.values()]
        return branches.trace(model, specs, arrays, names, self.constraints, kept)


def as_static(model: Any, variables: Any = None) -> StaticFunction:
    """Returns a new `StaticFunction` with whatever spec the model already has."""
    if isinstance(inspect.getattr_static(type(model), "__call__", None), StaticFunction):
        model = model.__call__
    if isinstance(model, StaticFunction):
        static = copy.copy(model)
        static.variables = model.variables if variables is None else variables
        return static
    loaded = getattr(model, "__self__", model)
    if isinstance(loaded, LoadedModel | LoadedFunction):
        if loaded._store.state:
            raise TypeError("A loaded model with state is compiled and checked already. Call it.")
        variables = loaded._store.saved.copy() if variables is None else variables
        return StaticFunction(loaded, loaded.input_spec, variables, loaded.program.constraints)
    return StaticFunction(model, None, variables, ())


def respecified(static: StaticFunction, input_spec: Any, constraints: Any) -> StaticFunction:
    """Returns a `StaticFunction` of the same model, with this spec if any, and more constraints."""
    if isinstance(constraints, str):
        raise TypeError(f"constraints must be a list, such as [{constraints!r}].")
    new = StaticFunction(
        static._model,
        static.input_spec if input_spec is None else input_spec,
        static.variables,
        tuple(dict.fromkeys((*static.constraints, *constraints))),
    )
    if "latest" in static._shared:
        new._shared["latest"] = static._shared["latest"]
    return new


def to_static(
    function: Any = None,
    input_spec: Sequence[Any] | None = None,
    *,
    variables: Any = None,
    constraints: Sequence[str] = (),
) -> Any:
    """Compiles a model, and checks each call against a spec. It is also a decorator.

    The result is live: it sees later weights, and an NNX module's `train()` and `eval()`. What a
    function only closes over is fixed at its first call, as under `jax.jit`.

    Args:
        function: An NNX module, a Keras model or one of their methods, a function, or with
            `variables`, a linen module or any `fn(variables, *inputs)`.
        input_spec: An entry for each argument, by position. An `InputSpec` is an input, and may be
            nested in lists and dicts. Anything else is a constant: a call that omits it gets this
            value, and one that gives another raises.
        variables: The weights that `function` takes as its first argument.
        constraints: Bounds on dynamic sizes, such as `"t <= 64"`.

    Returns:
        A `StaticFunction`, or without `function`, a decorator that makes one.

    Examples:
        >>> import numpy as np
        >>> from jaxdist import InputSpec
        >>> @to_static(input_spec=[InputSpec([None, 2]), "sum"])
        ... def pool(x, how):
        ...     return x.sum(1) if how == "sum" else x.max(1)
        >>> pool(np.ones((3, 2))).tolist()
        [2.0, 2.0, 2.0]
        >>> pool.program
        <Program (x: float32[batch,2]) -> (output: float32[batch]), 0 weights>
    """
    if function is None:
        return functools.partial(
            to_static, input_spec=input_spec, variables=variables, constraints=constraints
        )
    return respecified(as_static(function, variables), input_spec, constraints)
