"""How replicas agree: buckets and strategies, as pure functions over a named axis."""

from jaxdist.sync._all_reduce import GradAllReduce
from jaxdist.sync._buckets import assign_group_by_size
from jaxdist.sync._diloco import DiLoCo
from jaxdist.sync._encoding import Encoding as Encoding
from jaxdist.sync._encoding import Received as Received
from jaxdist.sync._exchange import BucketLog as BucketLog
from jaxdist.sync._exchange import Exchange
from jaxdist.sync._local_sgd import AdaptiveLocalSGD, LocalSGD
from jaxdist.sync._power_sgd import PowerSGD
from jaxdist.sync._settings import count as count
from jaxdist.sync._state import StrategyState
from jaxdist.sync._strategy import Strategy
from jaxdist.sync._stream import SENT as SENT
from jaxdist.sync._stream import WEIGHT_SUMS as WEIGHT_SUMS
from jaxdist.sync._stream import Stream as Stream
from jaxdist.sync._wire import in_turn as in_turn
from jaxdist.sync._wrap import learning_rate as learning_rate

# What users see. The names imported with `as` are for jaxdist's other packages.
__all__ = [
    "AdaptiveLocalSGD",
    "DiLoCo",
    "Exchange",
    "GradAllReduce",
    "LocalSGD",
    "PowerSGD",
    "Strategy",
    "StrategyState",
    "assign_group_by_size",
]
