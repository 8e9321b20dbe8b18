"""One of two processes in which, as under JAX_PLATFORMS=cuda, no backend is called "cpu"."""

import jax
import numpy as np
import optax
from jax._src import xla_bridge

import jaxdist
from tests import models
from tests.cluster import jobs

OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1, momentum=0.9))
BATCHES = models.mlp_batches(8, 8)

if __name__ == "__main__":
    xla_bridge.register_backend_factory(
        "card", lambda: xla_bridge._backend_factories["cpu"].factory()
    )
    jax.config.update("jax_platforms", "card")
    jaxdist.initialize(local_device_ids=[0])

    trainer = jaxdist.DataParallel(models.mlp_losses, OPTIMIZER, shard_optimizer=True)
    if jax.process_index() == 0:
        buckets = trainer.explain(models.mlp(), BATCHES[0]).traffic.buckets
        jobs.report(kinds=[kind for bucket in buckets for kind in bucket.collectives])
    state, _ = models.train(trainer, models.mlp(), BATCHES)
    jobs.report(weights=jax.tree.map(lambda x: x.tolist(), trainer.model(state)))

    capacity = 10**6 * (1 + jax.process_index())
    choice = jaxdist.choose_layout(
        models.mlp_losses,
        OPTIMIZER,
        models.mlp(),
        BATCHES[0],
        capacity=capacity,
        shard_weights=False,
    )
    jobs.report(choice=str(choice))

    delayed = jaxdist.LocalSGD(2, delay=1)
    trainer = jaxdist.DataParallel(lambda w, x, key: (x - w) ** 2, optax.sgd(0.25), delayed)
    state, _ = models.train(trainer, 0.0, [np.ones(2)] * 4)
    jobs.report(delayed=float(trainer.model(state)))
