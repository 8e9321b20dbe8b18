"""Runs a script as several processes, on one host or many.

usage: jaxdist launch [flags] SCRIPT [args]
       jaxdist launch [flags] -m MODULE [args]

The script calls `jaxdist.initialize()`. Each process gets GPUs or cores of its own, and its
output is tagged with its rank. If one fails, all end, and the last line names the rank and the
cause. Flags after SCRIPT or MODULE go to the script.

Examples:
  jaxdist launch --nproc=2 -m jaxdist train --workdir=run
  jaxdist launch --nproc=8 --nnodes=2 --node_rank=0 --coordinator=node0:29400 train.py
"""

import dataclasses
import importlib.util
import os
import sys
from collections.abc import Sequence

from absl import flags as absl_flags

from jaxdist.cli._cache import use_compilation_cache
from jaxdist.cluster.launch import LaunchConfig, launch


def define_flags(flags: absl_flags.FlagValues) -> None:
    default = LaunchConfig
    for define, name, text in (
        (absl_flags.DEFINE_integer, "nproc", "The number of processes on each node."),
        (absl_flags.DEFINE_integer, "nnodes", "The number of nodes. Run the launcher on each."),
        (absl_flags.DEFINE_integer, "node_rank", "This node's number, from 0."),
        (
            absl_flags.DEFINE_string,
            "coordinator",
            "HOST:PORT on node 0, the same on every node. Anyone who can reach it can disturb the "
            "job. One node needs none, and uses a free port on loopback.",
        ),
        (
            absl_flags.DEFINE_string,
            "interface",
            "The network interface for gradients, such as ib0. By default, the one that leads to "
            "the coordinator.",
        ),
        (
            absl_flags.DEFINE_integer,
            "max_restarts",
            "How often to start all processes again after a failure. Give every node the same.",
        ),
        (
            absl_flags.DEFINE_float,
            "timeout",
            "The seconds that a rank waits for another, unless the script passes its own timeout "
            "to initialize. By default, 600.",
        ),
        (
            absl_flags.DEFINE_float,
            "grace",
            "The seconds that processes get to save and exit after SIGTERM or Ctrl-C. A second "
            "signal kills them at once.",
        ),
        (
            absl_flags.DEFINE_bool,
            "tune",
            "On CPU, pin each process to its cores and tune it for speed. --notune does neither.",
        ),
    ):
        define(name, getattr(default, name), text, flag_values=flags)


def parse(flags: absl_flags.FlagValues, argv: Sequence[str]) -> list[str]:
    """Parses the flags before the script or `-m`, and returns all that follows."""
    flags.set_gnu_getopt(False)
    end = argv.index("-m") if "-m" in argv else len(argv)
    return [*flags(["launch", *argv[:end]])[1:], *argv[end:]]


def run(flags: absl_flags.FlagValues, args: Sequence[str]) -> int:
    names = [field.name for field in dataclasses.fields(LaunchConfig)]
    config = LaunchConfig(**{name: getattr(flags, name) for name in names})
    _require_program(args)
    if config.nnodes == 1:
        use_compilation_cache()
    return launch([sys.executable, *args], config)


def _require_program(args: Sequence[str]) -> None:
    """Says once, and before any restarts, what every worker would otherwise say."""
    if not args or args == ["-m"]:
        raise ValueError("Name a script or a module, as in `jaxdist launch --nproc=2 train.py`.")
    if args[0] == "-m":
        package = args[1].split(".")[0]
        here = os.path.isdir(package) or os.path.exists(f"{package}.py")
        if not (here or (package and importlib.util.find_spec(package))):
            raise ValueError(
                f"There is no module {args[1]!r}. Install it, or give a script's path."
            )
    elif not os.path.exists(args[0]):
        hint = {"jaxdist": "Write `-m jaxdist`.", "python": "Leave out `python`."}
        raise FileNotFoundError(
            f"There is no script {args[0]!r}. {hint.get(args[0].rstrip('3'), 'Check the path.')}"
        )
