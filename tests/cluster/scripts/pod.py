"""One of two hosts of a mock TPU pod: `pod.py WORKER PORT FOLDER`. No real detection runs.

As may happen on a pod, `jax.process_index()` is not the number that the coordinator gave.
"""

import os
import sys
import time
from unittest import mock

import jax
import numpy as np
import optax
from jax._src import clusters, distributed, xla_bridge

import jaxdist
from jaxdist import fleet
from jaxdist.cluster import health
from tests.cluster import jobs


def join(worker, port):
    make_client = xla_bridge.make_cpu_client

    def make_swapped_client(*args):
        with mock.patch.object(distributed.global_state, "process_id", 1 - worker):
            return make_client(*args)

    detect, detected = (
        "auto_detect_unset_distributed_params",
        (f"127.0.0.1:{port}", 2, worker, None),
    )
    with (
        mock.patch.object(clusters.ClusterEnv, detect, return_value=detected),
        mock.patch.object(xla_bridge, "make_cpu_client", make_swapped_client),
    ):
        fleet.init(auto_detect=True)


def main(worker, port, folder):
    join(int(worker), port)
    index = jax.process_index()
    jobs.report(index=index, gathered=jaxdist.cluster.gather("indices", index))
    jobs.report(worker_index=fleet.worker_index())
    (equation,) = jax.make_jaxpr(lambda x: jax.lax.sin(x))(1.0).eqns
    jobs.report(files=[frame.file_name for frame in equation.source_info.traceback.frames])
    jobs.report(listening=jobs.listening_addresses(), flags=os.environ["XLA_FLAGS"])

    trainer = jaxdist.DataParallel(lambda w, x, key: (x - w) ** 2, optax.sgd(0.5))
    with mock.patch.object(health, "current", return_value=None):
        try:
            trainer.init(0.0)
        except RuntimeError as error:
            jobs.report(unjoined=str(error))
    rows = np.array([0.0] if index else [1.0, 2.0, 9.0])
    state, _ = trainer.step(trainer.init(0.0), trainer.local_batch(rows))
    jobs.report(mean=float(trainer.model(state)))
    with jaxdist.Checkpoints(folder) as checkpoints:
        checkpoints.save(state)
    with jaxdist.Checkpoints(folder) as checkpoints:
        state = checkpoints.restore(trainer.init(0.0))
    jobs.report(restored=float(trainer.model(state)))

    batch = trainer.local_batch(rows)
    if index == 0:
        with jaxdist.cluster.busy("exporting"):
            time.sleep(2)
    jobs.report(loss_after_wait=float(trainer.step(state, batch)[1]["loss"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
