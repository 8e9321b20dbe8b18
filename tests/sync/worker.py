"""The local strategies in two processes of two devices: `worker.py SCENE FOLDER`."""

import os
import signal
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils

import jaxdist
from tests.cluster.jobs import listening_addresses, report

STREAMED = jaxdist.DiLoCo(4, fragments=2, delay=3, wire_dtype="int8")
CASES = {
    "four_replicas": (STREAMED, False),
    "sharded": (jaxdist.LocalSGD(3), True),
    "sharded_streamed": (STREAMED, True),
}
SIZES = [8] * 5 + [5] + [8] * 3
SAVED_STEP = 4  # Both fragments are under way.


def weights(seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"up": (66, 127), "down": (127, 65), "bias": (65,)}  # 2 does not divide "down".
    return {name: rng.normal(0, 0.1, shape).astype("f4") for name, shape in shapes.items()}


def batch(step):
    return np.random.default_rng(step).normal(size=(SIZES[step % len(SIZES)], 66)).astype("f4")


def outputs(model, x):
    return jnp.tanh(x @ model["up"]) @ model["down"] + model["bias"]


def loss_fn(model, x, key):
    return jaxdist.Loss((outputs(model, x) - x[:, 1:]) ** 2, weights=x[:, 1:] > -1)


def make_trainer(strategy, **options):
    optimizer = optax.chain(optax.clip_by_global_norm(0.3), optax.sgd(0.5, momentum=0.9))
    return jaxdist.DataParallel(loss_fn, optimizer, strategy, **options)


def train(trainer, state, stop):
    while state.step < stop:
        state, _ = trainer.step(state, batch(state.step))
    return state


def finish(trainer, state):
    state = train(trainer, state, len(SIZES))
    found = trainer.model(state, gather=True)
    return found | {"loss": np.asarray(trainer.evaluate(state, [batch(99)])["loss"])}


def results(folder):
    for case, (strategy, is_sharded) in CASES.items():
        trainer = make_trainer(strategy, shard_weights=is_sharded)
        with jaxdist.Checkpoints(os.path.join(folder, case)) as checkpoints:
            state = train(trainer, trainer.init(weights()), SAVED_STEP)
            checkpoints.save(state)
            shard = trainer.model(state)["up"].addressable_shards[0].data.shape
            unbroken = finish(trainer, state)
            state = checkpoints.restore(trainer.init(weights()))
        replaced = trainer.model(trainer.with_model(state, weights(1)))
        np.testing.assert_equal(jax.device_get(replaced), weights(1))
        np.testing.assert_equal(finish(trainer, state), unbroken)
        np.savez(os.path.join(folder, f"{case}_{jax.process_index()}.npz"), **unbroken)
        report(**{case: {"shard": shard}})
        if case == "four_replicas":
            steps_go_on_without_the_peer(trainer)
    report(listening=listening_addresses())
    report(choice=repr(jaxdist.choose_strategy(loss_fn, optax.sgd(0.1), weights(), batch(0))))


def steps_go_on_without_the_peer(trainer):
    """Rank 1 sends the sync of step 2 only once rank 0 has finished step 4. It is due after 5."""
    state = train(trainer, trainer.init(weights()), 1)
    if jax.process_index() == 0:
        state = jax.block_until_ready(train(trainer, state, 4))
    jaxdist.barrier("rank 0 is ahead", timeout=60)
    state = train(trainer, state, 4)
    # A collective of the script's own, beside the syncs that are under way.
    ranks = multihost_utils.process_allgather(np.int32(jax.process_index()))
    report(late={"ranks": ranks.tolist(), "loss": float(finish(trainer, state)["loss"])})


def fault(kind):
    trainer = make_trainer(jaxdist.LocalSGD(4, delay=3))
    state = train(trainer, trainer.init(weights()), 3)
    jaxdist.barrier("before the sync")
    if jax.process_index() == 1:
        os.kill(os.getpid(), signal.SIGKILL) if kind == "killed" else time.sleep(600)
    train(trainer, state, 100)


if __name__ == "__main__":
    scene, argument = sys.argv[1:]
    jaxdist.initialize(cpu_devices=2 if scene == "results" else 1)
    if scene == "fault":
        jaxdist.barrier("joined")
        jaxdist.initialize(timeout=3)
    {"results": results, "fault": fault}[scene](argument)
