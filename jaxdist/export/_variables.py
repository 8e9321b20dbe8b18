"""A loaded model's arrays by name, and which of them are parameters."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxdist.program import Variable

_STATISTIC = re.compile(r"(^|[._])(mean|var|variance|std|running|moving|stats|cached?)($|[._])")
_LAYER_PARAMETER = re.compile(r"(^|\.)(kernel|bias|scale|embedding|negative_slope|lora_[ab])$")


@jax.tree_util.register_pytree_with_keys_class
class Variables(dict[str, Any]):
    """A dict from each weight's name to its array, which knows the parameters among them.

    It is a pytree. `jax.tree.map`, `copy` and `|` keep `parameter_names`; `dict(...)` does not.

    Examples:
        >>> variables = Variables({"scale": 2.0, "mean": 5.0}, ["scale"])
        >>> jax.tree.map(abs, variables | {"mean": -1.0}).parameter_names
        frozenset({'scale'})
    """

    def __init__(
        self,
        arrays: Mapping[str, Any],
        parameter_names: Iterable[str],
        _unsure: Iterable[str] = (),
    ) -> None:
        super().__init__(arrays)
        self._parameter_names, self._unsure = frozenset(parameter_names), tuple(_unsure)

    @property
    def parameter_names(self) -> frozenset[str]:
        """The arrays that training changes. The others are batch statistics, caches and such."""
        if self._unsure:
            warnings.warn(
                f"A bundle of format 1 does not say whether {list(self._unsure)} are parameters, "
                "so they are not trained. Save the model again from its source, or say which "
                "are, with jaxdist.export.Variables(loaded.variables, parameter_names).",
                stacklevel=2,
            )
        return self._parameter_names

    def copy(self) -> "Variables":
        return self | {}

    def __or__(self, other: Any) -> "Variables":  # type: ignore[override]
        return Variables({**self, **other}, self._parameter_names, self._unsure)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        names = tuple(sorted(self))
        children = [(jax.tree_util.DictKey(name), self[name]) for name in names]
        return children, (names, self._parameter_names, self._unsure)

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Iterable[Any]) -> "Variables":
        names, *known = static
        return cls(dict(zip(names, arrays, strict=True)), *known)


def parameters_of_format_1(
    weights: Sequence[Variable], nnx_layers: bool
) -> tuple[list[str], list[str]]:
    """Returns the parameters as their names tell them, and the arrays whose names do not tell.

    Args:
        weights: The bundle's.
        nnx_layers: Whether the model was made of NNX modules. Their variables can be of any kind,
            while all floating arrays of a plain pytree count as parameters.
    """
    names = [weight.name for weight in weights if jnp.issubdtype(weight.dtype, jnp.inexact)]
    if linen := [name for name in names if name.startswith("params.")]:
        return linen, []
    known = {name for name in names if _LAYER_PARAMETER.search(name)}
    others = [name for name in names if name not in known and not _STATISTIC.search(name)]
    return (list(known), others) if nnx_layers else ([*known, *others], [])
