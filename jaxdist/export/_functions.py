"""Reads what `save` was given as functions by name, which all take one holder of the weights."""

import functools
import inspect
import keyword
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxdist import _names
from jaxdist.export import _constants, _keras, _state
from jaxdist.export._loaded import LoadedFunction, LoadedModel
from jaxdist.export._static import StaticFunction, as_static
from jaxdist.export._variables import Variables
from jaxdist.program import bundles, tracing

Entry = tuple[StaticFunction, Any]  # A function, and the spec that `save` was given for it.


def _is_name(name: Any) -> bool:
    return isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)


def _check_names(functions: Any) -> None:
    if not (isinstance(functions, Mapping) and functions):
        raise TypeError(
            "functions must be a dict from each method's name to its spec, or from a name to a "
            f"pair (fn, spec), not {functions!r}."
        )
    folded = [str(name).casefold() for name in functions]
    for name in (name for name in functions if name != bundles.CALL):
        if not _is_name(name):
            raise ValueError(f"functions has {name!r}. Use names that a Python method could have.")
        if name.startswith("_") or hasattr(LoadedModel, name):
            raise ValueError(
                f"A loaded model keeps the name {name!r} for itself. Give the function another, "
                f"as in functions={{'run': (model.{name}, spec)}}."
            )
        if folded.count(name.casefold()) > 1:  # They would be one file on macOS and Windows.
            raise ValueError(f"functions has {name!r} in two letter cases. Rename one.")


def _taking(call: Any, parameters: Sequence[str]) -> Callable[..., Any]:
    """Gives `call(holder, *inputs)` the names of its inputs."""
    if all(map(_is_name, parameters)):
        kind = inspect.Parameter.POSITIONAL_ONLY
        listed = [inspect.Parameter(name, kind) for name in ("_holder", *parameters)]
        call.__signature__ = inspect.Signature(listed)
    return call


def _like(static: StaticFunction, call: Callable[..., Any], holder: Any) -> StaticFunction:
    """Returns `call(holder, *inputs)` as a function with the inputs of `static`."""
    new = StaticFunction(
        _taking(call, static._parameters()), static.input_spec, holder, static.constraints
    )
    new._shared.update({key: static._shared[key] for key in static._shared.keys() & {"latest"}})
    return new


def _is_linen(value: Any) -> bool:
    linen = sys.modules.get("flax.linen")
    return linen is not None and isinstance(value, linen.Module)


def _with_mutable(static: StaticFunction, state: Any) -> StaticFunction:
    """Lets a linen module change the collections in `state`, which it then returns."""
    apply, variables = static._parts()
    method = apply.func if isinstance(apply, functools.partial) else apply
    if state is None or not _is_linen(getattr(method, "__self__", None)):
        return static
    mutable = sorted({name.partition(".")[0] for name in _state.selected(variables, state)})

    def call(variables: Any, /, *args: Any, **kwargs: Any) -> Any:
        result, changed = apply(variables, *args, mutable=mutable, **kwargs)
        return _state.Updated(result, {**variables, **changed})

    return _like(static, call, variables)


def _of_method(model: Any, name: str, variables: Any) -> StaticFunction:
    method = getattr(model, name, None)
    if not callable(method):
        raise ValueError(
            f"functions has {name!r}, but {type(model).__name__} has no such method. Correct the "
            "name, or give a pair (fn, spec)."
        )
    if _is_linen(model):
        call = functools.partial(model.apply, method=name)
        return as_static(_taking(call, tracing.positional_names(method)), variables)
    static = as_static(method, variables)
    if variables is not None or _keras.layer_of(method) is not None:
        return static
    holder = _holder(model, ())
    return _like(static, lambda m, *args: getattr(m, name)(*args), holder)


def _of_part(static: StaticFunction, model: Any, name: str) -> StaticFunction:
    """Makes a submodule, or a method of one, a function of the whole model."""
    call, part = static._parts()
    graph = sys.modules["flax.nnx"].iter_graph
    path = next((path for path, node in graph(model) if node is part), None)
    if path is None:
        raise ValueError(
            f"The function {name!r} belongs to a {type(part).__name__} that is not part of the "
            "model. Save a module that holds both."
        )
    return _like(static, lambda m, *args: call(dict(graph(m))[path], *args), model)


