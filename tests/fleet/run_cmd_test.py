"""`run_cmd`: its output, its failures, its retries, and what it leaves running."""

import contextlib
import io
import pathlib
import subprocess
import time
from unittest import mock

import psutil
import pytest
from absl.testing import absltest, parameterized

from jaxdist.fleet import run_cmd

FAILS = "echo >> attempts; echo partial; echo 'no such table' >&2; exit 7"


def attempts():
    return len(pathlib.Path("attempts").read_text())


def has_ended(pid):
    deadline = time.monotonic() + 10
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
    return True


@pytest.mark.slow
class RunCmdTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(contextlib.chdir(self.create_tempdir()))

    def test_stdout_is_returned_as_it_is_and_stderr_is_passed_on(self):
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            output = run_cmd(r"printf ' %s\r\n' {a,b}; echo careful >&2")
        self.assertEqual((output, errors.getvalue()), (" a\r\n b\r\n", "careful\n"))

    @parameterized.parameters(-1, 0)
    def test_without_a_budget_there_is_one_attempt(self, time_out):
        with self.assertRaisesRegex(
            subprocess.CalledProcessError, "(?s)status 7.*no such table$"
        ) as caught:
            run_cmd(FAILS, time_out)
        error = caught.exception
        self.assertEqual(
            (error.returncode, error.stdout, error.stderr, attempts()),
            (7, "partial\n", "no such table\n", 1),
        )

    def test_a_failure_inside_a_pipeline_counts(self):
        with self.assertRaisesRegex(subprocess.CalledProcessError, "status 3"):
            run_cmd("(exit 3) | cat")

    def test_retries_and_returns_the_last_output_alone(self):
        command = "echo >> attempts; n=$(wc -l < attempts); echo $n; ((n == 3))"
        self.assertEqual(run_cmd(command, time_out=60_000, sleep_inter=1), "3\n")

    def test_budget_and_pause_are_milliseconds(self):
        pauses = []
        clock = mock.Mock(sleep=pauses.append, monotonic=lambda: sum(pauses))
        with (
            mock.patch("jaxdist.fleet._shell.time", clock),
            self.assertRaisesRegex(subprocess.CalledProcessError, "(?s)status 7.*no such table"),
        ):
            run_cmd(FAILS, time_out=100_000, sleep_inter=40_000)
        self.assertEqual((pauses, attempts()), ([40, 40, 20], 3))

    def test_an_attempt_that_is_cut_short_does_not_hide_the_failure_before_it(self):
        with self.assertRaisesRegex(subprocess.CalledProcessError, "status 7"):
            run_cmd(f"[ -e attempts ] && sleep 30; {FAILS}", time_out=1000)

    def test_the_end_of_the_budget_kills_children_orphans_and_those_that_left_the_group(self):
        sleeper = "sleep 30 & echo $! >> pids"
        command = f"echo $$ > pids; {sleeper}; ({sleeper}); set -m; {sleeper}; echo stuck >&2; wait"
        with self.assertRaisesRegex(TimeoutError, "(?s)within 1 s, and was killed.*stuck$"):
            run_cmd(command, time_out=1000)
        pids = pathlib.Path("pids").read_text().split()
        self.assertEqual([has_ended(int(pid)) for pid in pids], [True] * 4)

    def test_a_daemon_that_it_starts_neither_blocks_it_nor_dies(self):
        daemon = psutil.Process(int(run_cmd("sleep 30 > /dev/null & echo $!", time_out=20_000)))
        self.addCleanup(daemon.kill)
        self.assertNotEqual(daemon.status(), psutil.STATUS_ZOMBIE)


if __name__ == "__main__":
    absltest.main()
