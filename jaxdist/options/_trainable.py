"""Decides which of a model's arrays are trained."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

from jaxdist import _names


def _is_filter(trainable: Any) -> bool:
    """Whether this is one of NNX's filters, and not a function of a name."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return False
    if isinstance(trainable, list | tuple):
        return bool(trainable) and all(map(_is_filter, trainable))
    if isinstance(trainable, type) or not callable(trainable):
        return isinstance(trainable, type) and issubclass(trainable, nnx.Variable)
    try:
        parameters = inspect.signature(trainable).parameters.values()
    except ValueError:  # A built-in method, such as a set's `__contains__`.
        return False
    return sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters) == 2


def require_trainable(trainable: Any) -> None:
    is_function = callable(trainable) and not isinstance(trainable, type)
    if not (trainable is None or is_function or _is_filter(trainable)):
        raise TypeError(
            f"trainable is {trainable!r}. Pass a function of a weight's dotted name, such as "
            "lambda name: name.startswith('head.'), or an NNX filter, such as nnx.LoRAParam."
        )


def trained_names(trainable: Any, skeleton: _names.Skeleton, model: Mapping[str, Any]) -> list[str]:
    """Returns the names, in the model's order, of the weights that the optimizer updates."""
    candidates = [name for name in model if name in skeleton.params or name in skeleton.bare]
    if trainable is None:
        if skeleton.bare:
            raise ValueError(
                f"{min(skeleton.bare)!r} stands beside a module or beside 'params', so it may be a "
                "weight or a constant. Say which with `trainable`: `lambda name: True` trains it."
            )
        return candidates
    boxes = skeleton.boxes(model) if skeleton.kind == "nnx" or _is_filter(trainable) else {}
    by_box = _is_filter(trainable) and sys.modules["flax.nnx"].filterlib.to_predicate(trainable)

    def picks(name: str, path: Any, weight: str) -> bool:
        return bool(by_box(path, boxes[weight][1]) if by_box else trainable(name))

    is_picked = {name: picks(name, boxes.get(name, [()])[0], name) for name in candidates}
    at = {boxes[name][0]: name for name in candidates if skeleton.kind == "nnx"}
    for own, other in _names.other_paths(skeleton.merge(model), at) if at else ():
        name, alias = at[own], ".".join(map(str, other))
        if picks(alias, other, name) != is_picked[name]:
            trained, frozen = (name, alias) if is_picked[name] else (alias, name)
            raise ValueError(
                f"trainable picks {trained!r} and freezes {frozen!r}, but those are one weight. "
                "Treat both names alike, or make a copy with nnx.clone."
            )
    names = [name for name in candidates if is_picked[name]]
    if not names:
        raise ValueError(
            f"trainable picks none of the model's {len(candidates)} weights, so nothing would be "
            f"trained. Their names are like {candidates[:5]}."
        )
    return names
