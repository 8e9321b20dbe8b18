"""A small regression for the tests of `fit`, and its answer in NumPy."""

import json
import pathlib
import struct

import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized
from tensorboardX.proto import event_pb2

import jaxdist

RATE = 0.05


def loss_fn(w, batch, key):
    error = batch["x"] @ w - batch["y"]
    return jaxdist.Loss(error**2, metrics={"error": jnp.abs(error)})


def batch_at(step):
    x = np.random.default_rng(step).normal(size=(6, 3)).astype(np.float32)
    return {"x": x, "y": x @ np.float32([1, 2, 3])}


def descend(steps):
    """Returns the weights after SGD on so many batches or those numbered, and each step's loss."""
    w, losses = np.zeros(3), []
    for batch in map(batch_at, range(steps) if isinstance(steps, int) else steps):
        error = batch["x"] @ w - batch["y"]
        losses.append(np.mean(error**2))
        w = w - RATE * 2 * batch["x"].T @ error / len(error)
    return w, losses


def read_events(path):
    """Reads TensorBoard's framing: a length and its checksum, then the data and its checksum."""
    data = path.read_bytes()
    while data:
        (size,) = struct.unpack("<Q", data[:8])
        yield event_pb2.Event.FromString(data[12 : 12 + size])
        data = data[16 + size :]


class TestCase(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.trainer = jaxdist.DataParallel(loss_fn, optax.sgd(RATE), replicas=jaxdist.Replicas(2))

    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())
        self.checkpoints = jaxdist.Checkpoints(self.folder / "checkpoints")

    def fit(self, batches=batch_at, trainer=None, **options):
        trainer = trainer or self.trainer
        state = trainer.init(np.zeros(3, np.float32))
        return jaxdist.fit(trainer, state, batches, **{"progress": False, **options})

    def assert_trained(self, state, steps):
        self.assertEqual(state.step, steps if isinstance(steps, int) else len(steps))
        np.testing.assert_allclose(self.trainer.model(state), descend(steps)[0], atol=1e-5)

    def records(self, name="metrics.jsonl"):
        return [json.loads(x) for x in (self.folder / name).read_text().splitlines()]
