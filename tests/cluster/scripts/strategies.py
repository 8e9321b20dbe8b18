"""Trains with each strategy, and again from a checkpoint: `strategies.py CHECKPOINTS`."""

import os
import sys

import jax
import optax

import jaxdist
from tests.cluster.jobs import report
from tests.cluster.scripts import problem

CASES = {
    "local_sgd": {"strategy": jaxdist.LocalSGD(3, warmup_steps=1)},
    "adaptive_local_sgd": {"strategy": jaxdist.AdaptiveLocalSGD(4)},
    "diloco": {"strategy": jaxdist.DiLoCo(2)},
    "power_sgd": {"strategy": jaxdist.PowerSGD(2, warmup_steps=1)},
    "wire_dtype": {"strategy": jaxdist.GradAllReduce(wire_dtype="bfloat16")},
    "sparse_rows": {"strategy": jaxdist.GradAllReduce(sparse_rows={"table": 3})},
    "shard_optimizer": {"shard_optimizer": True},
}
STEPS = 9
SAVED_STEP = 3  # Between two syncs, while the replicas of a local strategy differ.


def make_trainer(case):
    optimizer = optax.sgd(0.3, momentum=0.9)
    return jaxdist.DataParallel(problem.noisy_losses, optimizer, replicas=2, **CASES[case])


def train(trainer, state, stop):
    while state.step < stop:
        state, metrics = trainer.step(state, problem.batch(state.step))
        if jax.process_index() == 0:
            float(metrics["loss"])
            problem.flat(trainer.model(state))
    return state


def finish(trainer, state):
    state = train(trainer, state, STEPS)
    loss = float(trainer.evaluate(state, [problem.batch(99, 7)])["loss"])
    return [loss, *problem.flat(trainer.model(trainer.synchronize(state)))]


def main(folder):
    jaxdist.initialize()
    for case in CASES:
        trainer = make_trainer(case)
        with jaxdist.Checkpoints(os.path.join(folder, case)) as checkpoints:
            state = train(trainer, trainer.init(problem.weights()), SAVED_STEP)
            checkpoints.save(state)
            unbroken = finish(trainer, state)
            state = checkpoints.restore(trainer.init(problem.weights(seed=1), seed=1))
        report(
            **{case: {"from": state.step, "unbroken": unbroken, "resumed": finish(trainer, state)}}
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
