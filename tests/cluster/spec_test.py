"""Reading each launcher's environment. No host that is named here is contacted."""

from unittest import mock

from absl.testing import absltest, parameterized

from jaxdist import ClusterSpec


def read(text):
    return ClusterSpec.from_environment(dict(pair.split("=", 1) for pair in text.split()))


TORCH = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 MASTER_ADDR=node0 MASTER_PORT=29500"
PADDLE = "PADDLE_TRAINER_ID=1 PADDLE_TRAINERS_NUM=2"
MPI = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1"
MPICH = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"
JAX_JOB = "PROCESS_ID=1 NUM_PROCESSES=2"
KUBEFLOW = "JAX_PROCESS_ID=1 JAX_NUM_PROCESSES=2"
PORT = "JAX_COORDINATOR_PORT=9"
PTY = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=n[1-2] SLURM_PTY_PORT=4000"
SLURM = "SLURM_PROCID=2 SLURM_NTASKS=16 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=0 SLURM_JOB_ID=77"


class EnvironmentTest(parameterized.TestCase):
    @parameterized.parameters(
        (TORCH, (5, 8, "node0:29500", 1)),
        (f"{TORCH} MASTER_ADDR=fd00::1", (5, 8, "[fd00::1]:29500", 1)),
        (f"{TORCH} LOCAL_WORLD_SIZE=8", (5, 8, "127.0.0.1:29500", 1)),
        (f"{TORCH} TORCHELASTIC_USE_AGENT_STORE=True", (5, 8, "node0:19500", 1)),
        (f"{TORCH} TORCHELASTIC_USE_AGENT_STORE=True MASTER_PORT=12345", (5, 8, "node0:22345", 1)),
        (f"{TORCH} JAX_COORDINATOR_ADDRESS=other:7", (5, 8, "other:7", 1)),
        ("RANK=0 WORLD_SIZE=1", (0, 1)),
        (
            f"{PADDLE} PADDLE_TRAINER_ENDPOINTS=a:6170,b:6171 PADDLE_LOCAL_RANK=0",
            (1, 2, "a:6170", 0),
        ),
        (f"{PADDLE} PADDLE_TRAINER_ENDPOINTS=a:6170,a:6171,", (1, 2, "127.0.0.1:6170")),
        (f"{PADDLE} PADDLE_MASTER=a:9 PADDLE_RANK_IN_NODE=1", (1, 2, "a:9", 1)),
        ("PADDLE_TRAINER_ID=2 PADDLE_TRAINER_ENDPOINTS=a:1,b:1,c:1", (2, 3, "a:1")),
        (f"{MPI} JAX_COORDINATOR_ADDRESS=a:9", (3, 4, "a:9", 1)),
        (f"{MPI} MASTER_ADDR=a MASTER_PORT=9", (3, 4, "a:9", 1)),
        (f"{MPI} OMPI_COMM_WORLD_LOCAL_SIZE=4 MASTER_PORT=9", (3, 4, "127.0.0.1:9", 1)),
        (
            f"{MPI} OMPI_MCA_orte_hnp_uri=15.0;tcp://10.0.0.1,10.1.0.1:3 {PORT}",
            (3, 4, "10.0.0.1:9", 1),
        ),
        (f"{MPI} OMPI_MCA_orte_hnp_uri=15.0;tcp6://[fd00::1]:3 {PORT}", (3, 4, "[fd00::1]:9", 1)),
        (f"{MPICH} JAX_COORDINATOR_ADDRESS=a:9", (3, 4, "a:9", 1)),
        (f"{MPICH} MASTER_ADDR=a MASTER_PORT=9", (3, 4, "a:9", 1)),
        (f"{MPICH} MPI_LOCALNRANKS=4 {PORT}", (3, 4, "127.0.0.1:9", 1)),
        (f"{KUBEFLOW} JAX_COORDINATOR_ADDRESS=a:9", (1, 2, "a:9")),
        (f"{KUBEFLOW} JAX_COORDINATOR_ADDRESS=a {PORT}", (1, 2, "a:9")),
        (f"{JAX_JOB} COORDINATOR_ADDRESS=a COORDINATOR_PORT=6666", (1, 2, "a:6666")),
        (f"{JAX_JOB} COORDINATOR_ADDRESS=a:7", (1, 2, "a:7")),
        (f"{TORCH} {PORT}", (5, 8, "node0:9", 1)),
        (f"{TORCH} LOCAL_WORLD_SIZE=8 JAX_COORDINATOR_ADDRESS=a:7", (5, 8, "127.0.0.1:7", 1)),
        (f"{SLURM} SLURM_STEP_NODELIST=n[1-2] MASTER_PORT=8 {PORT}", (2, 4, "n1:9", 0)),
        (f"{PTY} SLURM_PROCID=1 {PORT}", (1, 4, "n1:9")),
        # The innermost launcher counts.
        (f"{PTY} {MPICH} {PORT}", (3, 4, "n1:9", 1)),
        (
            f"{SLURM} SLURM_STEP_NODELIST=n2 SLURM_JOB_NODELIST=n[1-2] {MPICH} {PORT}",
            (3, 4, "n1:9", 1),
        ),
        (f"{SLURM} SLURM_STEP_NODELIST=n1 PMI_RANK=3 PMI_SIZE=8 {PORT}", (3, 8, "127.0.0.1:9")),
        (f"{SLURM} SLURM_STEP_NODELIST=n[1-2] PMI_RANK=2 PMI_SIZE=4 {PORT}", (2, 4, "n1:9", 0)),
        (f"{SLURM} SLURM_STEP_NODELIST=n[1-2] {TORCH}", (5, 8, "node0:29500", 1)),
        (f"{SLURM} SLURM_STEP_NODELIST=n[1-2] {MPI} MASTER_ADDR=a MASTER_PORT=9", (3, 4, "a:9", 1)),
        (f"{TORCH} JAXDIST_RANK=1 JAXDIST_SIZE=2 JAXDIST_COORDINATOR=a:9", (1, 2, "a:9")),
    )
    def test_reads(self, environment, fields):
        self.assertEqual(read(environment), ClusterSpec(*fields))

    @parameterized.parameters(
        ("node[001-004,007],gpu1", "node001"),
        ("gpu1,node[001-004]", "gpu1"),
        ("node[9,11]", "node9"),
        ("rack[1-2]n[07,09].lan", "rack1n07.lan"),
        ("a-1,a-2", "a-1"),
        ("node7", "127.0.0.1"),
    )
    def test_slurm_coordinator_is_on_the_first_node(self, nodes, host):
        spec = read(f"{SLURM} SLURM_STEP_NODELIST={nodes} MASTER_PORT=9")
        self.assertEqual(spec, ClusterSpec(2, 4, f"{host}:9", 0))

    def test_ranks_of_a_slurm_step_share_a_port_and_other_steps_do_not(self):
        def port(extra):
            return int(read(f"{SLURM} SLURM_STEP_NODELIST=n[1-2] {extra}").coordinator[3:])

        self.assertEqual(port("SLURM_PROCID=0"), port("SLURM_PROCID=3"))
        ports = {port(f"SLURM_JOB_ID={j} SLURM_STEP_ID={s}") for j in (7, 8) for s in (0, 1)}
        self.assertLen(ports, 4)
        self.assertTrue(all(1024 < port < 32768 for port in ports))

    @parameterized.parameters(
        "",
        "RANK=3",
        "RANK= WORLD_SIZE=",
        "SLURM_PROCID=0 SLURM_NTASKS=8",
        PTY,
        f"{PTY} PMI_RANK=0 PMI_SIZE=4",
        "PMIX_RANK=0",
    )
    def test_no_launcher(self, environment):
        self.assertIsNone(read(environment))

    @parameterized.named_parameters(
        ("typed_into_the_shell", ["python train.py", "bash -l"], None),
        ("shell_in_a_container", ["python train.py", "bash", "apptainer shell image"], None),
        ("srun_typed_into_the_shell", ["python train.py"], 4),
        ("through_a_script", ["python train.py", "bash run.sh"], 4),
    )
    def test_task_0_with_a_terminal(self, up_to_the_task, size):
        own, *parents = (
            mock.Mock(pid=pid, cmdline=command.split)
            for pid, command in enumerate([*up_to_the_task, "slurmstepd"], 1)
        )
        own.parents = lambda: parents
        with mock.patch("psutil.Process", return_value=own):
            spec = read(f"{PTY} SLURM_TASK_PID={len(up_to_the_task)}")
        self.assertEqual(spec and spec.size, size)

    def test_two_mpich_jobs_on_one_host_take_different_ports(self):
        def coordinator(*ancestors):
            parents = [mock.Mock(pid=pid, environ=env.split) for pid, env in ancestors]
            with mock.patch("psutil.Process", return_value=mock.Mock(parents=lambda: parents)):
                return read(f"{MPICH} MPI_LOCALNRANKS=4").coordinator

        self.assertEqual(coordinator((10, "")), coordinator((11, "PMI_RANK"), (10, "")))
        self.assertNotEqual(coordinator((10, "")), coordinator((20, "")))

    @parameterized.parameters(
        ("RANK=0 WORLD_SIZE=2 MASTER_PORT=1", "torchrun.*MASTER_ADDR is not set"),
        (f"{TORCH} RANK=one", "RANK is 'one'"),
        (f"{TORCH} RANK=8", "rank is 8.*from 0 to 7"),
        (PADDLE, "PADDLE_TRAINER_ENDPOINTS is not set"),
        (f"{PADDLE} PADDLE_TRAINER_ENDPOINTS=a:1", "is 2, but .* lists 1"),
        (MPI, "-x JAX_COORDINATOR_ADDRESS=HOST:PORT"),
        (MPICH, "-genv JAX_COORDINATOR_ADDRESS=HOST:PORT"),
        (KUBEFLOW, "JAX_COORDINATOR_ADDRESS is not set"),
        (f"{JAX_JOB} COORDINATOR_ADDRESS=a", "COORDINATOR_PORT is not set"),
        ("PMIX_RANK=2", "PMIX_RANK=2 .* each would train alone"),
    )
    def test_broken_environment_is_named(self, environment, message):
        with self.assertRaisesRegex(ValueError, message):
            read(environment)


class SpecTest(parameterized.TestCase):
    @parameterized.parameters(
        ((-1, 2, "a:1"), ValueError, "rank is -1"),
        ((0, 0), ValueError, "size must be at least 1"),
        ((0, 2), ValueError, "needs a coordinator"),
        ((0, 2, "a"), ValueError, "not HOST:PORT"),
        ((0, 2, "a:0"), ValueError, "not HOST:PORT"),
        ((0, 2, "http://a:1"), ValueError, "not HOST:PORT"),
        ((0, 2, "a:1", 2), ValueError, "local_rank is 2"),
        (("0", 2, "a:1"), TypeError, "rank must be an int"),
    )
    def test_refuses(self, fields, kind, message):
        with self.assertRaisesRegex(kind, message):
            ClusterSpec(*fields)


if __name__ == "__main__":
    absltest.main()
