"""The global metrics and the `rank0` methods, alone and over two real workers."""

import contextlib
import io
import os

import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from jaxdist.fleet import FleetUtil
from tests.fleet import worker, workers
from tests.losses.ranking_test import exact_auc, exact_bucket_error


def expected_metrics(scores, labels):
    scope = worker.counters(scores, labels)
    return [
        exact_auc(scores, labels),
        exact_bucket_error(scope["_generated_var_2"][0], scope["_generated_var_3"][0]),
        np.abs(scores - labels).mean(),
        np.sqrt(np.square(scores - labels).mean()),
        labels.mean(),
        scores.mean(),
        labels.mean() / scores.mean(),
        3 * scores.mean(),
        len(scores),
    ]


def printed(method, *args, **kwargs):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        method(*args, **kwargs)
    return text.getvalue()


class OneWorkerTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        workers.isolate(self)

    @parameterized.parameters(range(2))
    def test_metrics(self, seed):
        rng = np.random.default_rng(seed)
        scores = rng.integers(40, 46, 2000) / 64
        labels = rng.random(2000) < scores - 0.1
        scope, expected = worker.counters(scores, labels), expected_metrics(scores, labels)
        self.assertGreater(expected[1], 0)
        np.testing.assert_allclose(FleetUtil().get_global_metrics(scope), expected, rtol=1e-12)
        self.assertAlmostEqual(FleetUtil().get_global_auc(scope), expected[0], places=12)

    def test_counts_beyond_32_bits_stay_exact(self):
        scope = worker.counters(*worker.clicks(0)) | {"total": np.array([2**40 + 1])}
        self.assertEqual(repr(FleetUtil().get_global_metrics(scope)[-1]), str(2**40 + 1))

    def test_no_rows(self):
        scope = worker.counters(np.zeros(0), np.zeros(0, bool))
        self.assertEqual(FleetUtil().get_global_metrics(scope), [0.5] + [0] * 8)

    def test_missing_variable(self):
        scope = worker.counters(*worker.clicks(0))
        self.assertIsNone(FleetUtil().get_global_auc(scope, stat_neg="other"))
        self.assertEqual(FleetUtil().get_global_metrics(scope, q_name="other"), [None] * 9)

    @parameterized.parameters(
        ("_generated_var_2", (2, 32), "one row of bins"),
        ("_generated_var_3", (1, 32), "one row of bins"),
        ("total", (2,), "one number"),
    )
    def test_bad_shape(self, name, shape, message):
        scope = worker.counters(*worker.clicks(0)) | {name: np.ones(shape)}
        with self.assertRaisesRegex(ValueError, f"'{name}' has shape .* must be {message}"):
            FleetUtil().get_global_metrics(scope)

    def test_a_worker_that_has_not_joined_gives_no_figure_of_its_own_rows(self):
        os.environ.update(workers.paddle_worker(0, 2))
        with self.assertRaisesRegex(RuntimeError, r"one of 2 workers.*fleet\.init"):
            FleetUtil().get_global_auc(worker.counters(*worker.clicks(0)))

    def test_printed_metrics(self):
        scope = worker.counters(np.array([0.25, 0.75]), np.array([False, True]))
        self.assertEqual(
            printed(FleetUtil().print_global_metrics, scope, print_prefix="pass 3"),
            "pass 3 global auc=1 bucket_error=0 mae=0.25 rmse=0.25 actual_ctr=0.5 "
            "predicted_ctr=0.5 copc=1 mean_q=1.5 total=2\n",
        )

    def test_set_zero(self):
        scope = {"pos": jnp.ones((1, 4)), "sqrerr": [2.5], "kept": 1}
        FleetUtil().set_zero("pos", scope)
        FleetUtil().set_zero("sqrerr", scope, None, param_type="float32")
        np.testing.assert_array_equal(scope["pos"], np.zeros((1, 4), np.int64), strict=True)
        np.testing.assert_array_equal(scope["sqrerr"], np.zeros(1, np.float32), strict=True)
        self.assertEqual(scope["kept"], 1)
        with self.assertRaisesRegex(KeyError, "no variable 'neg'"):
            FleetUtil().set_zero("neg", scope)

    def test_only_worker_zero_speaks(self):
        util, said = FleetUtil(), []
        with self.assertLogs("jaxdist", "INFO") as logs:
            for rank in range(2):
                os.environ.update(workers.paddle_worker(rank, 2))
                said.append(printed(util.rank0_print, f"from {rank}"))
                util.rank0_info(f"100%s from {rank}")
                util.rank0_error(f"from {rank}")
        self.assertEqual(said, ["from 0\n", ""])
        self.assertEqual(logs.output, ["INFO:jaxdist:100%s from 0", "ERROR:jaxdist:from 0"])


@pytest.mark.slow
class TwoWorkersTest(absltest.TestCase):
    def test_workers_meet_join_and_add_their_counts(self):
        folder = self.create_tempdir()
        endings = workers.run_two("meet", folder.full_path)
        expected = expected_metrics(
            *map(np.concatenate, zip(*map(worker.clicks, range(2)), strict=True))
        )
        for rank, ending in enumerate(endings):
            reports = ending.reports()
            np.testing.assert_allclose(reports["metrics"], expected, rtol=1e-12)
            self.assertIsNone(reports["absent_on_one"])
            self.assertIn("shape (1, 128) on rank 1", reports["unequal_bins"])
            self.assertIn(f"already rank {rank} of 2", reports["other_place"])
            self.assertEqual(f"day 1 global auc={expected[0]:.6g}\n" in ending.stdout, rank == 0)
        markers = [f"ready.{epoch}.{rank}.done" for epoch in range(2) for rank in range(2)]
        self.assertCountEqual(os.listdir(folder), markers)


if __name__ == "__main__":
    absltest.main()
