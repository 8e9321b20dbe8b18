"""Large weights stay split where they outweigh the activations, and users see no difference."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized

import jaxdist
from tests import models

OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.01, eps=1e-3))
AVERAGING = optax.stateless(lambda grads, _: jax.lax.pmean(grads, jaxdist.REPLICA_AXIS))
RNG = np.random.default_rng(0)
SHAPES = {"table": (600, 512), "w": (512, 512), "b": (512,)}
MODEL = {name: RNG.normal(size=shape).astype("f") / 20 for name, shape in SHAPES.items()}


def loss_fn(m, tokens, key=None):
    return jnp.tanh(m["table"][tokens] @ m["w"] + m["b"]) ** 2


def centered(m, tokens, key=None):
    return jax.nn.standardize(loss_fn(m, tokens), axis=0) ** 4


def make(loss=loss_fn, optimizer=OPTIMIZER, replicas=4, **options):
    return jaxdist.DataParallel(loss, optimizer, replicas=replicas, **options)


class InPlaceTest(parameterized.TestCase):
    @parameterized.parameters({}, {"shard_weights": True, "replicas": 3}, {"micro_batches": 2})
    def test_equals_one_device_while_the_layout_changes(self, **options):
        batches = [RNG.integers(600, size=size) for size in (8, 5, 4000, 8)]
        trainer, oracle = make(**options), jax.value_and_grad(lambda m, x: loss_fn(m, x).mean())
        state, losses = models.train(trainer, MODEL, batches)
        expected = models.on_one_device(OPTIMIZER, MODEL, batches, jax.jit(oracle))
        models.assert_close((trainer.model(state), losses), expected)
        reasons = [trainer.explain(state, batch).reason for batch in batches[1:3]]
        self.assertEqual(["stay split" in reason for reason in reasons], [True, False])

    def test_devices_share_the_update_of_a_loss_that_mixes_rows(self):
        batches = [RNG.integers(600, size=size) for size in (1000, 333, 1000)]
        trainer, oracle = make(centered), jax.value_and_grad(lambda m, x: centered(m, x).mean())
        state, losses = models.train(trainer, MODEL, batches)
        expected = models.on_one_device(OPTIMIZER, MODEL, batches, jax.jit(oracle))
        models.assert_close((trainer.model(state), losses), expected)
        held = trainer.explain(state, batches[0]).memory.state
        self.assertAlmostEqual(held / sum(x.nbytes for x in MODEL.values()), 1 + 2 / 4, places=2)

        checkpoints, x = jaxdist.Checkpoints(self.create_tempdir()), batches[0]
        checkpoints.save(state)
        pair = [trainer.step(s, x)[0] for s in (checkpoints.restore(trainer.init(MODEL)), state)]
        models.assert_identical(*((trainer.model(s), trainer.optimizer_state(s)) for s in pair))

    def test_the_state_serves_as_before(self):
        trainer, x = make(), np.arange(8)
        state, _ = models.train(trainer, MODEL, [x])
        model, found = trainer.model(state), trainer.explain(state, x)
        self.assertLess(found.traffic.bytes_per_step, MODEL["w"].nbytes / 10)
        self.assertLess(found.memory.state, sum(array.nbytes for array in MODEL.values()))
        self.assertEqual(model["w"].devices(), {jax.devices()[0]})
        self.assertTrue(jaxdist.check_drift(state))
        self.assertIn("dot_general", {op.type for op in trainer.program(state, x).ops})
        models.assert_close(trainer.evaluate(state, [x])["loss"], loss_fn(model, x).mean())
        models.assert_close(trainer.predict(state, [x], loss_fn), loss_fn(model, x))

        checkpoints = jaxdist.Checkpoints(self.create_tempdir())
        checkpoints.save(state)
        others = checkpoints.restore(trainer.init(MODEL)), trainer.with_model(state, model)
        expected = trainer.model(trainer.step(jax.device_get(state), x)[0])
        for other in others:
            models.assert_identical(trainer.model(trainer.step(other, x)[0]), expected)
        apart = make(batch_view="per_replica")
        models.assert_close(apart.model(apart.step(state, x)[0]), expected)

    @parameterized.parameters(
        {"batch_view": "per_replica"},
        {"strategy": jaxdist.GradAllReduce(2**20)},
        {"shard_optimizer": True},
        {"optimizer": optax.chain(AVERAGING, OPTIMIZER)},
        {"trainable": "b".__eq__},
        {"loss": lambda m, x, key: loss_fn(m | {"w": jnp.sin(m["w"])}, x)},
    )
    def test_where_it_is_not_used(self, **options):
        trainer, x = make(**options), np.arange(8)
        self.assertEqual(trainer.explain(trainer.init(MODEL), x).view, "per_replica")

    def test_sharded_weights_refuse_an_optimizer_with_a_collective(self):
        trainer = make(optimizer=AVERAGING, shard_weights=True)
        with self.assertRaisesRegex(ValueError, "optimizer uses REPLICA_AXIS.*Remove"):
            trainer.step(trainer.init(MODEL), np.arange(8))


if __name__ == "__main__":
    absltest.main()