def _of_pair(fn: Any, holder: Any, name: str) -> StaticFunction:
    """`fn` is a method of `holder` or of a part of it, or takes `holder` as its first argument."""
    static = as_static(fn)
    owner = static._parts()[1]
    if owner is holder:
        return static
    if holder is not None and getattr(fn, "__self__", None) is holder:  # As Equinox binds them.
        return as_static(fn.__func__, holder)
    if _constants.is_stateful(owner):
        return _of_part(static, holder, name)
    if _names.split(owner)[1]:
        raise ValueError(
            f"The function {name!r} holds weights of its own. Make it take the model, or "
            "variables, as its first argument."
        )
    return as_static(fn, holder)


def _holder(model: Any, functions: Sequence[Any]) -> Any:
    """Returns what holds the weights when there are no `variables`, or None if nothing does."""
    if model is None:
        owners = (as_static(fn)._parts()[1] for fn in functions)
        return next(filter(_constants.is_stateful, owners), None)
    holder = as_static(model)._parts()[1] if callable(model) else model
    return None if inspect.isroutine(holder) or type(holder) is functools.partial else holder


def _is_pair(entry: Any) -> bool:
    return (
        isinstance(entry, list | tuple)
        and len(entry) == 2
        and callable(entry[0])
        and isinstance(entry[1], list | tuple | None)
    )


def _of_source(
    model: Any, input_spec: Any, functions: Mapping[str, Any], variables: Any
) -> dict[str, Entry]:
    pairs = {name: entry for name, entry in functions.items() if _is_pair(entry)}
    if pairs and _keras.layer_of(model) is not None:
        raise TypeError("Give the functions of a Keras model as its methods' names, not as pairs.")
    holder = variables
    if holder is None and pairs:
        holder = _holder(model, [fn for fn, _ in pairs.values()])
    resolved = {}
    if input_spec is not None or not functions:
        resolved[bundles.CALL] = as_static(model, variables), input_spec
    for name, entry in functions.items():
        if name in pairs:
            resolved[name] = _of_pair(entry[0], holder, name), entry[1]
        else:
            resolved[name] = _of_method(model, name, variables), entry
    return resolved


def _new_weights(loaded: LoadedModel, variables: Any) -> Variables:
    """Returns the variables to save a loaded model with, which keep the parameters' names."""
    current = loaded.variables
    if variables is None:
        return current
    arrays = _names.split(variables)[1]
    if missing := [name for name in current if name not in arrays]:
        raise ValueError(f"The variables lack the weights {missing[:5]}.")
    return variables if isinstance(variables, Variables) else current | arrays


def _of_loaded(function: LoadedFunction, variables: Variables) -> StaticFunction:
    def call(variables: Any, *inputs: Any) -> Any:
        result = function.apply(variables, *inputs)
        return _state.Updated(*result) if function.program.state else result

    _taking(call, [name for name, _ in function.program._signature.arguments])
    return StaticFunction(call, function.input_spec, variables, function.program.constraints)


def _of_bundle(
    loaded: LoadedModel, input_spec: Any, functions: Mapping[str, Any], variables: Any
) -> dict[str, Entry]:
    variables = _new_weights(loaded, variables)
    resolved = {}
    if input_spec is not None:
        resolved[bundles.CALL] = _of_loaded(loaded.function(), variables), input_spec
    elif not functions:
        functions = dict.fromkeys(loaded.functions)
    for name, entry in functions.items():
        if _is_pair(entry):
            resolved[name] = as_static(entry[0], variables), entry[1]
        else:
            resolved[name] = _of_loaded(loaded.function(name), variables), entry
    return resolved


def resolve(
    model: Any, input_spec: Any, functions: Any, variables: Any, state: Any
) -> tuple[dict[str, Entry], set[str]]:
    """Returns the functions by name, and the state that a loaded model carries already."""
    if functions is not None:
        _check_names(functions)
    loaded = getattr(model, "__self__", model)
    if isinstance(loaded, LoadedFunction):
        loaded = LoadedModel({bundles.CALL: loaded.program}, loaded._store.saved)
    if isinstance(loaded, LoadedModel):
        return _of_bundle(loaded, input_spec, functions or {}, variables), set(loaded._store.state)
    resolved = _of_source(model, input_spec, functions or {}, variables)
    return {name: (_with_mutable(s, state), spec) for name, (s, spec) in resolved.items()}, set()
