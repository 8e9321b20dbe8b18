"""Every fault ends a training job, names the rank at fault alone, and leaves no process."""

import contextlib
import sys

import pytest
from absl.testing import absltest, parameterized

from jaxdist.cluster.host.network import free_port
from tests.cluster import jobs

FAULTY = jobs.SCRIPTS / "faulty.py"


@pytest.mark.slow
class FaultsTest(parameterized.TestCase):
    def assert_blames(self, ending, rank, cause):
        self.assertEqual((ending.status, ending.blamed, ending.leftovers), (1, [rank], []), ending)
        self.assertRegex(
            ending.last_line, f"^jaxdist( launch|: ending the job): rank {rank} {cause}"
        )

    @parameterized.parameters(
        ("kill", 0, "was killed by SIGKILL"),
        ("terminate", 1, "was killed by SIGTERM"),
        ("exit", 1, "exited with status 3$"),
        ("leave", 0, "exited early, without reaching"),
        ("never_start", 1, "exited early"),
        ("shape", 1, r"differed .* model/w is float32\[3, 2\].*, not float32\[2, 3\]"),
    )
    def test_sudden_fault(self, fault, rank, cause):
        self.assert_blames(jobs.launch(FAULTY, fault, rank), rank, cause)

    def test_exception_shows_its_own_traceback_and_no_echo_of_it(self):
        ending = jobs.launch(FAULTY, "raise", 1)
        self.assert_blames(ending, 1, "raised ValueError: a bad batch$")
        self.assertIn("[rank 1] Traceback", ending.stderr)
        self.assertNotIn("[rank 0] Traceback", ending.stderr)

    def test_stuck_rank_shows_where_it_is(self):
        ending = jobs.launch(FAULTY, "stall", 1, 2, nproc=3)
        self.assert_blames(ending, 1, "did not reach .* within 2 s")
        self.assertRegex(ending.stderr, r"\[rank 1\] .*time.sleep\(3600\)")

    @parameterized.parameters((1, "(did not reach|stopped)"), (0, "died or stopped responding"))
    def test_frozen_rank(self, rank, cause):
        self.assert_blames(jobs.launch(FAULTY, "freeze", rank, 2), rank, cause)

    @parameterized.parameters((1, "did not join"), (0, "did not answer"))
    def test_rank_that_never_joins(self, rank, cause):
        under_torchrun = {} if rank else {"TORCHELASTIC_USE_AGENT_STORE": "True"}
        ending = jobs.launch(FAULTY, "never_join", rank, 2, env=under_torchrun)
        self.assert_blames(ending, rank, cause)
        self.assertEqual("TORCH_DISABLE_SHARE_RDZV" in ending.stderr, bool(under_torchrun))

    def on_two_nodes(self, *args, **flags):
        flags |= {"nnodes": 2, "coordinator": f"127.0.0.1:{free_port()}"}
        with contextlib.ExitStack() as stack:
            commands = [jobs.command(FAULTY, *args, node_rank=node, **flags) for node in (0, 1)]
            nodes = [stack.enter_context(jobs.Job(command)) for command in commands]
            return [node.finish() for node in nodes]

    def test_other_node_learns_the_cause(self):
        for ending in self.on_two_nodes("kill", 3, nproc=2):
            self.assert_blames(ending, 3, "was killed by SIGKILL")

    def test_nodes_restart_together_after_one_loses_its_only_rank(self):
        first, second = self.on_two_nodes("kill", 1, nproc=1, max_restarts=1)
        self.assert_blames(first, 1, "died")
        self.assert_blames(second, 1, "was killed by SIGKILL")
        self.assertEqual(first.stdout.count("first_step_time"), 2)

    def test_under_kubeflow_all_ranks_end_and_name_the_cause(self):
        env = {"JAX_NUM_PROCESSES": "2", "JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free_port()}"}
        command = [sys.executable, FAULTY, "raise", 1]
        with (
            jobs.Job(command, env | {"JAX_PROCESS_ID": "0"}) as first,
            jobs.Job(command, env | {"JAX_PROCESS_ID": "1"}) as second,
        ):
            for job in (first, second):
                self.assert_blames(job.finish(), 1, "raised ValueError")


if __name__ == "__main__":
    absltest.main()
