"""When something happens to one of two processes, `fit` ends at the same step on both."""

import itertools
import tempfile

import numpy as np
import pytest
from absl.testing import parameterized

import jaxdist
from tests.cluster import jobs
from tests.data import loaders
from tests.loop import worker


@pytest.mark.slow
class TwoProcessesTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        with tempfile.TemporaryDirectory() as folder:
            counter = loaders.counter()

            def alone(size, **options):
                own = counter.local_batches(loaders.Pooled(size))
                state = counter.init(loaders.no_visits())
                options |= {"epochs": 3, "checkpoints": f"{folder}/dealt", "progress": False}
                return counter.model(jaxdist.fit(counter, state, own, **options))

            alone(5, steps=11)
            ending = jobs.launch(worker.__file__, folder).succeeded()
            cls.visits = alone(3)
        cls.ranks = [ending.reports(rank) for rank in (0, 1)]

    @parameterized.parameters(
        ("values", 37, [37], r"(?s)ValueError.*batch 37: 4 rows with checksum.* on rank 1.*Seed"),
        ("jax arrays", 2, [2], r"(?s)ValueError.*batch 2: "),
        ("size", 5, [5], r"(?s)ValueError.*but 2 rows with checksum \w+ on rank 1"),
        ("short", 11, [11], r"(?s)ValueError.*batch 11: .*have ended\) on rank 1"),
        ("short and local", 10, [10], r"(?s)ValueError.*batch 10: .*have ended\) on rank 1"),
        ("loader", 21, [21], "Broken"),
        ("on_log", 3, [3], "Broken"),
        ("on_eval", 4, [4], "None"),
        ("on_step", 3, [3], "None"),
        ("time", 3, [1, 2, 3], "None"),
        ("nan", 3, [3], "FloatingPointError: The loss is nan at step 4"),
        ("own nan", 2, [2], "FloatingPointError: The loss is nan at step 3"),
        ("local nan", 8, [8], "FloatingPointError: The loss is nan at step 1"),
    )
    def test_ending(self, name, step, saved, ending):
        for rank in self.ranks:
            self.assertEqual((rank[name]["step"], rank[name]["saved"]), (step, saved))
            self.assertRegex(str(rank[name]["ending"]), ending)

    @parameterized.parameters("own_loop", "evaluate")
    def test_batches_that_differ_are_also_found_without_fit(self, name):
        for rank in self.ranks:
            self.assertRegex(rank[name], "checksum of the batches.*local_batch.* on rank 1")

    def test_the_state_is_that_before_the_fault(self):
        for rank in self.ranks:
            self.assertEqual((rank["nan"]["w"], rank["own nan"]["w"]), (0.875, 0.75))

    def test_a_signal_that_also_kills_a_loader(self):
        first, second = (rank["group signal"] for rank in self.ranks)
        self.assertEqual(first, second)
        self.assertEqual((first["ending"], first["saved"]), ("SystemExit: 143", [first["step"]]))

    def test_each_row_once_as_the_number_of_processes_changes(self):
        np.testing.assert_allclose(self.visits, 3, atol=1e-4)

    def test_checkpoints_on_another_ranks_disk_are_not_passed_over(self):
        for rank in self.ranks:
            self.assertRegex(rank["swapped"], "Rank 1 holds checkpoints up to step 2.* has none")

    def test_a_local_strategy_logs_the_loss_of_the_whole_job(self):
        self.assertEqual([rank["loss"] for rank in self.ranks], [50, 50])

    def test_uneven_rows_of_each_process_resume_inside_an_epoch(self):
        def joined(epoch):
            pairs = itertools.zip_longest(
                *(worker.own_batches(r, epoch) for r in (0, 1)), fillvalue=[]
            )
            return [rows for rows in map(np.concatenate, pairs) if rows.size]

        w = 0.0
        for rows in itertools.chain(*map(joined, range(3))):
            w += 0.5 * (rows.mean() - w)
        for rank in self.ranks:
            self.assertEqual(rank["own rows"]["saved"], [7, 12])
            self.assertAlmostEqual(rank["own rows"]["w"], w, places=4)
            self.assertAlmostEqual(
                rank["evaluated"], np.mean(np.concatenate(joined(0)) ** 2), places=3
            )
