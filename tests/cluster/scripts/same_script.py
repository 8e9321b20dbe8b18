"""Trains on whatever processes it finds: `same_script.py DEVICES [CHECKPOINTS]`."""

import sys

import jax
import optax

import jaxdist
from tests.cluster.jobs import report
from tests.cluster.scripts import problem

OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.3, momentum=0.9))
BATCHES = [problem.batch(seed, rows) for seed, rows in enumerate([16, 16, 13, 16, 2])]
TEST_BATCHES = [problem.batch(10, 16), problem.batch(11, 7)]
# Five batches on rank 0 and three on rank 1, the last of each short. Other ranks have none.
STREAMS = {
    0: [problem.batch(20 + i, rows) for i, rows in enumerate([4, 4, 4, 4, 3])],
    1: [problem.batch(30 + i, rows) for i, rows in enumerate([4, 4, 1])],
}


def main(devices, checkpoints=None):
    jaxdist.initialize(cpu_devices=int(devices))
    rank = jax.process_index()
    trainer = jaxdist.DataParallel(problem.losses_with_auc, OPTIMIZER)
    state = trainer.init(problem.weights(seed=rank))  # Only rank 0's may count.
    for batch in BATCHES:
        state, metrics = trainer.step(state, batch)
    scores = trainer.evaluate(state, TEST_BATCHES)
    report(replicas=jax.device_count(), weights=problem.flat(trainer.model(state)))
    report(loss=float(metrics["loss"]), scores={name: float(x) for name, x in scores.items()})
    if checkpoints:
        jaxdist.Checkpoints(checkpoints).save(state)

    stream = iter(STREAMS.get(rank, []))
    while batch := trainer.local_batch(next(stream, None)):
        state, _ = trainer.step(state, batch)
    report(steps=state.step, streamed=problem.flat(trainer.model(state)))


if __name__ == "__main__":
    main(*sys.argv[1:])
