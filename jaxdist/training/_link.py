"""Times the link between a job's processes, and what an exchange costs without one."""

import socket
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxdist import cluster, placement
from jaxdist.placement import SPLIT
from jaxdist.replicas import REPLICA_AXIS, Replicas

_SIZES = (2**8, 2**16, 2**18, 2**20, 2**22, 2**24)  # In bytes.
_ENOUGH_SECONDS = 0.25  # Beyond the latency. Less would measure a link's burst, or noise.
# An all-reduce between processes of one host costs up to so many plain transfers of its bytes,
# and so many seconds for each turn of its ring, while they wait to be woken on busy cores.
_TRANSFERS, _TURN_SECONDS = 4, 5e-3


class Link(NamedTuple):
    """What it takes to average an array over all processes."""

    latency: float
    seconds_per_byte: float

    def seconds(self, nbytes: float) -> float:
        return self.latency + nbytes * self.seconds_per_byte


def measure(replicas: Replicas) -> tuple[Link, Link]:
    """Returns the link, and what stands for loopback. Every process calls it, and gets the same."""
    firsts = {device.process_index: device for device in reversed(replicas.devices)}
    ring = Replicas([firsts[rank] for rank in sorted(firsts)])
    times: list[float] = []
    for size in _SIZES:
        times.append(_least_seconds(_all_reduce(ring, size), 2 if times else 20))
        if len(times) > 2 and times[-1] - times[0] > _ENOUGH_SECONDS:
            break
    # The difference leaves out the latency, and what a burst lets through for nothing.
    slope = (times[-1] - times[-2]) / (size - _SIZES[len(times) - 2])
    link = Link(times[0], max(slope, (times[-1] - times[0]) / size, 1e-12))
    local = _least_seconds(lambda: _transfer(size), 3)
    return link, Link(2 * (ring.size - 1) * _TURN_SECONDS, 2 * _TRANSFERS * local / size)


def _all_reduce(ring: Replicas, nbytes: int) -> Callable[[], object]:
    mean = placement.on_replicas(lambda x: jax.lax.pmean(x, REPLICA_AXIS), ring.mesh, SPLIT, SPLIT)
    call = placement.Call("timing the link", ring.mesh, mean)
    zeros = np.broadcast_to(np.float32(0), (ring.size, nbytes // 4))
    array = placement.place(zeros, NamedSharding(ring.mesh, SPLIT))
    call.compile(array)
    return lambda: call(array).block_until_ready()


def _least_seconds(fn: Callable[[], object], repeats: int) -> float:
    """Returns the slowest process's best time: other work on a host only ever adds to it."""
    cluster.barrier("timing the link")
    fn()  # Brings the processes into step, and uses up any burst.
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        fn()
        times.append(time.perf_counter() - start)
    return max(cluster.gather("the time of the link", min(times)))


def _transfer(nbytes: int) -> None:
    """Moves bytes through the kernel, but through no network device, which may be throttled."""
    sender, receiver = socket.socketpair()
    with sender, receiver:
        thread = threading.Thread(target=sender.sendall, args=(bytes(nbytes),), daemon=True)
        thread.start()
        room = memoryview(bytearray(nbytes))
        while room:
            room = room[receiver.recv_into(room) :]
        thread.join()
