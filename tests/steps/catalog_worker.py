"""Trains on every loss of the catalog, as one of two processes with two devices each."""

import jax
import numpy as np

import jaxdist
from tests.cluster import jobs

if __name__ == "__main__":
    jaxdist.initialize(cpu_devices=2)
    from tests.steps import catalog

    for i, name in enumerate(catalog.CASES):
        cut = (1, 4, 5, 0)[i % 4]  # The first process's rows of the local batch.
        own_rows = slice(cut, None) if jax.process_index() else slice(cut)
        found, _ = catalog.by_jaxdist(name, own_rows)
        jobs.report(**{name: [np.asarray(x).tolist() for x in jax.tree.leaves(found)]})
