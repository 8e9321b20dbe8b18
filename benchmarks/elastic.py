"""A job of three hosts under elastic torchrun loses the one with rank 0, and later gains one.

    python -m benchmarks.elastic [--steps=200] [--nocompare]

The hosts are network namespaces, and train the language model of `jaxdist train`. The loss comes
after a quarter of the steps, and the gain after three quarters. It needs Linux and PyTorch.
"""

import contextlib
import json
import pathlib
import subprocess
import sys
import tempfile
import time

import psutil
from absl import app, flags

from tests.cluster import jobs

STEPS = flags.DEFINE_integer("steps", 200, "The length of the run.")
COMPARE = flags.DEFINE_bool("compare", True, "Also take the steps in one unbroken process.")

ROWS = 16
STORE = """
import time, torch
store = torch.distributed.TCPStore("10.77.0.4", 29400, is_master=True)
print("up", flush=True)
time.sleep(1e6)
"""


def train(workdir):
    options = ["--recipe=language_model", f"--steps={STEPS.value}", f"--workdir={workdir}"]
    options += ["--checkpoint_every=40", "--log_every=5", "--eval_every=1000000"]
    options += ["--learning_rate=1e-4"]  # At the usual rate, rounding alone moves the loss by 1%.
    return ["-m", "jaxdist", "train", *options]


def torchrun(number, workdir):
    options = ["--nnodes=2:3", "--max-restarts=9", f"--local-addr=10.77.0.{number + 1}"]
    options += ["--rdzv-backend=c10d", "--rdzv-endpoint=10.77.0.4:29400", "--rdzv-id=job"]
    options += ["--rdzv-conf=is_host=0,last_call_timeout=3,keep_alive_interval=1"]
    return [sys.executable, "-m", "torch.distributed.run", *options, *train(workdir)]


def records(workdir):
    path = workdir / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def wait_until(condition, agents):
    while not condition():
        for agent in agents:
            if agent.process.poll() is not None:
                sys.exit(str(agent.finish()))
        time.sleep(0.1)
    return time.time()


def restart(title, agents, size):
    """Waits until the job trains again, and prints where the seconds went."""

    def count(text):
        return sum(agent.stdout().count(text) for agent in agents)

    start, banner = time.time(), f"replicas in {size} processes"
    before = count(banner)
    ready = wait_until(lambda: count(banner) > before, agents)
    born = max(psutil.Process(pid).create_time() for a in agents for pid in a.pids("LOCAL_RANK=0"))
    print(
        f"{title}: {born - start:.0f} s until torchrun had started the workers, and "
        f"{ready - born:.0f} s until they had imported, joined and compiled.",
        flush=True,
    )


def broken_run(workdir):
    def reach(share):
        def is_there():
            return any(record["step"] >= share * STEPS.value for record in records(workdir))

        return wait_until(is_there, agents.values())

    with jobs.hosts(4) as hosts, contextlib.ExitStack() as stack:

        def start(number):
            command = [*hosts[number], *torchrun(number, workdir)]
            return stack.enter_context(
                jobs.Job(command, {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})
            )

        stack.enter_context(jobs.Job([*hosts[3], sys.executable, "-c", STORE])).wait_for("up")
        began, agents = time.time(), {number: start(number) for number in range(3)}
        restart("The start", agents.values(), 3)
        lost_at = reach(0.25)
        lost = next(number for number, agent in agents.items() if agent.pids("RANK=0"))
        agents.pop(lost).kill()
        restart("Losing rank 0", agents.values(), 2)
        gained_at = reach(0.75)
        agents[lost] = start(lost)
        restart("Gaining a host", agents.values(), 3)
        seconds = reach(1) - began
        for agent in agents.values():
            agent.finish().succeeded()
    steps = [0] + [record["step"] for record in records(workdir)]
    pairs = zip(records(workdir), steps, strict=False)
    kept = sum((r["step"] - before) * ROWS / r["rows_per_second"] for r, before in pairs)
    print(
        f"The changes were {gained_at - lost_at:.0f} s apart. Of {seconds:.0f} s, "
        f"{kept / seconds:.0%} went into steps that were kept."
    )


def main(_):
    with tempfile.TemporaryDirectory() as folder:
        broken, unbroken = pathlib.Path(folder, "broken"), pathlib.Path(folder, "unbroken")
        broken_run(broken)
        if COMPARE.value:
            subprocess.run([sys.executable, *train(unbroken)], check=True, capture_output=True)
            ours, theirs = (records(workdir)[-1]["eval/loss"] for workdir in (broken, unbroken))
            print(f"The validation loss is {ours:.6f}, and {theirs:.6f} in an unbroken run.")


if __name__ == "__main__":
    app.run(main)
