"""Packs a state's arrays into few buffers, and runs the optimizer on those."""

from jaxdist.steps.packing._layout import (
    MODEL,
    OPTIMIZER,
    STRATEGY,
    Entry,
    Layout,
    Packer,
    Placement,
    under,
)
from jaxdist.steps.packing._plan import plan_layout, seed_key, strategy_leaves
from jaxdist.steps.packing._update import Update, scaled

__all__ = [
    "MODEL",
    "OPTIMIZER",
    "STRATEGY",
    "Entry",
    "Layout",
    "Packer",
    "Placement",
    "Update",
    "plan_layout",
    "scaled",
    "seed_key",
    "strategy_leaves",
    "under",
]
