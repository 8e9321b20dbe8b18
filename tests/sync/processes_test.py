"""Delayed syncs and sharded replicas between two real processes."""

import pathlib
import tempfile

import numpy as np
import pytest
from absl.testing import absltest, parameterized

from tests import models
from tests.cluster import jobs
from tests.sync import worker

pytestmark = pytest.mark.slow


class ResultsTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.folder = pathlib.Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        cls.ending = jobs.launch(worker.__file__, "results", cls.folder).succeeded()

    @parameterized.parameters(*worker.CASES)
    def test_equals_whole_replicas_in_one_process(self, case):
        strategy, is_sharded = worker.CASES[case]
        trainer = worker.make_trainer(strategy, replicas=2 if is_sharded else 4)
        expected = worker.finish(trainer, trainer.init(worker.weights()))
        for rank in range(2):
            with np.load(self.folder / f"{case}_{rank}.npz") as found:
                # A last-bit difference can flip the rounding to 8 bits.
                tolerance = 2e-3 if strategy.wire_dtype else 1e-5
                models.assert_close({name: found[name] for name in expected}, expected, tolerance)
            shard = self.ending.reports(rank)[case]["shard"]
            self.assertEqual(np.prod(shard), 66 * 127 // (2 if is_sharded else 1))

    def test_steps_go_on_while_the_peer_has_not_sent(self):
        with np.load(self.folder / "four_replicas_0.npz") as found:
            expected = {"ranks": [0, 1], "loss": float(found["loss"])}
        self.assertEqual([self.ending.reports(rank)["late"] for rank in range(2)], [expected] * 2)

    def test_loopback_gets_all_reduce_and_is_all_that_listens(self):
        for rank in range(2):
            self.assertEqual(self.ending.reports(rank)["choice"], "GradAllReduce()")
            self.assertEqual(self.ending.reports(rank)["listening"], ["127.0.0.1"])


class FaultsTest(parameterized.TestCase):
    @parameterized.parameters(("killed", "SIGKILL"), ("stuck", "did not reach"))
    def test_a_fault_during_a_sync_ends_the_job(self, kind, cause):
        ending = jobs.launch(worker.__file__, "fault", kind)
        self.assertEqual((ending.status, ending.blamed, ending.leftovers), (1, [1], []), ending)
        self.assertIn(cause, ending.last_line)


if __name__ == "__main__":
    absltest.main()
