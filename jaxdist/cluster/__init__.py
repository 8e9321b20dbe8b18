"""Who the processes are: joining, barriers, the watchdog and the launcher."""

import collections
import contextlib
import json
import signal
import threading

import jax

from jaxdist._compat import cluster as compat

_calls = collections.Counter()


def initialize(cluster=None, *, cpu_devices=None):
    if cpu_devices is None:
        return
    if not compat.backend_started():
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    elif len(jax.local_devices(backend="cpu")) != cpu_devices:
        raise RuntimeError(
            "JAX has already started. Call `initialize` before any other use of JAX."
        )


def gather(name, value):
    client = compat.client()
    if client is None:
        return [value]
    _calls[name] += 1
    key = f"jaxdist/{name}/{_calls[name]}"
    client.key_value_set(f"{key}/{jax.process_index()}", json.dumps(value))
    ranks = range(jax.process_count())
    return [json.loads(client.blocking_key_value_get(f"{key}/{r}", 300_000)) for r in ranks]


def barrier(name):
    gather(name, None)


def require_same(name, facts):
    everyone = gather(name, dict(facts))
    if any(other != everyone[0] for other in everyone):
        raise ValueError(f"The ranks differ in {name}: {everyone}")


def busy(what):
    return contextlib.nullcontext()


def launch_collective(what, fn, *args):
    return fn(*args)


@contextlib.contextmanager
def stop_on_sigterm():
    if threading.current_thread() is not threading.main_thread():
        yield lambda step: False
        return
    received = []
    previous = signal.signal(signal.SIGTERM, lambda *_: received.append(True))
    try:
        yield lambda step: any(gather("sigterm", bool(received)))
    finally:
        signal.signal(signal.SIGTERM, previous)
