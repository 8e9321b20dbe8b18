"""Batches: their checks, their padding, and the rows that each device gets."""

from jaxdist.data._batch import Batch, checksum_fact, shapes_of
from jaxdist.data._local_batch import LocalBatch, LocalBatches
from jaxdist.data._prefetch import prefetch
from jaxdist.data._shapes import (
    BatchShapes,
    Form,
    RowSplit,
    bare,
    batch_specs,
    count_rows,
    map_rows,
    row_marks,
    unsplit,
)

__all__ = [
    "Batch",
    "BatchShapes",
    "Form",
    "LocalBatch",
    "LocalBatches",
    "RowSplit",
    "bare",
    "batch_specs",
    "checksum_fact",
    "count_rows",
    "map_rows",
    "prefetch",
    "row_marks",
    "shapes_of",
    "unsplit",
]
