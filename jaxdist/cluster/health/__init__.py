"""Finds faults: a rank that died, stalled or left early ends the job, and is named."""

from jaxdist.cluster.health._faults import LOG_VARIABLE, Fault, FaultLog, name_ranks
from jaxdist.cluster.health._job import busy, checked_timeout, current, launch_collective
from jaxdist.cluster.health._waiting import Wait, patience
from jaxdist.cluster.health._watchdog import LOST_COORDINATOR, Watchdog

__all__ = [
    "LOG_VARIABLE",
    "LOST_COORDINATOR",
    "Fault",
    "FaultLog",
    "Wait",
    "Watchdog",
    "busy",
    "checked_timeout",
    "current",
    "launch_collective",
    "name_ranks",
    "patience",
]
