"""Continues the runs of checkpoints_test.py on 2 processes, each with a folder of its own."""

import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdist


def loss_fn(model, x, key):
    return jnp.sum(jnp.tanh(x @ model["w"] - 1) ** 2, axis=-1)


def batch_at(step):
    return np.random.default_rng(step).normal(size=(8, 8)).astype(np.float32)


def check_replicas(rank):
    replicas = jaxdist.Replicas(4)
    assert [device.process_index for device in replicas.devices] == [0, 0, 1, 1]
    assert [device.process_index for device in jaxdist.Replicas(2).devices] == [0, 1]
    totals = replicas.run(jnp.sum, replicas.split(np.arange(8.0)))
    assert [float(total) for total in totals.values] == [[1, 5], [9, 13]][rank]
    assert float(replicas.variable(100.0 + rank).add(totals).value) == 128


def main(root):
    jaxdist.initialize(cpu_devices=2)
    rank = jax.process_index()
    folder = pathlib.Path(root, str(rank))
    check_replicas(rank)

    for name, options in [
        ("local", {"strategy": jaxdist.LocalSGD(4)}),
        ("sharded", {"shard_optimizer": True}),
    ]:
        trainer = jaxdist.DataParallel(loss_fn, optax.adam(0.05), **options)
        state = trainer.init({"w": np.zeros((8, 6), np.float32)})
        jaxdist.fit(trainer, state, batch_at, steps=6, checkpoints=folder / name, logdir=folder)

    # Rank 0 has five local batches and rank 1 three.
    stream = (trainer.local_batch(batch_at(step)) for step in range(5 - 2 * rank))
    state = jaxdist.fit(trainer, trainer.init({"w": np.zeros((8, 6), np.float32)}), stream)
    assert state.step == 5

    try:
        jaxdist.Checkpoints(folder / "none").restore(state)
    except FileNotFoundError as error:
        assert "has no checkpoint" in str(error)
    else:
        raise AssertionError("Every rank must get rank 0's error.")


if __name__ == "__main__":
    main(*sys.argv[1:])
