"""Meets its peers through the store and in a collective. With `bare`, it joins by itself."""

import sys

import jax
import numpy as np
from jax.experimental import multihost_utils

import jaxdist


def main(bare):
    if bare:
        spec = jaxdist.ClusterSpec.from_environment()
        jax.distributed.initialize(
            spec.coordinator,
            spec.size,
            spec.rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=spec.coordinator,
        )
    else:
        jaxdist.initialize()
    rank = jax.process_index()
    with jaxdist.cluster.stop_on_sigterm() as should_stop:
        ranks = jaxdist.cluster.gather("ranks", rank)
        total = multihost_utils.process_allgather(np.int32(rank + 1)).sum()
        if not should_stop(1):
            sys.stdout.write(f"rank {rank} of {jax.process_count()}: ranks {ranks}, sum {total}\n")
    if bare:
        jax.distributed.shutdown()


if __name__ == "__main__":
    main(bare="bare" in sys.argv)
