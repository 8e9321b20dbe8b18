"""The step that is `jit` of the loss on the whole batch, which XLA divides among the devices."""

from jaxdist.steps.whole_batch._forward import as_only_replica, gathering
from jaxdist.steps.whole_batch._in_place import in_place, sharing_the_update
from jaxdist.steps.whole_batch._step import row_places, true_rows, whole_batch_step

__all__ = [
    "as_only_replica",
    "gathering",
    "in_place",
    "row_places",
    "sharing_the_update",
    "true_rows",
    "whole_batch_step",
]
