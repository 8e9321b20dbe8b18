"""The batches of a run: a place in them, and agreement between the processes."""

from jaxdist.data._cursors import is_function, require_batches, unwrapped
from jaxdist.data._feed import PATIENCE, Feed
from jaxdist.data._reader import Intake
from jaxdist.data._resume import DataPosition, find_place, stored_positions

__all__ = [
    "PATIENCE",
    "DataPosition",
    "Feed",
    "Intake",
    "find_place",
    "is_function",
    "require_batches",
    "stored_positions",
    "unwrapped",
]
