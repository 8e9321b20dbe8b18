"""The protocol of metrics that are no mean of rows."""

import abc
from collections.abc import Mapping

import jax


class Statistic(abc.ABC):
    """A metric computed from sums over all rows, such as an AUC from score histograms.

    `loss_fn` makes one from its rows and returns it in `Loss.metrics`. The trainer adds up its
    `sums` over micro-batches, replicas and, in `evaluate`, batches, and then calls `finish`.
    """

    @abc.abstractmethod
    def sums(self, real: jax.Array) -> Mapping[str, jax.Array]:
        """Returns sums of a fixed shape. `real[i]` is False if row `i` is padding."""

    @staticmethod
    @abc.abstractmethod
    def finish(sums: Mapping[str, jax.Array]) -> jax.Array | Mapping[str, jax.Array]:
        """Returns the metric, or several that are reported as `<name>/<key>`. It is traced."""
