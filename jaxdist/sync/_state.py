"""What a strategy's hooks take and return."""

import dataclasses
from typing import Any

import jax

from jaxdist.sync._exchange import Arrays


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StrategyState:
    """What a strategy carries from step to step, as two pytrees of arrays.

    Attributes:
        shared: Equal on all replicas: compute it from averaged values only.
        per_replica: Free to differ between replicas.
    """

    shared: Any = None
    per_replica: Any = None


HookResult = tuple[Arrays, Arrays, StrategyState]
