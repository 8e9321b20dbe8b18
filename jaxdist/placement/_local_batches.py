"""A stream of batches that each process reads for itself."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from jaxdist import cluster
from jaxdist.placement._batches import LocalBatch


@dataclasses.dataclass(frozen=True)
class LocalBatches:
    """This process's own batches. `DataParallel.local_batches` makes it.

    Iterating goes on until every process has run out, and skips a batch that is empty on all.

    Attributes:
        source: An iterable of this process's rows. `fit` asks it for its position.
        wrap: `DataParallel.local_batch`.
    """

    source: Any
    wrap: Callable[[Any], LocalBatch]

    def __iter__(self) -> Iterator[LocalBatch]:
        for rows in itertools.chain(self.source, itertools.repeat(None)):
            if batch := self.wrap(rows):
                yield batch
            elif all(cluster.gather("the end of the local batches", rows is None)):
                return
