"""Evaluating, predicting, changing the weights of a state, and computing in 16 bits."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized
from flax import nnx

import jaxdist
from tests import models
from tests.training.models_test import Net, floats, net_losses


class EvaluateTest(parameterized.TestCase):
    def test_a_linen_model_is_never_scored_in_training_mode(self):
        x, norm = np.random.default_rng(0).normal(size=(9, 1)) + 10, nn.BatchNorm()

        def loss_fn(variables, x, key, *, train):
            y, updated = norm.apply(variables, x, not train, mutable="batch_stats")
            return jaxdist.Loss(y**2, model=variables | updated)

        def blind(*args):
            return loss_fn(*args, train=True)

        variables, expected = norm.init(jax.random.key(0), x, True), (x**2).mean()
        trainer = jaxdist.DataParallel(loss_fn, optax.sgd(0.1), replicas=2)
        models.assert_close(trainer.evaluate(trainer.init(variables), [x])["loss"], expected)
        trainer = jaxdist.DataParallel(blind, optax.sgd(0.1), replicas=2)
        with self.assertRaisesRegex(ValueError, r"changed 'batch_stats.mean'.*\*, train"):
            trainer.evaluate(trainer.init(variables), [x])
        models.assert_close(
            trainer.evaluate(trainer.init(variables), [x], loss_fn)["loss"], expected
        )

    @parameterized.parameters("auto", "whole")
    def test_a_stream_draws_anew_for_each_batch(self, view):
        def loss_fn(model, x, key):
            return jax.random.normal(model.rngs.noise(), x.shape) ** 2

        model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        model.rngs = nnx.Rngs(noise=3)
        trainer = jaxdist.DataParallel(loss_fn, optax.sgd(0.1), replicas=2, batch_view=view)
        loss = trainer.evaluate(trainer.init(model), [np.zeros(4)] * 400)["loss"]
        self.assertAlmostEqual(float(loss), 1, delta=0.12)  # Its standard error is 0.035.


class PredictTest(parameterized.TestCase):
    def test_rows_come_in_order_in_eval_mode(self):
        batches, net = models.mlp_batches(16, 16, 0, 5), Net(dropout=0.5)
        trainer = jaxdist.DataParallel(net_losses, optax.sgd(0.1), replicas=4)
        state = trainer.init(net)
        found = trainer.predict(state, batches, lambda net, b: {"y": net(b["x"]), "x": b["x"]})
        net.eval()
        x = np.concatenate([batch["x"] for batch in batches])
        self.assertIsInstance(found["y"], np.ndarray)
        models.assert_close(found, {"x": x, "y": net(x)})
        with self.assertRaisesRegex(ValueError, r"has shape \(\), but the batch has 16 rows"):
            trainer.predict(state, batches, lambda net, b: b["x"].sum())


class WithModelTest(parameterized.TestCase):
    @parameterized.parameters({}, {"shard_optimizer": True}, {"strategy": jaxdist.LocalSGD(1)})
    def test_the_optimizer_goes_on_from_other_weights(self, **options):
        optimizer, batches = optax.sgd(0.1, momentum=0.9), models.mlp_batches(6, 6)
        trainer = jaxdist.DataParallel(models.mlp_losses, optimizer, replicas=3, **options)
        state, _ = models.train(trainer, models.mlp(), batches[:1])
        other, _ = trainer.step(trainer.with_model(state, models.mlp(5)), batches[1])
        first, second = map(models.mlp_loss_and_grad, (models.mlp(), models.mlp(5)), batches)
        expected = jax.tree.map(
            lambda w, a, b: w - 0.1 * (0.9 * a + b), models.mlp(5), first[1], second[1]
        )
        models.assert_close(trainer.model(other), expected)
        self.assertEqual((other.step, trainer.step(state, batches[1])[0].step), (2, 2))
        with self.assertRaisesRegex(ValueError, r"'b1' is float32\[3\] in this model"):
            trainer.with_model(other, models.mlp() | {"b1": np.ones(3)})

    @parameterized.parameters(jaxdist.DiLoCo(2), jaxdist.LocalSGD(2))
    def test_a_strategy_does_not_pull_the_old_weights_back(self, strategy):
        trainer = jaxdist.DataParallel(lambda w, x, key: 0 * w * x, optax.sgd(1.0), strategy)
        state = trainer.with_model(trainer.init(1.0), 5.0)
        for _ in range(4):
            state, _ = trainer.step(state, np.ones(8))
        self.assertEqual(trainer.model(state), 5.0)


class ComputeDtypeTest(parameterized.TestCase):
    @parameterized.product(dtype=("bfloat16", "float16"), view=("auto", "whole"))
    def test_the_loss_sees_cast_weights_and_the_state_stays_wide(self, dtype, view):
        def loss_fn(w, x, key):
            self.assertEqual(w.dtype, dtype)
            return (w * x.astype(dtype)).astype("float32") * 1e-9  # Too small for float16.

        trainer = jaxdist.DataParallel(
            loss_fn, optax.sgd(1e3), replicas=2, compute_dtype=dtype, batch_view=view
        )
        state, losses = models.train(trainer, 1.0, [np.array([1.0, 3.0])] * 10)
        self.assertEqual(trainer.model(state).dtype, "float32")
        np.testing.assert_allclose([1 - trainer.model(state), losses[0]], [2e-5, 2e-9], 0.03)

    @parameterized.parameters({}, {"batch_view": "per_replica"}, {"shard_optimizer": True})
    def test_an_overflow_changes_nothing_but_the_scale(self, **options):
        def loss_fn(net, batch, key):
            return 100 * net_losses(net, jax.tree.map(jnp.float16, batch)).astype("float32")

        trainer = jaxdist.DataParallel(
            loss_fn, optax.adam(0.1), replicas=2, compute_dtype="float16", **options
        )
        state, (batch,) = trainer.init(Net()), models.mlp_batches(8)
        before, overflows = (floats(Net()), trainer.optimizer_state(state)), 0
        while (result := trainer.detailed_step(state, batch))[2].overflowed:
            state, overflows = result[0], overflows + 1
            after = floats(trainer.model(state)), trainer.optimizer_state(state)
            models.assert_identical(after, before)
        self.assertBetween(overflows, 2, 15)
        self.assertEqual(trainer.optimizer_state(result[0])[0].count, 1)
        np.testing.assert_allclose(result[1]["loss"], loss_fn(Net(), batch, None).mean(), 0.3)


if __name__ == "__main__":
    absltest.main()
