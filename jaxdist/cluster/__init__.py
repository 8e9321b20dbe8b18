"""Who the processes are: joining, waiting for one another, ending on a fault, and the launcher.

Everything here also works, and costs next to nothing, in a job of one process.
"""

from jaxdist.cluster._everywhere import all_arrive, everywhere, keeping_the_blame
from jaxdist.cluster._gather import barrier, gather, require_same
from jaxdist.cluster._initialize import initialize
from jaxdist.cluster._links import Trip, links
from jaxdist.cluster._sigterm import SecondKeyboardInterrupt, Stop, stop_on_signals, stop_on_sigterm
from jaxdist.cluster._spec import ClusterSpec
from jaxdist.cluster.health import busy, checked_timeout, launch_collective, name_ranks
from jaxdist.cluster.host.tuning import release_stranded_memory

__all__ = [
    "ClusterSpec",
    "SecondKeyboardInterrupt",
    "Stop",
    "Trip",
    "all_arrive",
    "barrier",
    "busy",
    "checked_timeout",
    "everywhere",
    "gather",
    "initialize",
    "keeping_the_blame",
    "launch_collective",
    "links",
    "name_ranks",
    "release_stranded_memory",
    "require_same",
    "stop_on_signals",
    "stop_on_sigterm",
]
