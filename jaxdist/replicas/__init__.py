"""Values that live on several devices."""

from jaxdist.replicas._regroup import regroup, select_replica, select_replica_mirrored
from jaxdist.replicas._replicas import REPLICA_AXIS, Replicas
from jaxdist.replicas._replicas import first as first
from jaxdist.replicas._values import Mirrored, MirroredVariable, PerReplica, is_distributed_variable

__all__ = [
    "REPLICA_AXIS",
    "Mirrored",
    "MirroredVariable",
    "PerReplica",
    "Replicas",
    "is_distributed_variable",
    "regroup",
    "select_replica",
    "select_replica_mirrored",
]
