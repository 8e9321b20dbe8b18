"""Training states on disk, as named arrays that each process writes its own shards of."""

from jaxdist.checkpoints._checkpoints import Checkpoints
from jaxdist.checkpoints._start import RunStart, start_run

__all__ = ["Checkpoints", "RunStart", "start_run"]
