"""The step in which each replica sees its own rows, and gradients travel in buckets."""

from jaxdist.steps.per_replica._courier import Courier
from jaxdist.steps.per_replica._own_rows import OwnRows, Padded, TrueSizes
from jaxdist.steps.per_replica._step import per_replica_step

__all__ = ["Courier", "OwnRows", "Padded", "TrueSizes", "per_replica_step"]
