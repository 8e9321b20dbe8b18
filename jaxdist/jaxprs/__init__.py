"""Reads and edits jaxprs. It knows nothing of training."""

from jaxdist.jaxprs._collectives import collectives
from jaxdist.jaxprs._elementwise import Analysis, Formula, Slot
from jaxdist.jaxprs._origins import (
    forwarded,
    is_copy,
    origins,
    output_origins,
    scanned_inputs,
    zero_outputs,
)
from jaxdist.jaxprs._walk import (
    all_equations,
    bodies,
    equations,
    evaluate,
    first_uses,
    opened,
    uses_axis,
    with_outputs,
)

__all__ = [
    "Analysis",
    "Formula",
    "Slot",
    "all_equations",
    "bodies",
    "collectives",
    "equations",
    "evaluate",
    "first_uses",
    "forwarded",
    "is_copy",
    "opened",
    "origins",
    "output_origins",
    "scanned_inputs",
    "uses_axis",
    "with_outputs",
    "zero_outputs",
]
