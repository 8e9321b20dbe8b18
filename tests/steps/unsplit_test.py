"""Batches that are not just rows, and models that have their own name for the replicas' axis."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import absltest, parameterized

import jaxdist
from tests import models
from tests.cluster import jobs
from tests.steps import unsplit

SGD = optax.sgd(0.1)


class UnsplitTest(parameterized.TestCase):
    @parameterized.parameters(1, 3, 4)
    @pytest.mark.contract
    def test_a_graph_net_and_a_pinn_equal_jit(self, replicas):
        unsplit.check(replicas)

    @pytest.mark.contract
    def test_in_two_processes(self):
        jobs.launch(unsplit.__file__, patience=300).succeeded()

    @parameterized.product(
        batch=(None, {"rate": 1.0}),
        options=({}, {"micro_batches": 2}, {"strategy": jaxdist.LocalSGD(1)}),
    )
    def test_a_batch_without_rows(self, batch, options):
        trainer = jaxdist.DataParallel(lambda w, b, key: (w - 1) ** 2, SGD, replicas=3, **options)
        state, losses = models.train(trainer, np.zeros(2), [batch, batch])
        models.assert_close((losses, trainer.model(state)), ([1, 0.81], np.full(2, 0.19)))
        models.assert_close(trainer.evaluate(state, [batch])["loss"], 0.81**2)
        self.assertTrue(trainer.diagnose(state, batch).ok)

    def test_every_method_sees_the_bare_tree(self):
        def apply(w, batch):
            return w * batch["x"] + batch["all"]["y"].sum()

        trainer = jaxdist.DataParallel(lambda w, b, key: apply(w, b), SGD, replicas=4)
        batch = {"x": np.arange(5.0), "all": jaxdist.unsplit({"y": np.ones(8)})}
        state = trainer.init(1.0)
        self.assertEqual(trainer.explain(state, batch).view, "per_replica")
        models.assert_close(
            trainer.predict(state, trainer.prefetch([batch]), apply), np.arange(8, 13)
        )
        self.assertIn("reduce_sum", str(trainer.jaxpr(state, batch)))
        self.assertTrue(jaxdist.check_equivalence(trainer, 1.0, batch))
        with self.assertRaisesRegex(ValueError, "local batch holds no arrays"):
            trainer.local_batch(batch["all"])

    def test_predictions_of_two_shapes_are_refused_at_once(self):
        trainer, read = jaxdist.DataParallel(lambda w, x, key: w * x, SGD, replicas=2), []
        batches = (read.append(n) or np.ones((4, n)) for n in [3, 5] * 20)
        with self.assertRaisesRegex(ValueError, r"\(5,\) for batch 1, but \(3,\).*Pad"):
            trainer.predict(trainer.init(2.0), batches, jnp.multiply)
        self.assertLen(read, 2)


class AxisNameTest(parameterized.TestCase):
    @parameterized.parameters(
        {},
        {"batch_view": "per_replica", "micro_batches": 1},
        {"mesh": jax.sharding.Mesh(np.array(jax.devices()[:4]), ("batch",)), "replicas": None},
    )
    def test_a_batch_norm_that_was_written_for_pmap(self, **options):
        def loss_fn(variables, x, key, axis="batch"):
            norm = nn.remat(nn.BatchNorm)(use_running_average=False, axis_name=axis)
            y, new = norm.apply(variables, x, mutable=["batch_stats"])
            return jaxdist.Loss(y**2 * x, model={**variables, **new})

        x, options = np.arange(16, dtype="f").reshape(8, 2) / 8, {"replicas": 4} | options
        variables = nn.BatchNorm(False).init(jax.random.key(0), x)
        with self.assertRaisesRegex(NameError, "axis_name="):
            models.train(jaxdist.DataParallel(loss_fn, SGD, **options), variables, [x])
        trainer = jaxdist.DataParallel(loss_fn, SGD, axis_name="batch", **options)
        found = trainer.model(models.train(trainer, variables, [x])[0])
        grads = jax.grad(lambda v: loss_fn(v, x, None, None).values.mean())(variables)["params"]
        params = jax.tree.map(lambda w, grad: w - 0.1 * grad, variables["params"], grads)
        models.assert_close(found, loss_fn(variables, x, None, None).model | {"params": params})

    @parameterized.parameters("auto", "per_replica")
    def test_a_custom_derivative_and_the_optimizer_have_the_name_too(self, view):
        identity = jax.custom_vjp(lambda w: w)
        identity.defvjp(lambda w: (w, None), lambda _, g: (jax.lax.pmean(g, "batch"),))
        averaging = optax.stateless(lambda grads, _: jax.lax.pmean(grads, "batch"))
        trainer = jaxdist.DataParallel(
            lambda w, x, key: identity(w) * x,
            optax.chain(averaging, SGD),
            replicas=2,
            axis_name="batch",
            batch_view=view,
        )
        models.assert_close(trainer.model(models.train(trainer, 1.0, [np.arange(4.0)])[0]), 0.85)


if __name__ == "__main__":
    absltest.main()
