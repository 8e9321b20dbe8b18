"""The prefixes of the names that checkpoints store, as `states.Key.label` makes them."""

from collections.abc import Mapping
from typing import Any

MODEL, OPTIMIZER, STRATEGY = "model/", "optimizer/", "strategy/"


def under(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values whose names start with `prefix`, named without it."""
    return {name.removeprefix(prefix): v for name, v in values.items() if name.startswith(prefix)}
