"""A checkpoint moves between all the ways in which a state can lie on the devices."""

from unittest import mock

import jax
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdist
from jaxdist.checkpoints import _chunks
from tests.checkpoints import runs
from tests.checkpoints.runs import contents, train

SHAPES = {"a": (), "b": (5,), "c": (2, 3, 7), "even": (264, 128), "odd": (263, 5, 53)}


def cubes(model, x, key):
    return x[:, 0] * sum((w**3).sum() for w in model.values())


def new_model(seed=0):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}


def grid():
    return Mesh(np.reshape(jax.devices()[:6], (3, 2))[::-1], ("data", "tensor"))


class ShardingTest(runs.TestCase):
    @pytest.mark.contract
    def test_a_run_that_changes_its_sharding_at_every_step_equals_plain_optax(self):
        self.enter_context(mock.patch.object(_chunks, "_CHUNK_BYTES", 20_000))
        tx, checkpoints = optax.adam(0.05), jaxdist.Checkpoints(self.folder)
        stages = [
            {"replicas": 4, "shard_optimizer": True},
            {"replicas": 3, "shard_weights": True},
            {"replicas": 8, "shard_weights": True},
            {
                "mesh": grid(),
                "shard_weights": lambda n, _: P(*grid().axis_names) if n == "even" else None,
            },
            {"replicas": 3, "shard_optimizer": True},
            {"mesh": grid(), "shard_weights": True, "batch_axes": ("tensor", "data")},
            {"replicas": 1},
        ]
        saved = None
        for step, options in enumerate(stages):
            trainer = jaxdist.DataParallel(cubes, tx, **options)
            state = checkpoints.resume(trainer.init(new_model(step)))
            if saved:
                self.assertEqual(contents(state), saved, options)
            checkpoints.save(state := train(trainer, state, step + 1))
            self.assertEqual(self.read_with_orbax(step + 1), saved := contents(state), options)

        @jax.jit
        def update(model, moments, x):
            updates, moments = tx.update(jax.grad(lambda m: cubes(m, x, 0).mean())(model), moments)
            return optax.apply_updates(model, updates), moments

        model, moments = new_model(), jax.jit(tx.init)(new_model())
        for step in range(len(stages)):
            model, moments = update(model, moments, runs.batch_at(step))
        for name, weight in checkpoints.model().items():
            np.testing.assert_allclose(weight, model[name], atol=1e-4)

    def test_the_weights_alone_keep_the_shardings_of_the_model_asked_for(self):
        trainer = jaxdist.DataParallel(cubes, optax.sgd(0.1), replicas=4, shard_weights=True)
        jaxdist.Checkpoints(self.folder).save(trainer.init(new_model()))
        sharding = NamedSharding(grid(), P("tensor"))
        like = new_model(1) | {"even": jax.ShapeDtypeStruct(SHAPES["even"], "f", sharding=sharding)}
        model = jaxdist.Checkpoints(self.folder).model(like)
        self.assertEqual(model["even"].sharding, sharding)
        jax.tree.map(np.testing.assert_array_equal, model, new_model())

    @parameterized.parameters("shard_weights", "shard_optimizer")
    def test_one_nan_in_the_last_shard_is_found_and_named(self, option):
        def loss(model, x, key):
            return model["c"][-1, -1, -1] * x[:, 0] + model["odd"][-1, -1, -1] * x[:, 1]

        trainer = jaxdist.DataParallel(loss, optax.adam(0.1), replicas=3, **{option: True})
        for x, name in [([1e30, 1], "c"), ([1, 1e30], "odd")]:
            state, _ = trainer.step(trainer.init(new_model()), np.array([x] * 3))
            message = f"'optimizer/0.nu.{name}' is not finite after step 1\\."
            with self.assertRaisesRegex(FloatingPointError, message):
                jaxdist.Checkpoints(self.folder).save(state)
