"""The checks that users run on their own model."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from absl.testing import absltest, parameterized

import jaxdist
from tests import models
from tests.training.models_test import Net, net_losses

APART = {"batch_view": "per_replica"}


def noisy(p, batch, key):
    return models.mlp_losses(p, batch) * jax.random.uniform(key, batch["y"].shape)


def masked_mean(p, batch, key):
    mask = batch["y"] > 0
    return (models.mlp_losses(p, batch) * mask).sum() / jnp.maximum(mask.sum(), 1)


class ChecksTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("batch_norm", net_losses, Net, {}, None, None),
        ("masked_mean", masked_mean, models.mlp, {}, None, None),
        ("shared_norm_apart", net_losses, lambda: Net(jaxdist.REPLICA_AXIS), APART, None, None),
        ("batch_norm_apart", net_losses, Net, APART, "norm.var", "in BatchNorm"),
        ("masked_mean_apart", masked_mean, models.mlp, APART, "w2", "checks_test.py:"),
        ("micro_batches", net_losses, Net, {"micro_batches": 2}, "norm.var", "micro_batches"),
        ("noise", noisy, models.mlp, {}, "w2", "random numbers"),
    )
    def test_equivalence_names_the_weight_and_the_cause(
        self, loss_fn, model, options, weight, cause
    ):
        trainer = jaxdist.DataParallel(loss_fn, optax.adam(0.1), replicas=2, **options)
        findings = jaxdist.check_equivalence(trainer, model(), *models.mlp_batches(8))
        self.assertEqual(findings.ok, weight is None, findings)
        if weight:
            self.assertIn(f"  {weight}: by ", str(findings))
            self.assertLen(findings.causes, 1)
            self.assertIn(cause, findings.causes[0])

    def test_a_device_that_rounds_its_products_is_no_difference(self):
        rounding = jax.custom_vjp(lambda x: x)  # As a TPU does, to 7 bits.
        rounding.defvjp(lambda x: (x, None), lambda _, g: (jax.lax.reduce_precision(g, 8, 7),))

        def loss_fn(p, batch, key):
            return (rounding(jnp.tanh(rounding(batch["x"] @ p["w1"])) @ p["w2"]) - batch["y"]) ** 2

        trainer = jaxdist.DataParallel(loss_fn, optax.sgd(0.1), replicas=4, **APART)
        findings = jaxdist.check_equivalence(
            trainer, models.mlp(), *models.mlp_batches(50), tolerance=1e-5
        )
        self.assertTrue(findings, findings)

    def test_drift_names_the_weight_that_a_strategy_forgot(self):
        @dataclasses.dataclass(frozen=True)
        class Forgetful(jaxdist.Strategy):
            def reduce_gradients(self, grads, riders, state, exchange):
                means, riders = exchange.mean(grads, riders)
                return {**means, "b1": grads["b1"]}, riders, state

        trainer = jaxdist.DataParallel(models.mlp_losses, optax.sgd(0.1), Forgetful(), replicas=3)
        findings = jaxdist.check_drift(
            models.train(trainer, models.mlp(), models.mlp_batches(6))[0]
        )
        self.assertEqual(findings.differences, {"b1": "replicas 1, 2 against replica 0"})
        self.assertIn("had not averaged", str(findings))


if __name__ == "__main__":
    absltest.main()
