"""A small run for the checkpoint tests to save."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized

import jaxdist
from jaxdist import states


def loss_fn(model, x, key):
    return jnp.sum(jnp.tanh(x @ model["w"] - 1) ** 2, axis=-1)


def new_model():
    return {"w": np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32)}


def new_trainer(strategy=None, replicas=2, loss=loss_fn, **options):
    return jaxdist.DataParallel(
        loss, optax.adam(0.05), strategy, replicas=jaxdist.Replicas(replicas), **options
    )


def batch_at(step):
    return np.random.default_rng(step).normal(size=(8, 8)).astype(np.float32)


def train(trainer, state, until):
    while state.step < until:
        state, _ = trainer.step(state, batch_at(state.step))
    return state


def contents(state):
    arrays = jax.device_get(states.to_named(state))
    return {name: (a.dtype, a.shape, a.tobytes()) for name, a in arrays.items()}


def large_model():
    """Returns 16 MB of weights, with sizes that no number of devices divides."""
    return {f"w{i}": np.arange(509 * 503, dtype="f").reshape(509, 503) + i for i in range(16)}


def large_trainer(replicas, **options):
    """A step subtracts the batch's mean from every weight."""

    def loss(model, x, key):
        return x * sum(w.sum() for w in model.values())

    return jaxdist.DataParallel(loss, optax.sgd(1.0), replicas=replicas, **options)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


class TestCase(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.trainer = new_trainer()

    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir()) / "checkpoints"
        self.fresh = self.trainer.init(new_model())

    def save(self, *steps, keep=3):
        """Returns the contents of the states that it saved, by step."""
        saved, state = {}, self.trainer.init(new_model())
        with jaxdist.Checkpoints(self.folder, keep) as checkpoints:
            for step in steps:
                state = train(self.trainer, state, step)
                saved[step] = contents(state)
                checkpoints.save(state)
        return saved

    def read_with_orbax(self, step):
        import orbax.checkpoint as ocp  # It takes seconds, which the workers can spare.

        with ocp.PyTreeCheckpointer() as checkpointer:
            arrays = checkpointer.restore(self.folder / str(step))
        return {name: (a.dtype, a.shape, a.tobytes()) for name, a in arrays.items()}

    def listing(self):
        return sorted(path.name for path in self.folder.iterdir())
