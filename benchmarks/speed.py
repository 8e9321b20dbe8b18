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
    "fsdp": Contender("PyTorch FSDP2", "fsdp", 2, is_torch=True),
    "jaxdist_1p": Contender("jaxdist, 1 process", "jaxdist"),
    "jaxdist_nnx": Contender("jaxdist, 1 process, NNX model", "jaxdist_nnx"),
    "jaxdist_2p": Contender("jaxdist, 2 processes", "jaxdist", 2),
    "shard_optimizer_2p": Contender("shard_optimizer, 2 processes", "shard_optimizer", 2),
    "shard_weights_1p": Contender("shard_weights, 1 process", "shard_weights"),
    "shard_weights_2p": Contender("shard_weights, 2 processes", "shard_weights", 2),
    "jit_1p": Contender("plain jit, 1 process", "jit", tuned=False),
    "jit_2p": Contender("plain jit, 2 processes", "jit", 2, tuned=False),
    "sharded_jit_1p": Contender("sharded jit, 1 process", "sharded_jit", tuned=False),
    "sharded_jit_2p": Contender("sharded jit, 2 processes", "sharded_jit", 2, tuned=False),
    "nnx_jit": Contender("nnx.jit, 1 process", "nnx_jit", tuned=False),
    "no_exchange": Contender("plain step with no exchange", "no_exchange"),
    "jaxdist_single": Contender("one replica: jaxdist", "jaxdist", replicas=1),
    "jit_single": Contender("one replica: hand-written jit", "jit", replicas=1),
}
_AGAINST_JIT = ["jaxdist_1p", "jaxdist_2p", "jit_1p", "jit_2p"]
_AGAINST_DDP = [*_AGAINST_JIT, "ddp", "ddp_compiled", "no_exchange"]
_SHARDED = [name for name in CONTENDERS if name.startswith(("shard", "fsdp"))]
FIELDS = {  # Who runs each workload by default.
    "deep": [*_AGAINST_DDP, "jaxdist_nnx", "nnx_jit", "jaxdist_single", "jit_single"],
    "wide": [*_AGAINST_DDP, "shard_weights_2p"],
    "transformer": _AGAINST_DDP,
    "convnet": _AGAINST_JIT,  # DDP would not give the same result here.
    "contrastive": _AGAINST_JIT,
    "sharded": ["jaxdist_2p", *_SHARDED],
}
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33), "MALLOC_ARENA_MAX": "1"}
RATIOS = (
    ("jaxdist_1p", "best_ddp"),
    ("jaxdist_2p", "best_ddp"),
    ("shard_weights_2p", "best_ddp"),
    ("no_exchange", "best_ddp"),
    ("jaxdist_1p", "jit_1p"),
    ("jaxdist_2p", "jit_2p"),
    ("shard_weights_1p", "sharded_jit_1p"),
    ("shard_weights_2p", "sharded_jit_2p"),
    ("shard_weights_2p", "fsdp"),
    ("jaxdist_nnx", "jaxdist_1p"),
    ("jaxdist_single", "jit_single"),
)

NAMES = flags.DEFINE_list("workloads", list(WORKLOADS), "The workloads to run.")
ONLY = flags.DEFINE_list("only", None, "The contenders to run, in place of the usual ones.")
ROUNDS = flags.DEFINE_integer("rounds", 9, "Turns for each contender.")
SECONDS = flags.DEFINE_float("seconds", 0.5, "The length of a turn.")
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


def first_guess(links):
    """Returns a step's seconds, from a turn that is long enough to outweigh the noise."""
    steps = 2
    while (seconds := ask(links, steps)) * steps < 0.1:
        steps *= 4
    return seconds


def measure(workload):
    """Returns each contender's step times in seconds, and its largest process's peak memory."""
    print(f"Measuring {workload}.", file=sys.stderr, flush=True)
    with contextlib.ExitStack() as stack:
        links, losses = {}, {}
        for name in ONLY.value or FIELDS[workload]:
            links[name] = stack.enter_context(started(CONTENDERS[name], workload))
            found, *_ = [link.recv() for link in links[name]]
            if name != "no_exchange":
                expected = losses.setdefault(CONTENDERS[name].replicas, found)
                np.testing.assert_allclose(found, expected, rtol=2e-3, err_msg=f"{name}'s losses")
        steps = {name: max(3, round(SECONDS.value / first_guess(links[name]))) for name in links}
        times = {name: [] for name in links}
        for _ in range(ROUNDS.value):
            for name in links:
                times[name].append(ask(links[name], steps[name]))
        return times, {name: ask(links[name], 0) for name in links}


def paired_ratio(times, first, second):
    """Returns the median over the rounds of one contender's time over another's, if both ran."""
    if first in times and second in times:
        return statistics.median(np.divide(times[first], times[second]))
    return None


def print_table(title, rows):
    print(f"\n| {title} | " + " | ".join(NAMES.value) + " |")
    print("|---" * (len(NAMES.value) + 1) + "|")
    for label, cells in rows.items():
        print(f"| {label} | " + " | ".join(cells) + " |")


def machine():
    cpu = re.search(r"model name\s*: (.*)", pathlib.Path("/proc/cpuinfo").read_text())
    versions = [f"Python {platform.python_version()}", f"JAX {importlib.metadata.version('jax')}"]
    if any(CONTENDERS[name].is_torch for name in ONLY.value or CONTENDERS):
        code = "import importlib.metadata as m; print(m.version('torch'))"
        version = subprocess.check_output([TORCH_PYTHON.value, "-c", code], text=True).strip()
        versions.append(f"PyTorch {version}")
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {cpu[1] if cpu else platform.machine()}; {', '.join(versions)}"


def plot(medians, path):
    from matplotlib import pyplot as plt

    medians = {workload: times for workload, times in medians.items() if "best_ddp" in times}
    names = [name for name in CONTENDERS if all(name in times for times in medians.values())]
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

    def print_rows(title, tables, cell):
        names = [name for name in CONTENDERS if any(name in table for table in tables)]
        cells = {n: [cell(table[n]) if n in table else "" for table in tables] for n in names}
        print_table(title, {CONTENDERS[name].label: row for name, row in cells.items()})

    all_times, peaks = zip(*results.values(), strict=True)
    print_rows("ms a step: median (quartiles)", all_times, timing)
    print_rows("peak MB of a process", peaks, lambda peak: f"{peak / 1e6:.0f}")
    for times in all_times:
        if ddps := [times[name] for name in times if name.startswith("ddp")]:
            times["best_ddp"] = min(ddps, key=statistics.median)
    labels = {name: contender.label for name, contender in CONTENDERS.items()}
    speedups = {}
    for ours, theirs in RATIOS:
        ratios = [paired_ratio(times, theirs, ours) for times in all_times]
        if any(ratios):
            mean = statistics.geometric_mean(filter(None, ratios))
            title = f"{labels[ours]} / {labels.get(theirs, 'the faster DDP')}: {mean:.2f}"
            speedups[title] = [f"{ratio:.2f}" if ratio else "" for ratio in ratios]
    print_table("speed ratio: geometric mean", speedups)
    medians = {w: {n: statistics.median(t[n]) for n in t} for w, (t, _) in results.items()}
    if PLOT.value:
        plot(medians, PLOT.value)


if __name__ == "__main__":
    app.run(main)
