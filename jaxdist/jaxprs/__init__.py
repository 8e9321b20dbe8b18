"""Reads and edits jaxprs. It knows nothing of training."""

from jaxdist.jaxprs._axes import with_axis_names
from jaxdist.jaxprs._collectives import collectives
from jaxdist.jaxprs._elementwise import Analysis, Formula, Slot
from jaxdist.jaxprs._finite import always_spoiling
from jaxdist.jaxprs._inputs import with_changed_slices
from jaxdist.jaxprs._origins import (
    forwarded,
    is_copy,
    origins,
    output_origins,
    scanned_inputs,
    zero_outputs,
)
from jaxdist.jaxprs._precision import with_narrow_products, with_unrounded
from jaxdist.jaxprs._products import flops
from jaxdist.jaxprs._search import is_finite, search
from jaxdist.jaxprs._source import line_of
from jaxdist.jaxprs._walk import (
    all_equations,
    bodies,
    bodies_with_places,
    edited,
    equations,
    evaluate,
    first_uses,
    inputs_read,
    opened,
    terms,
    uses_axis,
    with_given,
    with_outputs,
)

__all__ = [
    "Analysis",
    "Formula",
    "Slot",
    "all_equations",
    "always_spoiling",
    "bodies",
    "bodies_with_places",
    "collectives",
    "edited",
    "equations",
    "evaluate",
    "first_uses",
    "flops",
    "forwarded",
    "inputs_read",
    "is_copy",
    "is_finite",
    "line_of",
    "opened",
    "origins",
    "output_origins",
    "scanned_inputs",
    "search",
    "terms",
    "uses_axis",
    "with_axis_names",
    "with_changed_slices",
    "with_given",
    "with_narrow_products",
    "with_outputs",
    "with_unrounded",
    "zero_outputs",
]
