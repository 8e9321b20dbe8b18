"""`initialize`: alone, under other launchers, and its choice of addresses and GPUs."""

import importlib.util
import os
import platform
import shutil
import socket
import sys
from unittest import mock

import jax
import pytest
from absl.testing import absltest, parameterized

import jaxdist
from jaxdist._compat import cluster as compat
from jaxdist.cluster import _join
from jaxdist.cluster.host import gpus
from tests.cluster import jobs

HELLO = jobs.SCRIPTS / "hello.py"

ALONE = """
import ctypes, resource, sys, jax, jaxdist, numpy, optax
from tests.cluster.jobs import report

for _ in range(2):
    jaxdist.initialize(cpu_devices=3, tune=sys.argv[1] == "True")
    report(devices=jax.device_count(), joined=jax.distributed.is_initialized())
libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_size_t
report(on_heap=libc.malloc(1 << 26) < libc.sbrk(0))  # Otherwise glibc maps so large a block.

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

trainer = jaxdist.DataParallel(lambda w, x, key: x * w, optax.sgd(0.1))
state, _ = trainer.step(trainer.init(0.0), numpy.ones(3))
before = resident()
blocks = [numpy.ones(1 << 26, "uint8") for _ in range(4)]
del blocks
trainer.step(state, numpy.ones(3))
report(kept=resident() - before)
"""


POLICY = """
import os, jaxdist
from tests.cluster.jobs import report

if os.environ["JAXDIST_RANK"] == "1":
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
jaxdist.initialize(tune=os.environ["JAXDIST_RANK"] != "2")
report(policy=os.sched_getscheduler(0))
"""


@pytest.mark.slow
class TuningTest(parameterized.TestCase):
    def test_changes_only_the_default_policy_and_only_if_asked(self):
        if not hasattr(os, "SCHED_BATCH") or os.sched_getscheduler(0) != os.SCHED_OTHER:
            self.skipTest("Needs Linux and its default scheduling policy.")
        script = self.create_tempfile("policy.py", POLICY).full_path
        ending = jobs.launch(script, nproc=3).succeeded()
        found = [ending.reports(rank)["policy"] for rank in range(3)]
        self.assertEqual(found, [os.SCHED_BATCH, os.SCHED_IDLE, os.SCHED_OTHER])

    @parameterized.parameters(
        (True, {}, True),
        (True, {"JAXDIST_TUNE": "0"}, False),
        (True, {"MALLOC_ARENA_MAX": "4"}, False),
    )
    def test_sets_devices_and_tunes_unless_told_not_to(self, tune, env, tuned):
        with jobs.Job([sys.executable, "-c", ALONE, tune], env) as job:
            found = job.finish().succeeded().reports()
        self.assertEqual((found["devices"], found["joined"]), (3, False))
        if platform.libc_ver()[0] == "glibc":
            self.assertEqual(found["on_heap"], tuned)
            self.assertLess(found["kept"], 1 << 26)


class AloneTest(parameterized.TestCase):
    def test_a_job_of_one_needs_no_coordinator(self):
        jaxdist.initialize(jaxdist.ClusterSpec(0, 1), cpu_devices=jax.device_count(), tune=False)
        self.assertFalse(jax.distributed.is_initialized())

    @parameterized.parameters(
        ({"cpu_devices": 3}, RuntimeError, "already started with 8 CPU device.*not 3"),
        ({"cluster": jaxdist.ClusterSpec(0, 2, "127.0.0.1:9")}, RuntimeError, "cannot join"),
        ({"local_device_ids": [1]}, RuntimeError, "other GPUs"),
        ({"local_device_ids": "0,1"}, ValueError, "GPU numbers"),
        ({"cpu_devices": 0}, ValueError, "at least 1"),
        ({"timeout": float("nan")}, ValueError, "positive number of seconds"),
        ({"cluster": 2}, TypeError, "cpu_devices="),
    )
    def test_refuses(self, arguments, kind, message):
        jax.devices()
        with self.assertRaisesRegex(kind, message):
            jaxdist.initialize(tune=False, **arguments)


