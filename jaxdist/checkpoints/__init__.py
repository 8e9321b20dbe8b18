"""Training states on disk, as named arrays."""

from jaxdist.checkpoints._checkpoints import Checkpoints

__all__ = ["Checkpoints"]
