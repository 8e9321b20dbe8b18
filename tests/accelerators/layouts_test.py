"""`explain` from shapes, and `choose_layout`, on real devices."""

import pathlib
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import absltest, parameterized
from flax import nnx

import jaxdist
from jaxdist import recipes
from tests import models
from tests.accelerators import worker
from tests.cli import train_test
from tests.cluster import jobs

ADAM = optax.adam(0.1)
SIDE = 256
WEIGHT = jax.ShapeDtypeStruct((SIDE, SIDE), "float32")


def squares(w, x, key):
    return jnp.tanh(x @ w) ** 2


def centred(w, x, key):
    return squares(w, x - x.mean(0), key)


def rows(count):
    return jax.ShapeDtypeStruct((count, SIDE), "float32")


def linear():
    return nnx.Linear(SIDE, 8, rngs=nnx.Rngs(0))


class ExplainTest(parameterized.TestCase):
    def test_a_model_in_any_form_is_explained_as_its_state_is(self):
        trainer = jaxdist.DataParallel(lambda m, x, key: m(x) ** 2, ADAM, replicas=2)
        x, shapes = np.ones((4, SIDE), "f"), nnx.eval_shape(linear)
        reports = [trainer.explain(model, rows(4)) for model in (linear, shapes, linear())]
        expected = trainer.explain(trainer.init(linear), x)
        self.assertEqual(reports, [expected] * 3)
        self.assertIs(reports[0].compiled, expected.compiled)  # A run need not compile it again.
        self.assertEqual(expected.flops, {"float32": 2 * (2 * 4 * SIDE * 8)})
        self.assertEqual((expected.time, expected.memory.fits), (None, None))

    def test_a_large_model_is_not_allocated(self):
        trainer = jaxdist.DataParallel(
            squares, ADAM, shard_optimizer=True, batch_view="per_replica"
        )
        before = {id(array) for array in jax.live_arrays()}
        x = jax.ShapeDtypeStruct((8, 2**20), "float32")
        report = trainer.explain(lambda: jnp.zeros((2**20, 2**10)), x)
        self.assertEmpty([a for a in jax.live_arrays() if id(a) not in before and a.size > 8])
        self.assertAlmostEqual(report.memory.state / 2**32, 1 + 2 / 8)

    def test_a_batch_without_rows_is_refused(self):
        with self.assertRaisesRegex(ValueError, "no rows"):
            jaxdist.DataParallel(squares, ADAM).explain(WEIGHT, rows(0))


class ChooseLayoutTest(parameterized.TestCase):
    def choose(self, loss_fn=squares, count=4, **options):
        return jaxdist.choose_layout(loss_fn, ADAM, WEIGHT, rows(count), replicas=4, **options)

    def test_it_shards_a_state_that_does_not_fit(self):
        choice = self.choose(capacity=3 * 4 * SIDE**2 - 1, shard_optimizer=False)
        expected = {"shard_optimizer": False, "shard_weights": True, "micro_batches": 1}
        self.assertEqual({**choice}, expected)
        self.assertRegex(str(choice), r"nothing +1 +over 786.4 kB +no\n *weights +1 .* yes")

    def test_micro_batches_are_only_for_a_loss_that_keeps_rows_apart(self):
        options = {"count": 2**14, "shard_optimizer": False, "shard_weights": False}
        whole = self.choose(**options).trials[0].memory
        self.assertGreater(self.choose(capacity=0.9 * whole, **options)["micro_batches"], 1)
        with self.assertRaisesRegex(
            ValueError, r"No layout fits: the smallest needs [\d.]+ MB more"
        ):
            self.choose(centred, capacity=0.5 * whole, **options)

    def test_a_local_strategy_keeps_its_replicas(self):
        self.assertLen(self.choose(strategy=jaxdist.LocalSGD(2)).trials, 1)

    @parameterized.parameters(0, "80GB", float("nan"))
    def test_a_bad_capacity_is_refused(self, capacity):
        with self.assertRaisesRegex(ValueError, "capacity is"):
            self.choose(capacity=capacity)


@pytest.mark.slow
class TwoProcessesTest(absltest.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        ending = jobs.launch(worker.__file__).succeeded()
        cls.reports = [ending.reports(rank) for rank in range(2)]

    def test_one_rank_explains_alone_and_gloo_is_not_asked_to_scatter(self):
        self.assertEqual(set(self.reports[0]["kinds"]), {"all_to_all", "all_reduce", "all_gather"})
        expected, _ = models.on_one_device(worker.OPTIMIZER, models.mlp(), worker.BATCHES)
        for report in self.reports:
            models.assert_close({n: np.array(x) for n, x in report["weights"].items()}, expected)

    def test_all_get_the_layout_for_the_smallest_device(self):
        self.assertEqual(self.reports[0]["choice"], self.reports[1]["choice"])
        self.assertIn("room for 1.0 MB", self.reports[1]["choice"])

    def test_a_delay_needs_no_backend_named_cpu(self):
        self.assertEqual([report["delayed"] for report in self.reports], [1 - 0.5**4] * 2)


@pytest.mark.contract
class CommandTest(absltest.TestCase):
    def test_a_resumed_run_keeps_the_micro_batches_of_its_layout(self):
        workdir = pathlib.Path(self.create_tempdir())
        self.assertEqual(train_test.run(workdir, "--steps=1", "--micro_batches=2")[0], 0)
        status, out, err = train_test.run(workdir, "--steps=2", "--layout=auto", "--shard_weights")
        self.assertEqual(status, 0, err)
        self.assertIn("shard_weights=True, micro_batches=2.", out)

    def test_attention_that_cannot_be_stored_trains_and_is_left_out_of_the_files(self):
        card = types.SimpleNamespace(
            platform="gpu", device_kind="NVIDIA A100", compute_capability=8
        )
        make, attend, used = recipes.language_model, jax.nn.dot_product_attention, []

        def like_cudnn(*args, implementation, **options):
            jax.debug.callback(lambda: used.append(implementation))
            return attend(*args, **options)

        workdir = pathlib.Path(self.create_tempdir())
        flags = ["--recipe=language_model", "--steps=2", "--depth=1", "--width=32", "--heads=2"]
        with (
            mock.patch.object(jax.nn, "dot_product_attention", like_cudnn),
            mock.patch.object(
                recipes, "language_model", lambda *a, **o: make(*a, **o | {"device": card})
            ),
        ):
            status, _, err = train_test.run(workdir, *flags)
        self.assertEqual((status, set(used)), (0, {"cudnn"}), err)
        self.assertTrue((workdir / "model").is_dir())


if __name__ == "__main__":
    absltest.main()
