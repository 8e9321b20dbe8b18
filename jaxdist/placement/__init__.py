"""Puts batches and arrays on the replicas, and calls programs on them."""

from jaxdist.placement._arrays import SPLIT, WHOLE, is_key, raw
from jaxdist.placement._batches import (
    Deal,
    Rows,
    batch_specs,
    checksum_fact,
    count_rows,
    count_table,
    map_rows,
    narrowed,
    placed_counts,
)
from jaxdist.placement._calls import Call, fetch, numbers, on_replicas, place, tracing_on
from jaxdist.placement._local_batch import LocalBatch, LocalBatches
from jaxdist.placement._prefetch import prefetch
from jaxdist.placement._rank_zero import broadcast

__all__ = [
    "SPLIT",
    "WHOLE",
    "Call",
    "Deal",
    "LocalBatch",
    "LocalBatches",
    "Rows",
    "batch_specs",
    "broadcast",
    "checksum_fact",
    "count_rows",
    "count_table",
    "fetch",
    "is_key",
    "map_rows",
    "narrowed",
    "numbers",
    "on_replicas",
    "place",
    "placed_counts",
    "prefetch",
    "raw",
    "tracing_on",
]
