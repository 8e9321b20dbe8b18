"""The private parts of `jax.distributed`: its key-value store and Gloo's address."""

from typing import Any

from jax._src import distributed, xla_bridge


def client() -> Any:
    """Returns the coordinator's client, or None unless this process has peers."""
    state = distributed.global_state
    return state.client if state.num_processes > 1 else None


def backend_started() -> bool:
    return xla_bridge.backends_are_initialized()
