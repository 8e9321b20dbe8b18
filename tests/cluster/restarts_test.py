"""A job that is killed or told to stop, and resumed, ends bit for bit as an unbroken one."""

import os
import re
import signal

from absl.testing import absltest, parameterized

import jaxdist
from tests.cluster import jobs, kills


class RestartsTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.unbroken = kills.run(seed=0, count=0).ending.succeeded().reports(0)["weights"]

    @parameterized.parameters((0, "SIGKILL", "was killed"), (1, "write error", "File too large"))
    def test_an_accident_at_a_random_moment(self, seed, accident, cause):
        outcome = kills.run(seed, count=1, kinds=[accident])
        ending = outcome.ending.succeeded()
        self.assertRegex(ending.stderr, f"restart 1 of 1, because .*{cause}")
        self.assertFalse(outcome.lost_a_checkpoint, ending)
        for rank in (0, 1):
            self.assertEqual(ending.reports(rank)["weights"], self.unbroken)

    def test_sigterm_to_one_rank_and_then_to_the_launcher_loses_no_step(self):
        folder = self.create_tempdir().full_path
        command = jobs.command(kills.RESUMABLE, folder, 1000, max_restarts=1)
        with jobs.Job(command, {"SIGNALS": "2"}) as job:
            (pid,) = job.wait_for(r"\[rank 1\] attempt 0 step 1 pid (\d+)\n")
            os.kill(int(pid), signal.SIGTERM)
            job.wait_for("attempt 1 step")
            job.process.terminate()
            ending = job.finish()
        self.assertEqual((ending.status, ending.leftovers), (143, []), ending)
        self.assertIn("because rank 1 received SIGTERM, so the job stopped at step", ending.stderr)
        saved = jaxdist.Checkpoints(folder).steps()
        self.assertLen(saved, 2)
        for rank in (0, 1):
            steps = re.findall(rf"\[rank {rank}\] attempt \d step (\d+)", ending.stdout)
            self.assertEqual(list(map(int, steps)), list(range(1, saved[-1] + 1)))
        resumed = jobs.launch(kills.RESUMABLE, folder, 1000).succeeded()
        self.assertEqual(resumed.reports(0)["weights"], self.unbroken)


if __name__ == "__main__":
    absltest.main()
