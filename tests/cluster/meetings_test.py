"""Barriers, gathers and comparisons, among three real processes and in one."""

import signal
import threading

import pytest
from absl.testing import absltest

from jaxdist import cluster
from tests.cluster import jobs


@pytest.mark.slow
class ThreeProcessesTest(absltest.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        ending = jobs.launch(jobs.SCRIPTS / "meetings.py", nproc=3).succeeded()
        cls.ending, cls.ranks = ending, [ending.reports(rank) for rank in range(3)]

    def common(self, key):
        self.assertEqual([rank[key] for rank in self.ranks], [self.ranks[0][key]] * 3)
        return self.ranks[0][key]

    def test_repeated_initialize_does_nothing_and_another_job_is_refused(self):
        self.assertEqual(self.common("size"), 3)
        self.assertStartsWith(self.ranks[1]["other_job"], "RuntimeError: This process is already")

    def test_child_of_a_rank_stays_out_of_the_job(self):
        self.assertEqual(self.ranks[1]["child"], "1\n")

    def test_stdout_holds_only_what_the_script_printed(self):
        for line in self.ending.stdout.splitlines():
            self.assertRegex(line, r"^\[rank \d\] REPORT ")

    def test_everything_listens_on_loopback(self):
        self.assertEqual(self.common("listening"), ["127.0.0.1"])
        self.assertRegex(self.common("nccl"), "^=lo0?$")

    def test_gather_keeps_rounds_apart_and_leaks_no_keys(self):
        expected = [[{"value": 10 * turn + rank} for rank in range(3)] for turn in range(30)]
        self.assertEqual(self.common("rounds"), expected)
        self.assertLess(self.ranks[0]["keys"], 25)

    def test_barrier_names_the_late_rank_to_all_and_can_be_reused(self):
        expected = "TimeoutError: rank 1 did not reach barrier 'late' within 2 s."
        self.assertEqual(self.common("late"), expected)
        self.assertIsNone(self.common("reused"))

    def test_difference_names_the_minority_and_the_first_keys(self):
        self.assertIsNone(self.common("same"))
        lines = self.common("different").splitlines()
        self.assertStartsWith(lines[0], "ValueError: The processes differ in the model")
        self.assertEqual(
            lines[1], "  w0: float32[4] on rank 1 and rank 2, but float32[5] on rank 0"
        )
        self.assertEqual(lines[2], "  w1: float32[4] on rank 1 and rank 2, but absent on rank 0")
        self.assertEqual(lines[-1], "  and 3 more")

    def test_busy_rank_outlasts_the_timeout(self):
        self.assertIsNone(self.common("busy"))


class OneProcessTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.caught = []
        self.handler = lambda *_: self.caught.append("SIGTERM")
        self.addCleanup(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, self.handler))

    def test_launch_collective_only_calls(self):
        self.assertEqual(cluster.launch_collective("adding", divmod, 7, 2), (3, 1))

    def test_barrier_checks_its_timeout(self):
        with self.assertRaisesRegex(ValueError, "positive number of seconds, not 0"):
            cluster.barrier("start", timeout=0)

    def test_sigterm_is_answered_inside_the_block_only(self):
        with cluster.stop_on_sigterm() as should_stop:
            self.assertFalse(should_stop(1))
            signal.raise_signal(signal.SIGTERM)
            self.assertTrue(should_stop(2))
        self.assertEmpty(self.caught)
        self.assertIs(signal.getsignal(signal.SIGTERM), self.handler)

    def test_sigterm_after_the_last_step_is_not_swallowed(self):
        with cluster.stop_on_sigterm():
            signal.raise_signal(signal.SIGTERM)
            self.assertEmpty(self.caught)
        self.assertEqual(self.caught, ["SIGTERM"])

    def test_other_threads_are_never_stopped(self):
        def train():
            with cluster.stop_on_sigterm() as should_stop:
                self.caught.append(should_stop(1))

        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
        self.assertEqual(self.caught, [False])


if __name__ == "__main__":
    absltest.main()
