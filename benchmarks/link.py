"""Runs a benchmark as two processes on a private loopback link. Linux only; it needs iproute2."""

import pathlib
import subprocess
import sys


def launch(module, args, megabits=None):
    """Runs `python -m module` twice in a new network namespace, at `megabits` a second each way."""
    setup = "ip link set lo up"
    if megabits:  # Both directions share the loopback device.
        setup += f" && tc qdisc add dev lo root tbf rate {2 * megabits}mbit burst 128kb latency 1s"
    namespace = ["unshare", "--user", "--map-root-user", "--net"]
    job = [sys.executable, "-m", "jaxdist", "launch", "--nproc=2", "-m", module, *args]
    subprocess.run([*namespace, "sh", "-c", f'{setup} && exec "$@"', "sh", *job], check=True)


def bytes_sent():
    """Returns all that both processes have sent, with the headers."""
    for line in pathlib.Path("/proc/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == "lo":
            return int(counters.split()[8])
    raise OSError("/proc/net/dev lists no loopback device.")
