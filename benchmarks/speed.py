"""Step time of jaxdist and its peers on the same CPU cores.

    python -m benchmarks.speed [--workloads=deep] [--only=ddp,jaxdist_1p] [--plot=speed.png]

All contenders of a workload stay alive and take turns, so a slow spell of the machine hits them
alike. PyTorch must be installed for the Python that `--torch_python` names.
"""

import contextlib
import dataclasses
import importlib.metadata
import os
import pathlib
import platform
import re
import socket
import statistics
import subprocess
import sys
import tempfile
from multiprocessing import connection

import numpy as np
from absl import app, flags

from benchmarks.workloads import WORKLOADS


@dataclasses.dataclass(frozen=True)
class Contender:
    label: str
    kind: str
    processes: int = 1
    replicas: int = 2
    tuned: bool = True  # Pinned, and with the allocator settings.
    is_torch: bool = False


CONTENDERS = {
    "ddp": Contender("PyTorch DDP", "eager", 2, is_torch=True),
    "ddp_compiled": Contender("PyTorch DDP, compiled", "compiled", 2, is_torch=True),
    "jaxdist_1p": Contender("jaxdist, 1 process", "jaxdist"),
    "jaxdist_nnx": Contender("jaxdist, 1 process, NNX model", "jaxdist_nnx"),
    "jaxdist_2p": Contender("jaxdist, 2 processes", "jaxdist", 2),
    "jit_1p": Contender("plain jit, 1 process", "jit", tuned=False),
    "jit_2p": Contender("plain jit, 2 processes", "jit", 2, tuned=False),
    "nnx_jit": Contender("nnx.jit, 1 process", "nnx_jit", tuned=False),
    "no_exchange": Contender("plain step with no exchange", "no_exchange"),
    "jaxdist_single": Contender("one replica: jaxdist", "jaxdist", replicas=1),
    "jit_single": Contender("one replica: hand-written jit", "jit", replicas=1),
}
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33), "MALLOC_ARENA_MAX": "1"}
RATIOS = (
    ("jaxdist_1p", "best_ddp"),
    ("jaxdist_2p", "best_ddp"),
    ("no_exchange", "best_ddp"),
    ("jaxdist_1p", "jit_1p"),
    ("jaxdist_2p", "jit_2p"),
    ("jaxdist_nnx", "jaxdist_1p"),
    ("jaxdist_single", "jit_single"),
)

NAMES = flags.DEFINE_list("workloads", list(WORKLOADS), "The workloads to run.")
ONLY = flags.DEFINE_list("only", list(CONTENDERS), "The contenders to run.")
ROUNDS = flags.DEFINE_integer("rounds", 11, "Turns for each contender.")
SECONDS = flags.DEFINE_float("seconds", 0.3, "The length of a turn.")
TORCH_PYTHON = flags.DEFINE_string("torch_python", sys.executable, "A Python that has PyTorch.")
PLOT = flags.DEFINE_string("plot", None, "Where to save a chart.")


