"""Sets up workers for tests: two real ones, or this process as any one."""

import os
import socket
import sys
from unittest import mock

from jaxdist.fleet import _roles
from tests.cluster import jobs


def run_two(task, *args):
    """Runs `worker.py` twice on free loopback ports, and returns both endings."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        endpoints = ",".join(f"127.0.0.1:{probe.getsockname()[1]}" for probe in (a, b))
    command = [sys.executable, "-m", "tests.fleet.worker", task]
    with (
        jobs.Job([*command, 0, endpoints, *args]) as first,
        jobs.Job([*command, 1, endpoints, *args]) as second,
    ):
        return first.finish().succeeded(), second.finish().succeeded()


def isolate(test, **environment):
    """For the rest of a test: no earlier `init`, only this launcher, and no way to the network."""
    test.enter_context(mock.patch.object(_roles, "_role", None))
    kept = {name: os.environ[name] for name in ("PATH", "TMPDIR") if name in os.environ}
    test.enter_context(
        mock.patch.dict(os.environ, {**kept, "JAXDIST_TUNE": "0", **environment}, clear=True)
    )
    for door in ("socket.socket", "socket.getaddrinfo", "jax.distributed.initialize"):
        test.enter_context(mock.patch(door, side_effect=AssertionError(f"{door} was called.")))


def paddle_worker(rank, size):
    return {"PADDLE_TRAINER_ID": str(rank), "PADDLE_TRAINERS_NUM": str(size)}
