"""What the loss sees under `batch_view`, micro-batches and the strategies, and its weights."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized

import jaxdist
from tests import models

X = np.arange(11.0, dtype=np.float32) ** 2
SGD = optax.sgd(1.0)


def centered(w, x, key=None):
    return w * (x - x.mean()) ** 2


def by_parts(parts):
    return np.concatenate([centered(1, part) for part in parts if len(part)]).mean()


class ViewsTest(parameterized.TestCase):
    @parameterized.parameters((1, 3), (4, 11), (4, 2), (3, 9))
    def test_per_replica_shows_true_rows_only(self, replicas, rows):
        trainer = jaxdist.DataParallel(centered, SGD, replicas=replicas, batch_view="per_replica")
        state, _ = models.train(trainer, 1.0, [np.zeros(12), X[:rows]])
        expected = by_parts(np.array_split(X[:rows], replicas))
        models.assert_close(trainer.model(state), 1 - expected)

    @parameterized.product(replicas=(1, 4), micro_batches=(2, 3))
    def test_micro_batches_are_slices_of_the_whole_batch(self, replicas, micro_batches):
        trainer = jaxdist.DataParallel(
            centered, SGD, replicas=replicas, micro_batches=micro_batches
        )
        state, losses = models.train(trainer, 1.0, [X])
        expected = by_parts(np.array_split(X, micro_batches))
        models.assert_close((losses, trainer.model(state)), ([expected], 1 - expected))

    def test_micro_batches_need_a_scalar_to_be_a_mean(self):
        def train(reduce):
            trainer = jaxdist.DataParallel(lambda w, x, key: reduce(w * x), SGD, micro_batches=2)
            return models.train(trainer, 1.0, [X])[1]

        models.assert_close(train(jnp.mean), [X.mean()])
        for reduce in (jnp.sum, jnp.linalg.norm):
            with self.assertRaisesRegex(ValueError, "scalar loss must be a plain mean"):
                train(reduce)

    @parameterized.parameters(
        jaxdist.LocalSGD(1), jaxdist.PowerSGD(1), jaxdist.GradAllReduce(wire_dtype="bfloat16")
    )
    def test_inexact_strategies_say_once_that_rows_mix(self, strategy):
        trainer = jaxdist.DataParallel(centered, optax.sgd(0.0), strategy, replicas=2)
        with warnings.catch_warnings(record=True, action="always") as caught:
            state, losses = models.train(trainer, 1.0, [X[:8], X])
        self.assertLen(caught, 1)
        self.assertRegex(str(caught[0].message), "`reduce_sum` sums over the rows, at .*views_test")
        self.assertEqual(caught[0].filename, models.__file__)
        models.assert_close(losses[1], by_parts(np.array_split(X, 2)))
        models.assert_close(trainer.evaluate(state, [X])["loss"], X.var())

    def test_a_collective_of_the_loss_needs_equal_rows(self):
        def loss_fn(w, x, key):
            return w * jax.lax.pmean(x, jaxdist.REPLICA_AXIS)

        trainer = jaxdist.DataParallel(loss_fn, SGD, replicas=2, batch_view="per_replica")
        with self.assertRaisesRegex(ValueError, r"\[6, 5\] rows, but the loss uses REPLICA_AXIS"):
            models.train(trainer, 1.0, [X])

    def test_exact_options_stay_exact(self):
        strategy = jaxdist.GradAllReduce(0, sparse_rows={"table": 2})

        def loss_fn(m, ids, key):
            return centered(1, m["table"][ids, 0])

        table, ids = {"table": X[:, None]}, np.array([1, 5, 7, 2, 2])
        oracle = jax.value_and_grad(lambda m, ids: loss_fn(m, ids, None).mean())
        trainer = jaxdist.DataParallel(loss_fn, SGD, strategy, replicas=3, shard_optimizer=True)
        state, losses = models.train(trainer, table, [ids])
        expected = models.on_one_device(SGD, table, [ids], oracle)
        models.assert_close((trainer.model(state), losses), expected)

    @parameterized.parameters("auto", "whole")
    def test_a_draw_for_the_whole_batch_is_one_draw(self, view):
        def loss_fn(w, row, key):
            shared, own = jax.random.split(key)
            return w[0, row] * jax.random.normal(shared) + w[1, row] * jax.random.normal(
                own, (len(row),)
            )

        trainer = jaxdist.DataParallel(loss_fn, SGD, replicas=4, batch_view=view)
        shared, own = trainer.model(models.train(trainer, np.zeros((2, 8)), [np.arange(8)])[0])
        self.assertEqual((len(np.unique(shared)), len(np.unique(own))), (1, 8))

    @parameterized.parameters(centered, lambda w, x, key: w * x)
    def test_the_reports_serve_both_programs(self, loss_fn):
        trainer = jaxdist.DataParallel(loss_fn, SGD, replicas=4)
        state = trainer.init(1.0)
        found, traffic = trainer.explain(state, X), trainer.traffic(state, X)
        self.assertEqual(found.view, "whole" if loss_fn is centered else "per_replica")
        self.assertEqual((found.traffic, found.memory.state, state.step), (traffic, 16, 0))
        self.assertGreater(traffic.bytes_per_step, 0)
        self.assertIn(found.reason, str(found))
        self.assertIn("multiply", {op.type for op in trainer.program(state, X).ops})
        self.assertIn("mul", str(trainer.jaxpr(state, X)))
        self.assertTrue(jaxdist.check_drift(trainer.step(state, X)[0]))


class WeightsOfTheLossTest(parameterized.TestCase):
    @parameterized.product(
        scale=(1e-7, 1e5), options=({}, {"batch_view": "whole"}, {"micro_batches": 2})
    )
    def test_their_scale_does_not_matter_in_float16(self, scale, options):
        def loss_fn(w, x, key):
            return jaxdist.Loss((x.astype("float16") * w.astype("float16")), scale * (1 + x))

        x, trainer = X / 100, jaxdist.DataParallel(loss_fn, SGD, replicas=4, **options)
        state, _ = models.train(trainer, 0.0, [x])
        np.testing.assert_allclose(trainer.model(state), -np.average(x, weights=1 + x), 2e-3)

    def test_tokens_weigh_the_same_under_a_local_strategy(self):
        x = np.array([[9.0, 0, 0, 0], [1, 1, 1, 1]])
        trainer = jaxdist.DataParallel(
            lambda w, x, key: jaxdist.Loss((w - x) ** 2, x != 0),
            optax.sgd(0.2),
            jaxdist.LocalSGD(1),
            replicas=2,
        )
        models.assert_close(trainer.model(models.train(trainer, 0.0, [x] * 60)[0]), 2.6)


if __name__ == "__main__":
    absltest.main()
