"""Runs a benchmark on two hosts, which are network namespaces. It needs Linux and iproute2."""

import contextlib
import fcntl
import os
import pathlib
import queue
import socket
import struct
import subprocess
import sys
import threading
import time

from tests.cluster import jobs

_TUNSETIFF, _IFF_TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def launch(module, args, megabits=0, delay_ms=0):
    """Runs `python -m module` on each host, with a core each. Returns the output of rank 0."""
    device, subnet = ("far", "10.78.0") if delay_ms else ("wire", "10.77.0")
    cores, ends = sorted(os.sched_getaffinity(0)), socket.socketpair(type=socket.SOCK_SEQPACKET)
    with jobs.hosts(2) as hosts, contextlib.ExitStack() as stack:
        running = []
        for rank, (host, end) in enumerate(zip(hosts, ends, strict=True)):
            setup = []
            if delay_ms:
                setup += [f"ip tuntap add {device} mode tun", f"ip link set {device} up mtu 9000"]
                setup += [f"ip address add {subnet}.{rank + 1}/24 dev {device}"]
            if megabits:
                setup += [
                    f"tc qdisc add dev {device} root tbf rate {megabits}mbit burst 32kb latency 1s"
                ]
            for line in setup:
                subprocess.run([*host, *line.split()], check=True)
            if delay_ms:
                line = [*host, sys.executable, "-m", __name__, device, str(delay_ms)]
                stack.callback(stack.enter_context(subprocess.Popen(line, stdin=end)).kill)
            place = {"nnodes": 2, "node_rank": rank, "coordinator": f"{subnet}.1:29400"}
            pinned = ["taskset", "-c", str(cores[rank])]
            command = jobs.command("-m", module, *args, nproc=1, **place)
            running.append(stack.enter_context(jobs.Job([*host, *pinned, *command])))
        first, _ = [job.finish(patience=None).succeeded() for job in running]
    return first.stdout.replace("[rank 0] ", "")


def bytes_sent():
    """Returns all that this host has sent, with the headers."""
    for line in pathlib.Path("/proc/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == "wire":
            return int(counters.split()[8])
    raise OSError("This is no host that `launch` made.")


def _delay_line(device, seconds):
    """Hands each packet to the other host's end, late. Not every kernel has `tc`'s netem."""
    tunnel, other_end, waiting = os.open("/dev/net/tun", os.O_RDWR), 0, queue.SimpleQueue()
    fcntl.ioctl(tunnel, _TUNSETIFF, struct.pack("16sH", device.encode(), _IFF_TUN_WITHOUT_HEADER))

    def send():
        while True:
            os.write(other_end, os.read(tunnel, 2**16))

    def receive():
        while packet := os.read(other_end, 2**16):
            waiting.put((time.monotonic() + seconds, packet))

    for target in (send, receive):
        threading.Thread(target=target, daemon=True).start()
    while True:
        due, packet = waiting.get()
        time.sleep(max(due - time.monotonic(), 0))
        os.write(tunnel, packet)


if __name__ == "__main__":
    _delay_line(sys.argv[1], float(sys.argv[2]) / 1000)