def command(contender, address, workload):
    args = [address, workload, contender.kind]
    if contender.is_torch:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        environment = {**ALLOCATOR, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        environment |= {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
        argv = [TORCH_PYTHON.value, "-m", "benchmarks.torch_contenders", *args]
        return [(argv, {**environment, "RANK": str(rank)}) for rank in range(2)]
    launcher = ["-m", "jaxdist", "launch", "--nproc=2"] if contender.processes > 1 else []
    devices = str(contender.replicas // contender.processes)
    argv = [sys.executable, *launcher, "-m", "benchmarks.jax_contenders", *args, devices]
    return [(argv, {} if contender.tuned else {"JAXDIST_TUNE": "0"})]


@contextlib.contextmanager
def started(contender, workload):
    """Yields a connection to each of the contender's processes."""
    with contextlib.ExitStack() as stack:
        address = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "socket")
        server = stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        server.settimeout(120)
        processes = []
        for argv, environment in command(contender, address, workload):
            process = stack.enter_context(subprocess.Popen(argv, env=os.environ | environment))
            stack.callback(process.terminate)
            processes.append(process)
        yield [
            stack.enter_context(connection.Connection(server.accept()[0].detach()))
            for _ in range(contender.processes)
        ]
        for process in processes:
            process.wait(60)


def ask(links, steps):
    for link in links:
        link.send(steps)
    return max(link.recv() for link in links)


def measure(workload):
    """Returns each contender's step times in seconds, and its largest process's peak memory."""
    with contextlib.ExitStack() as stack:
        links, losses = {}, {}
        for name in ONLY.value:
            links[name] = stack.enter_context(started(CONTENDERS[name], workload))
            found, *_ = [link.recv() for link in links[name]]
            if name != "no_exchange":
                expected = losses.setdefault(CONTENDERS[name].replicas, found)
                np.testing.assert_allclose(found, expected, rtol=2e-3, err_msg=f"{name}'s losses")
        steps = {name: max(3, round(SECONDS.value / ask(links[name], 3))) for name in links}
        times = {name: [] for name in links}
        for _ in range(ROUNDS.value):
            for name in links:
                times[name].append(ask(links[name], steps[name]))
        return times, {name: ask(links[name], 0) for name in links}


def print_table(title, rows):
    print(f"\n| {title} | " + " | ".join(NAMES.value) + " |")
    print("|---" * (len(NAMES.value) + 1) + "|")
    for label, cells in rows.items():
        print(f"| {label} | " + " | ".join(cells) + " |")


def machine():
    cpu = re.search(r"model name\s*: (.*)", pathlib.Path("/proc/cpuinfo").read_text())
    versions = [f"Python {platform.python_version()}", f"JAX {importlib.metadata.version('jax')}"]
    if any(CONTENDERS[name].is_torch for name in ONLY.value):
        code = "import importlib.metadata as m; print(m.version('torch'))"
        version = subprocess.check_output([TORCH_PYTHON.value, "-c", code], text=True).strip()
        versions.append(f"PyTorch {version}")
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {cpu[1] if cpu else platform.machine()}; {', '.join(versions)}"


def plot(medians, path):
    from matplotlib import pyplot as plt

    names = [name for name in ONLY.value if CONTENDERS[name].replicas == 2]
    figure, axes = plt.subplots(1, len(medians), figsize=(11, 3.4), sharey=True, squeeze=False)
    for axis, (workload, times) in zip(axes[0], medians.items(), strict=True):
        colors = ["tab:blue" if name.startswith("jaxdist") else "silver" for name in names]
        labels = [CONTENDERS[name].label for name in names]
        bars = axis.barh(labels, [1e3 * times[name] for name in names], color=colors)
        axis.bar_label(bars, fmt="%.3g", padding=2)
        axis.margins(x=0.15)
        axis.set(title=workload, xlabel="milliseconds a step (less is better)")
    axes[0, 0].invert_yaxis()
    figure.suptitle(machine(), fontsize=10)
    figure.tight_layout()
    figure.savefig(path, dpi=100)


def main(_):
    print(machine())
    results = {workload: measure(workload) for workload in NAMES.value}

    def timing(times):
        low, median, high = 1e3 * np.percentile(times, [25, 50, 75])
        return f"{median:.3g} ({low:.3g} to {high:.3g})"

    labels = {name: CONTENDERS[name].label for name in ONLY.value}
    print_table(
        "ms a step: median (quartiles)",
        {labels[n]: [timing(times[n]) for times, _ in results.values()] for n in labels},
    )
    print_table(
        "peak MB of a process",
        {labels[n]: [f"{peaks[n] / 1e6:.0f}" for _, peaks in results.values()] for n in labels},
    )
    medians = {w: {n: statistics.median(t[n]) for n in t} for w, (t, _) in results.items()}
    if ddps := [name for name in labels if CONTENDERS[name].is_torch]:
        labels["best_ddp"] = "the faster DDP"
        for times in medians.values():
            times["best_ddp"] = min(times[name] for name in ddps)
    speedups = {}
    for ours, theirs in RATIOS:
        if ours in labels and theirs in labels:
            ratios = [times[theirs] / times[ours] for times in medians.values()]
            title = f"{labels[ours]} / {labels[theirs]}: {statistics.geometric_mean(ratios):.2f}"
            speedups[title] = [f"{ratio:.2f}" for ratio in ratios]
    print_table("speed ratio: geometric mean", speedups)
    if PLOT.value:
        plot(medians, PLOT.value)


if __name__ == "__main__":
    app.run(main)
