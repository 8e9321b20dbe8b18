"""N replicas give what one device gives."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import absltest, parameterized

import jaxdist
from jaxdist import states
from tests import models

MATRICES = {"w1": True, "w2": True, "b1": False, "b2": False}
OPTIMIZERS = {
    "momentum": optax.sgd(optax.linear_schedule(0.2, 0.05, 3), momentum=0.9),
    "masked_adamw": optax.adamw(0.01, weight_decay=0.5, mask=MATRICES),
    "clip_then_sgd": optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0, momentum=0.5)),
    "adam_then_clip": optax.chain(optax.adam(0.1), optax.clip_by_global_norm(0.05)),
    "partition": optax.partition({True: optax.adam(0.01), False: optax.sgd(0.1)}, MATRICES),
    "lamb": optax.lamb(0.05),
    "adafactor": optax.adafactor(0.05, min_dim_size_to_factor=6),
    "if_finite": optax.apply_if_finite(optax.adam(0.01), 3),
    "multi_steps": optax.MultiSteps(optax.sgd(0.1, momentum=0.9), 2),
    "injected": optax.inject_hyperparams(optax.rmsprop)(optax.linear_schedule(0.01, 0.0, 5)),
    "reads_the_loss": optax.polyak_sgd(0.5),
    "noise": optax.chain(optax.add_noise(0.01, 0.5, key=3), optax.sgd(0.1)),
}


@pytest.mark.contract
class ContractTest(parameterized.TestCase):
    @parameterized.parameters(range(1, 9))
    def test_any_replicas_rows_masks_and_buckets(self, replicas):
        rng = np.random.default_rng(replicas)
        batches = models.mlp_batches(23, *rng.integers(1, 24, size=2), seed=replicas)
        for batch in batches:
            batch["mask"] = rng.integers(3, size=batch["y"].shape).astype(np.float32)

        def objective(p, batch):
            return (models.mlp_losses(p, batch) * batch["mask"]).sum() / batch["mask"].sum()

        optimizer = optax.sgd(0.1, momentum=0.9)
        trainer = jaxdist.DataParallel(
            lambda p, batch, key: jaxdist.Loss(models.mlp_losses(p, batch), batch["mask"]),
            optimizer,
            jaxdist.GradAllReduce(int(rng.integers(300))),
            replicas=replicas,
            micro_batches=int(rng.integers(1, 4)),
        )
        state, losses = models.train(trainer, models.mlp(), batches)
        oracle = jax.jit(jax.value_and_grad(objective))
        expected = models.on_one_device(optimizer, models.mlp(), batches, oracle)
        models.assert_close((trainer.model(state), losses), expected)
        self.assertEqual(state.step, 3)

    @parameterized.parameters(*OPTIMIZERS)
    def test_any_optimizer_whole_or_sharded(self, name):
        batches = models.mlp_batches(12, 12, 12, 12)
        expected = models.on_one_device(OPTIMIZERS[name], models.mlp(), batches)
        for shard in (False, True):
            trainer = jaxdist.DataParallel(
                models.mlp_losses, OPTIMIZERS[name], replicas=3, shard_optimizer=shard
            )
            state, losses = models.train(trainer, models.mlp(), batches)
            models.assert_close((trainer.model(state), losses), expected)

    def test_an_optimizer_that_refuses_the_loss(self):
        sam, batches = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01)), models.mlp_batches(4, 4)
        expected = models.on_one_device(optax.GradientTransformation(*sam), models.mlp(), batches)
        trainer = jaxdist.DataParallel(models.mlp_losses, sam, replicas=2)
        state, losses = models.train(trainer, models.mlp(), batches)
        models.assert_close((trainer.model(state), losses), expected)

    def test_weights_of_every_size_and_shape(self):
        params = {"big": np.ones((300, 200), "f4"), "empty": np.ones((0, 3), "f4")}
        params |= {"scalar": np.float32(2), "other": np.float32(3), "row": np.ones(5, "f4")}

        def losses(p, x, key=None):
            return x * p["scalar"] * p["other"] * (p["big"].mean() + p["row"].sum())

        optimizer, batches = optax.sgd(0.01, momentum=0.9), [np.arange(4, dtype="f4")] * 2
        oracle = jax.value_and_grad(lambda p, x: losses(p, x).mean())
        expected, _ = models.on_one_device(optimizer, params, batches, oracle)
        for shard in (False, True):
            trainer = jaxdist.DataParallel(losses, optimizer, replicas=4, shard_optimizer=shard)
            models.assert_close(trainer.model(models.train(trainer, params, batches)[0]), expected)

    @parameterized.parameters(1, 2, 4)
    def test_gradient_is_the_mean(self, replicas):
        trainer = jaxdist.DataParallel(lambda p, x, key: x @ p, optax.sgd(1.0), replicas=replicas)
        rows = np.array([[0.0, 1], [1, 1], [1, 0], [0, 0]])
        state, _ = models.train(trainer, np.zeros(2), [rows])
        np.testing.assert_array_equal(trainer.model(state), [-0.5, -0.5])

    @parameterized.parameters((2, 1), (1, 2))
    def test_tokens_weigh_the_same_wherever_they_are(self, replicas, micro_batches):
        trainer = jaxdist.DataParallel(
            lambda p, batch, key: jaxdist.Loss(p * batch["loss"], batch["mask"]),
            optax.sgd(1.0),
            replicas=replicas,
            micro_batches=micro_batches,
        )
        batch = {"loss": np.zeros((2, 9)), "mask": np.ones((2, 9), bool)}
        batch["loss"][0], batch["mask"][0, 1:] = 10, False
        state, losses = models.train(trainer, 1.0, [batch])
        models.assert_close((losses, trainer.model(state)), ([1.0], 0.0))

    def test_zero_total_weight_gives_a_zero_gradient(self):
        loss_fn = lambda p, x, key: jaxdist.Loss(p * x, 0.0)  # noqa: E731
        trainer = jaxdist.DataParallel(loss_fn, optax.sgd(1.0), replicas=2)
        state, losses = models.train(trainer, 3.0, [np.ones(4)])
        self.assertEqual((losses, trainer.model(state)), ([0.0], 3.0))

    @parameterized.parameters(False, True)
    def test_clipping_sees_the_reduced_gradient(self, shard):
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0, momentum=0.0))
        trainer = jaxdist.DataParallel(
            lambda p, x, key: x @ p, optimizer, replicas=2, shard_optimizer=shard
        )
        state, _ = models.train(trainer, np.zeros(2), [np.array([[5.0, 0], [-1, 0]])])
        models.assert_close(trainer.model(state), np.array([-1.0, 0]))

    def test_mixed_dtypes_keep_their_types(self):
        dtypes = (jnp.float32, jnp.bfloat16, jnp.float16, jnp.complex64)
        params = [np.ones(3, dtype) for dtype in dtypes] + [np.arange(3, dtype=np.int8)]

        def losses(p, x, key):
            return x * (sum(w.astype(jnp.float32).sum() for w in p[:3]) + p[3].imag.sum())

        trainer = jaxdist.DataParallel(losses, optax.sgd(2**-16), replicas=4, micro_batches=2)
        # The sum of these float16 gradients over the replicas would overflow.
        state, _ = models.train(trainer, params, [np.full(8, 2.0**15)])
        expected = [np.full(3, 0.5, dtype) for dtype in dtypes[:3]]
        expected += [np.full(3, 1 - 0.5j, np.complex64), params[-1]]
        models.assert_identical(trainer.model(state), expected)

    def test_float64(self):
        with jax.enable_x64(True):
            trainer = jaxdist.DataParallel(lambda p, x, key: p * x, optax.sgd(1.0), replicas=3)
            state, _ = models.train(trainer, np.float64(1), [np.array([1e-12, 2e-12] * 2)])
            self.assertAlmostEqual(float(trainer.model(state)), 1 - 1.5e-12, places=15)

    def test_sharded_adam_state_is_a_quarter_on_each_device(self):
        params = {"big": np.ones((301, 201), "f4"), **models.mlp()}
        trainer = jaxdist.DataParallel(
            models.mlp_losses, optax.adam(0.1), replicas=4, shard_optimizer=True
        )
        state, _ = models.train(trainer, params, models.mlp_batches(8))
        weights = sum(p.nbytes for p in params.values())
        held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(state))
        self.assertBetween((held - weights) / (2 * weights), 0.25, 0.26)
        _, grads = models.mlp_loss_and_grad(params, models.mlp_batches(8)[0])
        expected = jax.tree.map(lambda grad: 0.1 * grad, grads)
        models.assert_close(trainer.optimizer_state(state)[0].mu, expected)

    def test_sharded_state_moves_to_other_replica_counts(self):
        def trainer(replicas):
            return jaxdist.DataParallel(
                models.mlp_losses, optax.adam(0.1), replicas=replicas, shard_optimizer=True
            )

        batches = models.mlp_batches(8, 8)
        stored = jax.device_get(states.to_named(models.train(trainer(4), models.mlp(), batches)[0]))
        expected, _ = models.on_one_device(optax.adam(0.1), models.mlp(), batches + batches[:1])
        for other in (trainer(2), trainer(1)):
            state, _ = other.step(states.from_named(other.init(models.mlp(5)), stored), batches[0])
            models.assert_close(other.model(state), expected)


if __name__ == "__main__":
    absltest.main()
