"""Memory of the host that JAX can address, whichever platforms it was told to start."""

from typing import Any


def private_cpu_device() -> Any:
    """Returns a CPU device that no other code or process knows of."""
    from jax._src.lib import xla_client

    client: Any = xla_client.make_cpu_client(num_devices=1)
    return client.local_devices()[0]