@pytest.mark.slow
class OtherLaunchersTest(parameterized.TestCase):
    def assert_two_ranks_met(self, stdout):
        for rank in (0, 1):
            self.assertIn(f"rank {rank} of 2: ranks [0, 1], sum 3", stdout)

    def test_torchrun(self):
        if not importlib.util.find_spec("torch"):
            self.skipTest("PyTorch is not installed.")
        # Its store listens on every interface, so it gets a network of its own.
        with jobs.hosts(2) as (inside, _):
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
            with jobs.Job([*inside, *torchrun, "--master-addr=127.0.0.1", HELLO]) as job:
                self.assert_two_ranks_met(job.finish().succeeded().stdout)

    @parameterized.named_parameters(
        ("open_mpi", ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"]),
        ("mpich", ["mpiexec.hydra"]),
    )
    def test_mpirun(self, mpirun):
        if not shutil.which(mpirun[0]):
            self.skipTest(f"{mpirun[0]} is not installed.")
        # A script in between, as is usual, gives each rank another parent.
        rank = ["sh", "-c", '"$@"; exit', "sh", sys.executable, HELLO]
        with (
            jobs.hosts(2) as (inside, _),
            jobs.Job([*inside, *mpirun, "-n", 2, *rank]) as job,
        ):
            self.assert_two_ranks_met(job.finish().succeeded().stdout)

    def test_users_own_call_of_jax_distributed(self):
        self.assert_two_ranks_met(jobs.launch(HELLO, "bare").succeeded().stdout)

    def test_rank_0_refuses_a_port_in_use(self):
        with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
            port = str(other.getsockname()[1])
            env = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            with jobs.Job([sys.executable, HELLO], env) as job:
                ending = job.finish()
        self.assertIn(f"OSError: The coordinator cannot listen on 127.0.0.1:{port}", ending.stderr)


class PlacementTest(parameterized.TestCase):
    @parameterized.parameters(
        ({"PADDLE_TRAINER_ID": "0"}, None, [6, 7]),
        ({"PADDLE_TRAINER_ID": "0"}, 1, [1]),
        ({"PADDLE_TRAINER_ID": "0", "JAX_LOCAL_DEVICE_IDS": "2"}, None, None),
        ({"RANK": "0", "WORLD_SIZE": "1"}, None, None),
    )
    def test_paddle_chooses_the_gpus_unless_another_does(self, env, ids, expected):
        self.enter_context(mock.patch.dict(os.environ, env, FLAGS_selected_gpus="6,7"))
        self.enter_context(mock.patch.object(compat, "backend_started", return_value=False))
        select = self.enter_context(mock.patch.object(gpus, "select"))
        jaxdist.initialize(local_device_ids=ids, tune=False)
        self.assertEqual(select.call_args and select.call_args.args[0], expected)

    def test_one_process_keeps_nccl_on_loopback(self):
        self.enter_context(mock.patch.dict(os.environ, clear=True))
        self.enter_context(mock.patch.object(gpus, "uses_accelerators", return_value=True))
        jaxdist.initialize()
        self.assertRegex(os.environ["NCCL_SOCKET_IFNAME"], "^=lo0?$")

    @parameterized.named_parameters(
        ("one_each", ["a", "a", "a", "a"], [3, 2, 1, 0], [2]),
        ("two_hosts", ["a", "a", "b", "b"], [0, 1, 0, 1], [2, 3]),
        ("alone_on_its_host", ["b", "a", "b", "b"], [0, 0, 1, 2], None),
    )
    def test_rank_1_gets_its_share_of_four_gpus(self, hosts, local_ranks, expected):
        def gather(name, own):
            views = [own[0] if host == "a" else ["elsewhere"] for host in hosts]
            return [list(pair) for pair in zip(views, local_ranks, strict=True)]

        self.enter_context(mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}))
        self.enter_context(mock.patch.object(_join, "gather_before_backend", gather))
        select = self.enter_context(mock.patch.object(gpus, "select"))
        _join._share_gpus(jaxdist.ClusterSpec(1, 4, "a:1", local_ranks[1]), wanted=True)
        self.assertEqual(select.call_args and list(select.call_args.args[0]), expected)


if __name__ == "__main__":
    absltest.main()
