"""Packs a state's arrays into few buffers, and runs the optimizer on those."""

from jaxdist.steps.packing._layout import (
    LOSS_SCALE,
    LOSS_WEIGHT,
    MODEL,
    OPTIMIZER,
    OWN_FIRST,
    STRATEGY,
    Buffer,
    Entry,
    Layout,
    Packer,
    Placement,
    under,
)
from jaxdist.steps.packing._partitions import axes_of, carried_partitions, spec_of, weight_partition
from jaxdist.steps.packing._plan import (
    own_leaves,
    plan_layout,
    planned_again,
    seed_key,
    strategy_leaves,
    update_for,
    with_split_state,
    with_split_weights,
)
from jaxdist.steps.packing._update import Update, scaled, widest

__all__ = [
    "LOSS_SCALE",
    "LOSS_WEIGHT",
    "MODEL",
    "OPTIMIZER",
    "OWN_FIRST",
    "STRATEGY",
    "Buffer",
    "Entry",
    "Layout",
    "Packer",
    "Placement",
    "Update",
    "axes_of",
    "carried_partitions",
    "own_leaves",
    "plan_layout",
    "planned_again",
    "scaled",
    "seed_key",
    "spec_of",
    "strategy_leaves",
    "under",
    "update_for",
    "weight_partition",
    "widest",
    "with_split_state",
    "with_split_weights",
]
