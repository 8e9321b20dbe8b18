"""Runs scripts as real jobs, under `jaxdist launch` or any other command, and collects the end."""

import contextlib
import dataclasses
import json
import os
import pathlib
import re
import signal
import subprocess
import sys
import tempfile
import time
import unittest
import uuid

import psutil

ROOT = pathlib.Path(__file__).parents[2]
SCRIPTS = ROOT / "tests" / "cluster" / "scripts"
PATIENCE = 180  # Seconds. Only a hang should reach this, however loaded the machine is.
_MARK = "TEST_JOB_MARK"
_LAUNCHERS_VARIABLES = re.compile(
    r"(JAXDIST|SLURM|OMPI|PMIX?|PADDLE|MASTER|NCCL)_.*|RANK|WORLD_SIZE"
)


def command(*args, nproc=2, **flags):
    """Returns the launcher's command line. `flags` are its own, and `args` the script's."""
    own = [f"--{name}={value}" for name, value in {"nproc": nproc, **flags}.items()]
    return [sys.executable, "-m", "jaxdist", "launch", *own, *map(str, args)]


def launch(*args, env=None, patience=PATIENCE, **flags):
    """Runs a script under the launcher, and returns its `Ending`."""
    with Job(command(*args, **flags), env=env) as job:
        return job.finish(patience)


def report(**values):
    """For scripts: prints values that `Ending.reports` returns, in one write."""
    sys.stdout.write(f"REPORT {json.dumps(values)}\n")
    sys.stdout.flush()


def listening_addresses():
    """For scripts: returns the IP addresses on which this process listens."""
    name = "net_connections" if psutil.version_info >= (6,) else "connections"
    sockets = getattr(psutil.Process(), name)("tcp")
    return sorted({s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"})


@dataclasses.dataclass(frozen=True)
class Ending:
    status: int
    stdout: str
    stderr: str
    time: float  # `time.time()` when the command exited.
    leftovers: list[int]  # Processes of the job that outlived it.

    def __str__(self):
        return f"status {self.status}\n--- stdout\n{self.stdout}--- stderr\n{self.stderr}"

    @property
    def last_line(self):
        return self.stderr.rstrip().rpartition("\n")[2]

    @property
    def blamed(self):
        """The ranks that the last line names."""
        return sorted({int(rank) for rank in re.findall(r"rank (\d+)", self.last_line)})

    def reports(self, rank=None):
        """Returns all that `report` printed, merged; on one rank, if the launcher tagged it."""
        tag = "" if rank is None else rf"\[rank {rank}\] "
        texts = re.findall(rf"{tag}REPORT (.*)", self.stdout)
        return {key: value for text in texts for key, value in json.loads(text).items()}

    def succeeded(self):
        if self.status or self.leftovers:
            raise AssertionError(f"Left running: {self.leftovers}; {self}")
        return self


@contextlib.contextmanager
def hosts(count):
    """Yields command prefixes for linked network namespaces, at 10.77.0.1, 10.77.0.2 and so on.

    The link is named `wire` on each. Skips the test where namespaces cannot be made.
    """

    def enter(holder):
        return ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]

    with contextlib.ExitStack() as stack:

        def hold(*prefix):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            argv = [*prefix, "--net", "sh", "-c", "echo; exec cat"]
            holder = stack.enter_context(subprocess.Popen(argv, text=True, **pipes))
            if not holder.stdout.readline():
                raise OSError(holder.stderr.read())
            return holder

        def ip(holder, words):
            done = subprocess.run([*enter(holder), "ip", *words.split()], capture_output=True)
            if done.returncode:
                raise OSError(done.stderr.decode())

        try:
            switch = hold("unshare", "--user", "--map-root-user")
            ip(switch, "link add switch up type bridge")
            holders = [hold(*enter(switch), "unshare") for _ in range(count)]
            for number, holder in enumerate(holders, 1):
                ip(switch, f"link add port{number} type veth peer name wire netns {holder.pid}")
                ip(switch, f"link set port{number} up master switch")
                ip(holder, f"address add 10.77.0.{number}/24 dev wire")
                ip(holder, "link set wire up")
                ip(holder, "link set lo up")
        except OSError as error:
            raise unittest.SkipTest(f"Network namespaces cannot be made here: {error}") from None
        yield [enter(holder) for holder in holders]


class Job:
    """A running command. Whatever it started is killed when the `with` block ends."""

    def __init__(self, argv, env=None):
        self._mark = uuid.uuid4().hex
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = (pathlib.Path(self._folder.name, name) for name in ("out", "err"))
        inherited = {k: v for k, v in os.environ.items() if not _LAUNCHERS_VARIABLES.fullmatch(k)}
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        own = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": paths, _MARK: self._mark}
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.process = subprocess.Popen(
                list(map(str, argv)),
                env=inherited | own | (env or {}),
                cwd=self._folder.name,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()

    def kill(self):
        self.process.kill()
        self.process.wait()
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def pids(self, *variables):
        """Returns the job's living processes that have these `NAME=value` entries, on Linux."""
        wanted = {entry.encode() for entry in (f"{_MARK}={self._mark}", *variables)}
        found = []
        for path in pathlib.Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if wanted <= set((path / "environ").read_bytes().split(b"\0")):
                    found.append(int(path.name))
        return found

    def stdout(self):
        return self._out.read_text(errors="replace")

    def wait_for(self, pattern, count=1):
        """Returns the matches in stdout once there are `count` of them."""
        deadline = time.monotonic() + PATIENCE
        while True:
            over = self.process.poll() is not None or time.monotonic() > deadline
            if len(matches := re.findall(pattern, self.stdout())) >= count:
                return matches
            if over:
                raise AssertionError(f"{pattern!r} never came; {self._ending()}")
            time.sleep(0.01)

    def finish(self, patience=PATIENCE):
        try:
            self.process.wait(patience)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"The job hangs; {self._ending()}") from None
        return self._ending()

    def _ending(self):
        ended = time.time()
        while self.pids() and time.time() < ended + 5:  # A killed process takes a moment to go.
            time.sleep(0.01)
        errors = self._err.read_text(errors="replace")
        return Ending(self.process.returncode, self.stdout(), errors, ended, self.pids())
