"""Batches: their checks, their padding, the rows that each device gets, and a place in them."""

from jaxdist.data._batch import Batch, checksum_fact, shapes_of
from jaxdist.data._cursors import is_function, require_batches, unwrapped
from jaxdist.data._epochs import Epochs
from jaxdist.data._feed import PATIENCE, Feed
from jaxdist.data._local_batch import LocalBatch, LocalBatches
from jaxdist.data._prefetch import prefetch
from jaxdist.data._reader import Intake
from jaxdist.data._resume import DataPosition, find_place, stored_positions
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
    "PATIENCE",
    "Batch",
    "BatchShapes",
    "DataPosition",
    "Epochs",
    "Feed",
    "Form",
    "Intake",
    "LocalBatch",
    "LocalBatches",
    "RowSplit",
    "bare",
    "batch_specs",
    "checksum_fact",
    "count_rows",
    "find_place",
    "is_function",
    "map_rows",
    "prefetch",
    "require_batches",
    "row_marks",
    "shapes_of",
    "stored_positions",
    "unsplit",
    "unwrapped",
]
