"""Keras layers, which hold their weights in variables that are no pytree leaves."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from jaxdist.export import _state
from jaxdist.export._variables import Variables


def layer_of(model: Any) -> Any:
    """Returns the Keras layer or model that this is, or is a method of, or else None."""
    keras, owner = sys.modules.get("keras"), getattr(model, "__self__", model)
    return owner if keras is not None and isinstance(owner, keras.layers.Layer) else None


def _named(layer: Any) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for variable in layer.variables:
        name = variable.path.replace("/", ".")
        while name in named:  # Two layers may have one name.
            name += "'"
        named[name] = variable
    return named


def weights(layer: Any) -> Variables:
    """Returns the layer's arrays as they are now."""
    backend = sys.modules["keras"].backend.backend()
    if backend != "jax":
        raise ValueError(f"Keras runs on {backend}. Set KERAS_BACKEND=jax before importing it.")
    if not layer.built:
        raise ValueError(f"The Keras model {layer.name!r} has no weights yet. Call it once first.")
    named = _named(layer)
    trained = [name for name, variable in named.items() if variable.trainable]
    return Variables({name: variable.value for name, variable in named.items()}, trained)


@dataclasses.dataclass(frozen=True)
class Stateless:
    """A layer or its method as `fn(weights, *inputs)`. With `saving`, it returns its changes."""

    model: Callable[..., Any]
    saving: bool = False

    @property
    def __signature__(self) -> inspect.Signature:
        method = self.model.call if self.model is layer_of(self.model) else self.model  # type: ignore[attr-defined]
        first = inspect.Parameter("_weights", inspect.Parameter.POSITIONAL_ONLY)
        return inspect.Signature([first, *inspect.signature(method).parameters.values()])

    def __call__(self, arrays: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        named = _named(layer_of(self.model))
        given = [(variable, arrays[name]) for name, variable in named.items()]
        with sys.modules["keras"].StatelessScope(given) as scope:
            before = {name: scope.get_current_value(v) for name, v in named.items()}
            result = self.model(*args, **kwargs)
        after = {name: scope.get_current_value(variable) for name, variable in named.items()}
        changed = {name: value for name, value in after.items() if value is not before[name]}
        if changed and not self.saving:
            raise ValueError(
                f"A call changes {list(changed)[:5]}, and to_static cannot write those back into "
                "a Keras model. Call it with training=False, or use its stateless_call."
            )
        return _state.Updated(result, {**arrays, **changed}) if changed else result
