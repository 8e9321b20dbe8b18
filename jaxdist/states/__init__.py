"""The training state and its layout: building, reading and filling it. It compiles no step."""

from jaxdist.states._agreement import averaged, differing
from jaxdist.states._buffers import (
    Buffer,
    Entry,
    Key,
    Placement,
    in_field,
    keyed,
    sliceable,
    whole_box,
)
from jaxdist.states._from_parts import HostState, Request, from_parts, read_sharded
from jaxdist.states._init import initial_state, planned_layout, with_model
from jaxdist.states._layout import FIRST_LOSS_SCALE, Arrays, Layout, Tree
from jaxdist.states._named import from_named, per_replica_names, split_buffers, to_named
from jaxdist.states._partitions import axes_of, spec_of
from jaxdist.states._plan import plan_layout, planned_again, with_split_state, with_split_weights
from jaxdist.states._state import (
    Sizes,
    TrainState,
    copied,
    history,
    live_buffers,
    mean_of_replicas,
    placed_buffers,
    read,
)
from jaxdist.states._to_parts import (
    NON_FINITE_ADVICE,
    Parts,
    frozen_names,
    gathered_parts,
    newly_non_finite,
    padded_sizes,
    require_finite,
    to_parts,
)
from jaxdist.states._update import Update, scaled, widest

__all__ = [
    "FIRST_LOSS_SCALE",
    "NON_FINITE_ADVICE",
    "Arrays",
    "Buffer",
    "Entry",
    "HostState",
    "Key",
    "Layout",
    "Parts",
    "Placement",
    "Request",
    "Sizes",
    "TrainState",
    "Tree",
    "Update",
    "averaged",
    "axes_of",
    "copied",
    "differing",
    "from_named",
    "from_parts",
    "frozen_names",
    "gathered_parts",
    "history",
    "in_field",
    "initial_state",
    "keyed",
    "live_buffers",
    "mean_of_replicas",
    "newly_non_finite",
    "padded_sizes",
    "per_replica_names",
    "placed_buffers",
    "plan_layout",
    "planned_again",
    "planned_layout",
    "read",
    "read_sharded",
    "require_finite",
    "scaled",
    "sliceable",
    "spec_of",
    "split_buffers",
    "to_named",
    "to_parts",
    "whole_box",
    "widest",
    "with_model",
    "with_split_state",
    "with_split_weights",
]
