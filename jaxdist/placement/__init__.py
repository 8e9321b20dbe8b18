"""Puts arrays on the replicas, and calls programs on them."""

from jaxdist.placement._arrays import SPLIT, WHOLE, is_key, narrowed, raw, square
from jaxdist.placement._calls import (
    Call,
    fetch,
    from_parts,
    numbers,
    on_replicas,
    place,
    tracing_on,
)
from jaxdist.placement._rank_zero import broadcast
from jaxdist.placement._topology import ProcessReplicas, Simulated, Topology

__all__ = [
    "SPLIT",
    "WHOLE",
    "Call",
    "ProcessReplicas",
    "Simulated",
    "Topology",
    "broadcast",
    "fetch",
    "from_parts",
    "is_key",
    "narrowed",
    "numbers",
    "on_replicas",
    "place",
    "raw",
    "square",
    "tracing_on",
]
