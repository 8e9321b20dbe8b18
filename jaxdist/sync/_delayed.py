"""Tells the trainer which syncs it can carry while steps run."""

from jaxdist.sync._diloco import DiLoCo
from jaxdist.sync._local_sgd import LocalSGD
from jaxdist.sync._strategy import Strategy
from jaxdist.sync._stream import Stream


def delayed_stream(strategy: Strategy) -> Stream | None:
    """Returns the sync of a strategy with a delay, unless a subclass has changed what it does."""
    if not (isinstance(strategy, LocalSGD | DiLoCo) and strategy.delay):
        return None
    is_ours = type(strategy).sync_parameters in (LocalSGD.sync_parameters, DiLoCo.sync_parameters)
    return strategy._stream if is_ours else None
