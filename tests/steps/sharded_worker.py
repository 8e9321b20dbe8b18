"""Trains and predicts with sharded weights, as one of two processes with two devices each."""

import tempfile

import jax
import numpy as np
import optax

import jaxdist
from tests.cluster import jobs

SAVED = np.arange(128 * 256, dtype=np.float32).reshape(128, 256)
RUNS = (
    ("pytree", "adamw", "sharded_4"),
    ("nnx", "lamb", "tensor_1x4"),
    ("linen", "adafactor", "sharded_4"),
    ("nnx", "muon", "sharded_4"),
    ("linen", "clipping", "tensor_2x2"),
)


def used(shard_weights):
    from tests.steps import sharded

    trainer = jaxdist.DataParallel(sharded.pytree_loss, optax.sgd(1), shard_weights=shard_weights)
    state, (x, _, last) = trainer.init(sharded.pytree()), sharded.batches()
    own = trainer.local_batch(last[10:] if jax.process_index() else last[:10])
    found = {"rows": trainer.predict(state, [x, own], lambda m, x: x @ m["odd"][:, 0]).tolist()}
    found["loss"] = float(trainer.evaluate(state, [x, last])["loss"])
    try:
        trainer.model(state)
    except ValueError as error:
        found["error"] = str(error)
    return found


def saved():
    """Saves a weight that spans the processes: as it is, and then gathered."""
    trainer = jaxdist.DataParallel(lambda w, x, key: x @ w, optax.sgd(1), shard_weights=True)
    state, found = trainer.init({"w": SAVED}), {}
    with tempfile.TemporaryDirectory() as path:
        try:
            jaxdist.save(lambda v: v["w"], path, [], variables=trainer.model(state))
        except ValueError as error:
            found["error"] = str(error)
        jaxdist.save(lambda v: v["w"], path, [], variables=trainer.model(state, gather=True))
        return found | {"equal": np.array_equal(jaxdist.load(path)(), SAVED)}


if __name__ == "__main__":
    jaxdist.initialize(cpu_devices=2)
    from tests.steps import sharded

    for run in RUNS:
        found = jax.tree.leaves(sharded.by_jaxdist(*run))
        jobs.report(**{str(run): [np.ravel(x)[::37].tolist() for x in found]})
    jobs.report(whole=used(False), sharded=used(True), saved=saved())
