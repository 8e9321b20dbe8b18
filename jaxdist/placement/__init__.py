"""Puts batches and arrays on the replicas, and calls programs on them."""

from jaxdist.placement._arrays import SPLIT, WHOLE, is_key, raw
from jaxdist.placement._batches import (
    GlobalRows,
    LocalBatch,
    Rows,
    count_table,
    narrowed,
    placed_counts,
)
from jaxdist.placement._calls import Call, fetch, on_replicas, place, tracing_on
from jaxdist.placement._rank_zero import broadcast, collect, on_rank_zero

__all__ = [
    "SPLIT",
    "WHOLE",
    "Call",
    "GlobalRows",
    "LocalBatch",
    "Rows",
    "broadcast",
    "collect",
    "count_table",
    "fetch",
    "is_key",
    "narrowed",
    "on_rank_zero",
    "on_replicas",
    "place",
    "placed_counts",
    "raw",
    "tracing_on",
]
