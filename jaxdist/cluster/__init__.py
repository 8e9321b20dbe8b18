"""Who the processes are: joining, waiting for one another, ending on a fault, and the launcher.

Everything here also works, and costs next to nothing, in a job of one process.
"""

from jaxdist.cluster._everywhere import all_arrive as all_arrive
from jaxdist.cluster._everywhere import everywhere as everywhere
from jaxdist.cluster._everywhere import keeping_the_blame as keeping_the_blame
from jaxdist.cluster._gather import barrier, gather, require_same
from jaxdist.cluster._initialize import initialize
from jaxdist.cluster._links import Trip as Trip
from jaxdist.cluster._links import links as links
from jaxdist.cluster._sigterm import SecondKeyboardInterrupt as SecondKeyboardInterrupt
from jaxdist.cluster._sigterm import Stop as Stop
from jaxdist.cluster._sigterm import stop_on_signals as stop_on_signals
from jaxdist.cluster._sigterm import stop_on_sigterm
from jaxdist.cluster._spec import ClusterSpec
from jaxdist.cluster.health import busy, launch_collective
from jaxdist.cluster.health import checked_timeout as checked_timeout
from jaxdist.cluster.health import name_ranks as name_ranks
from jaxdist.cluster.host.tuning import release_stranded_memory as release_stranded_memory

# The public names. The others above are for jaxdist's own packages.
__all__ = [
    "ClusterSpec",
    "barrier",
    "busy",
    "gather",
    "initialize",
    "launch_collective",
    "require_same",
    "stop_on_sigterm",
]
