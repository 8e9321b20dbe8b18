"""`jaxdist launch` on scripts that need no JAX, and so start at once."""

import os
import signal
import socket
import subprocess
import textwrap
import time

import pytest
from absl.testing import absltest, parameterized

from jaxdist.cluster.host.network import free_port
from tests.cluster import jobs

PRELUDE = """
import os, signal, subprocess, sys, time
from tests.cluster.jobs import report
rank = int(os.environ["JAXDIST_RANK"])
"""


@pytest.mark.slow
class LauncherTest(parameterized.TestCase):
    def script(self, source):
        return self.create_tempfile("script.py", PRELUDE + textwrap.dedent(source)).full_path

    def test_ranks_get_their_place_and_the_scripts_own_arguments(self):
        script = self.script("""
            import jaxdist
            report(spec=repr(jaxdist.ClusterSpec.from_environment()), args=sys.argv[1:])
            report(timeout=os.environ["JAXDIST_TIMEOUT"], interface=os.environ["JAXDIST_INTERFACE"])
        """)
        args = ["--nproc=9", "-m", "a b; $c", "--", "--help", "--flagfile=none"]
        interface = socket.if_nameindex()[0][1]
        ending = jobs.launch(
            script,
            *args,
            nnodes=3,
            node_rank=2,
            coordinator="127.0.0.1:9",
            timeout=7,
            interface=interface,
        ).succeeded()
        expected = "rank=5, size=6, coordinator='127.0.0.1:9', local_rank=1"
        self.assertIn(expected, ending.reports(5).pop("spec"))
        self.assertEqual(ending.reports(4)["args"], args)
        self.assertEqual(ending.reports(4)["timeout"], "7.0")
        self.assertEqual(ending.reports(4)["interface"], interface)

    def test_runs_a_module_and_itself_imports_no_jax(self):
        argv = jobs.command("-m", "jaxdist", "--version")
        with jobs.Job([argv[0], "-X", "importtime", *argv[1:]]) as job:
            ending = job.finish().succeeded()
        self.assertRegex(ending.stdout, r"\[rank 1\] jaxdist \d")
        self.assertNotRegex(ending.stderr, r"(?m)\| +(jax|numpy)$")

    def test_output_is_tagged_in_whole_lines(self):
        script = self.script(r"""
            for i in range(300):
                os.write(1, b"%d" % rank * 3000)
                os.write(1, b"%d\n" % rank)
            os.write(2, b"\r10%\r20%\nwindows\r\n\n\xff no end")
        """)
        ending = jobs.launch(script).succeeded()
        expected = [f"[rank {rank}] " + str(rank) * 3001 for rank in (0, 1) for _ in range(300)]
        self.assertEqual(sorted(ending.stdout.splitlines()), expected)
        errors = [line[9:] for line in ending.stderr.splitlines() if line.startswith("[rank 1] ")]
        self.assertEqual(errors, ["10%", "20%", "windows", "", "\ufffd no end"])

    @parameterized.parameters(True, False)
    def test_slow_reader_gets_all_output_though_a_daemon_holds_the_pipe(self, blocking):
        done = self.create_tempdir().full_path
        script = self.script("""
            subprocess.Popen(["cat"], stdin=open(sys.argv[2]), process_group=0)
            print("".join(f"{i} {'x' * 20}\\n" for i in range(1500)), "FINAL")
            open(f"{sys.argv[1]}/{rank}", "w").close()
        """)
        os.mkfifo(fifo := self.create_tempdir().full_path + "/fifo")
        self.addCleanup(os.close, os.open(fifo, os.O_RDWR))  # Closing it ends the daemons.
        reader, writer = os.pipe()
        os.set_blocking(writer, blocking)
        command, env = jobs.command(script, done, fifo), os.environ | {"PYTHONPATH": str(jobs.ROOT)}
        with subprocess.Popen(command, stdout=writer, env=env) as job, open(reader) as output:
            os.close(writer)
            while len(os.listdir(done)) < 2 and job.poll() is None:
                time.sleep(0.01)
            with self.assertRaises(subprocess.TimeoutExpired):
                job.wait(1)
            lines = output.read().splitlines()
        self.assertEqual((job.returncode, len(lines)), (0, 3002))
        self.assertContainsSubset(["[rank 0]  FINAL", "[rank 1]  FINAL"], lines)

    def test_output_lost_to_a_full_disk_is_a_failure(self):
        if not os.path.exists("/dev/full"):
            self.skipTest("Needs /dev/full.")
        command = jobs.command(self.script("print('result')"))
        with jobs.Job(["sh", "-c", '"$@" > /dev/full', "sh", *command]) as job:
            ending = job.finish()
        self.assertEqual(ending.status, 1)
        self.assertIn("output was lost: No space left", ending.last_line)

    def test_one_node_stays_on_loopback_whatever_its_name(self):
        script = self.script("report(at=os.environ['JAXDIST_COORDINATOR'])")
        port = free_port()
        ending = jobs.launch(script, coordinator=f"node0.invalid:{port}").succeeded()
        self.assertEqual(ending.reports()["at"], f"127.0.0.1:{port}")

    @parameterized.parameters((143, "requeue 7\n"), (1, ""), (0, ""))
    def test_slurm_script_of_the_docs_requeues_after_sigterm_alone(self, status, expected):
        page = (jobs.ROOT / "docs" / "clusters.md").read_text()
        script = page[page.index("#!/bin/bash") :].split("```")[0]
        # Where srun ends the other ranks after a failure, it returns their status of 143.
        slurm = f"""
            SLURM_JOB_ID=7
            srun() {{ [[ {status} = 0 || $* = *--kill-on-bad-exit=0* ]] || return 143
                      return {status}; }}
            scontrol() {{ echo "$@"; }}
        """
        ending = subprocess.run(["bash", "-c", slurm + script], capture_output=True, text=True)
        self.assertEqual((ending.returncode, ending.stdout), (status, expected))

    def test_gpus_are_disjoint(self):
        script = self.script("report(gpus=os.environ['CUDA_VISIBLE_DEVICES'])")
        ending = jobs.launch(script, env={"CUDA_VISIBLE_DEVICES": "7,GPU-a,2,3,4"}).succeeded()
        self.assertEqual([ending.reports(rank)["gpus"] for rank in (0, 1)], ["7,GPU-a", "2,3"])
        ending = jobs.launch(script, env={"CUDA_VISIBLE_DEVICES": "0", "JAX_PLATFORMS": "cuda"})
        self.assertEqual(ending.status, 2)
        self.assertIn("2 processes cannot share this host's 1 GPU", ending.last_line)

    def test_cores_are_disjoint_unless_turned_off(self):
        if not hasattr(os, "sched_getaffinity") or len(own := os.sched_getaffinity(0)) < 2:
            self.skipTest("Needs Linux and two cores.")
        script = self.script("report(cores=list(os.sched_getaffinity(0)))")
        ending = jobs.launch(script).succeeded()
        first, second = (set(ending.reports(rank)["cores"]) for rank in (0, 1))
        self.assertEqual((len(first), len(second)), (len(own) // 2,) * 2)
        self.assertEmpty(first & second)
        self.assertContainsSubset(first | second, own)
        self.assertEqual(set(jobs.launch(script, tune="false").reports(1)["cores"]), own)

    def test_failure_ends_even_stubborn_workers_and_their_children(self):
        marker = self.create_tempdir().full_path + "/ready"
        script = self.script("""
            if rank == 0:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                child = subprocess.Popen(["sleep", "600"])
                open(sys.argv[1], "w").close()
                child.wait()
            while not os.path.exists(sys.argv[1]):
                time.sleep(0.01)
            raise KeyError("label")
        """)
        ending = jobs.launch(script, marker)
        expected = """jaxdist launch: rank 1 exited with status 1 after "KeyError: 'label'\""""
        self.assertEqual((ending.status, ending.last_line, ending.leftovers), (1, expected, []))

    @parameterized.parameters((2, 0), (1, 1))
    def test_restarts(self, max_restarts, status):
        script = self.script("""
            print("attempt", os.environ["JAXDIST_RESTART"])
            sys.exit(4 if rank == 1 and os.environ["JAXDIST_RESTART"] != "2" else 0)
        """)
        ending = jobs.launch(script, max_restarts=max_restarts)
        self.assertEqual(ending.status, status)
        self.assertEqual(ending.stdout.count("[rank 1] attempt"), max_restarts + 1)
        self.assertIn(f"restart 1 of {max_restarts}, because rank 1 exited", ending.stderr)
        self.assertEqual(ending.blamed, [1])

    def test_killed_launcher_leaves_nothing(self):
        folder = self.create_tempdir().full_path
        script = self.script("""
            subprocess.Popen(["sleep", "600"])
            print("ready")
            os.kill(os.getpid(), signal.SIGSTOP) if rank else time.sleep(600)
        """)
        with jobs.Job(jobs.command(script), env={"TMPDIR": folder}) as job:
            job.wait_for("ready", 2)
            job.process.kill()
            self.assertEmpty(job.finish().leftovers)
        self.assertEmpty(os.listdir(folder))

    @parameterized.parameters(signal.SIGTERM, signal.SIGINT)
    def test_signals_are_forwarded_and_start_no_restart(self, number):
        script = self.script("""
            def leave(number, _):
                print("saved on", number)
                sys.exit(128 + number)

            signal.signal(signal.SIGUSR1, lambda *_: print("noted"))
            signal.signal(signal.SIGTERM, leave)
            signal.signal(signal.SIGINT, leave)
            print("ready")
            while True:
                time.sleep(0.01)
        """)
        with jobs.Job(jobs.command(script, max_restarts=3)) as job:
            job.wait_for("ready", 2)
            job.process.send_signal(signal.SIGUSR1)
            job.wait_for("noted", 2)
            job.process.send_signal(number)
            ending = job.finish()
        self.assertEqual(ending.stdout.count(f"saved on {number}"), 2)
        self.assertEqual((ending.status, ending.leftovers), (128 + number, []))
        self.assertEqual(ending.stderr, f"jaxdist launch: ended by {number.name}\n")

    @parameterized.parameters((0.2, 1), (600, 2))
    def test_workers_are_killed_after_the_grace_or_a_second_signal(self, grace, signals):
        script = self.script("""
            signal.signal(signal.SIGTERM, lambda *_: print("ignored"))
            print("ready")
            time.sleep(600)
        """)
        with jobs.Job(jobs.command(script, grace=grace)) as job:
            job.wait_for("ready", 2)
            job.process.terminate()
            if signals == 2:
                job.wait_for("ignored", 2)
                job.process.terminate()
            ending = job.finish()
        self.assertEqual((ending.status, ending.leftovers), (143, []))
        self.assertIn("have been killed", ending.last_line)

    def test_port_in_use(self):
        # With SO_REUSEPORT, as another job's coordinator would hold it.
        with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
            address = f"127.0.0.1:{other.getsockname()[1]}"
            ending = jobs.launch(self.script("print('started')"), coordinator=address)
        self.assertEqual((ending.status, ending.stdout), (2, ""))
        self.assertIn(f"cannot listen on {address}: Address already in use", ending.last_line)

    @parameterized.parameters(
        ([], {}, "Name a script or a module"),
        (["-m"], {}, "Name a script or a module"),
        (["missing.py"], {}, "no script 'missing.py'"),
        (["python3", "train.py"], {}, "Leave out `python`"),
        (["-m", "not_a_module.train"], {}, "no module 'not_a_module.train'"),
        ([__file__], {"nproc": 0}, "--nproc must be at least 1"),
        ([__file__], {"nproc": "two"}, "--nproc=two"),
        ([__file__], {"nnodes": 2}, "needs --coordinator"),
        ([__file__], {"node_rank": 1}, "--node_rank is 1"),
        ([__file__], {"coordinator": "29400"}, "not HOST:PORT"),
        ([__file__], {"interface": "nothing0"}, "no interface 'nothing0'"),
        ([__file__], {"timeout": -1}, "positive number of seconds"),
    )
    def test_bad_usage_is_one_message(self, args, flags, message):
        ending = jobs.launch(*args, **flags)
        self.assertEqual(ending.status, 2)
        self.assertIn(message, ending.last_line)
        self.assertLen(ending.stderr.splitlines(), 1)


if __name__ == "__main__":
    absltest.main()
