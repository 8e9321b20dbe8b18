"""Makes devices to compile for, and describes them and real ones alike."""

import contextlib
import dataclasses
import functools
import numbers
import os
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import topologies

from jaxdist._compat import cuda
from jaxdist.targets._cards import CARDS, Card

_NETWORK = 45e9  # What one link of 400 Gbit/s carries.
_MEMORY_FRACTION = 0.75  # JAX's default.
_MOST_DEVICES = 2**14

_networks: dict[Any, float] = {}  # By the client of target devices.


def target_devices(
    card: str, *, hosts: int = 1, per_host: int = 8, network: float = _NETWORK
) -> list[jax.Device]:
    """Returns GPUs that a step can be compiled for, on any machine. They cannot run it.

    Give them to `DataParallel` or `choose_layout` as `replicas`, or make a `mesh` of them.

    Args:
        card: "a100" (of 80 GB), "h100", "h200" or "b200". TPUs are not covered.
        hosts: The number of machines.
        per_host: The cards in each, which NVLink joins.
        network: The bytes that a host can send to others in a second, for estimates of time.
            The default is one link of 400 Gbit/s. With one for each of 8 cards, pass 360e9.

    Raises:
        ModuleNotFoundError: Without XLA's GPU compiler, which is the extra `plan`.
    """
    if not isinstance(card, str) or card.lower() not in CARDS:
        raise ValueError(f"card is {card!r}. Pass one of {list(CARDS)}. TPUs are not covered.")
    for name, count in {"hosts": hosts, "per_host": per_host}.items():
        if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 1:
            raise ValueError(f"{name} is {count!r}. Pass a whole number of at least 1.")
    if hosts * per_host > _MOST_DEVICES:
        raise ValueError(f"{hosts} hosts of {per_host} are too many. Plan for {_MOST_DEVICES:,}.")
    if not isinstance(network, numbers.Real) or not network > 0:
        raise ValueError(f"network is {network!r}. Pass bytes a second, such as 45e9.")
    return list(_made(CARDS[card.lower()], int(hosts), int(per_host), float(network)))


@functools.cache
def _made(card: Card, hosts: int, per_host: int, network: float) -> Sequence[jax.Device]:
    if not cuda.load_compiler():
        raise ModuleNotFoundError(
            "Planning for GPUs needs XLA's GPU compiler, which runs on Linux without a card: "
            f"pip install 'jaxdist[plan]' jax-cuda13-plugin=={jax.__version__}"
        )
    # The first number counts the sets of cards that have no NVLink between them.
    devices: Any = topologies.get_topology_desc(
        platform="cuda", target_config=card.target_config(), topology=f"{hosts}x1x{per_host}"
    ).devices
    _networks[devices[0].client] = network
    return devices


def is_target(device: jax.Device) -> bool:
    return cuda.is_compile_only(device)


def compiling_for(devices: Sequence[jax.Device]) -> contextlib.AbstractContextManager[None]:
    """Lets a step for target devices use what otherwise needs a real card to be traced."""
    if not is_target(devices[0]):
        return contextlib.nullcontext()
    return cuda.attention_stand_in(devices[0].compute_capability)


def _card_of(device: jax.Device) -> Card | None:
    return next((card for card in CARDS.values() if card.kind == device.device_kind), None)


def capacity(devices: Sequence[jax.Device]) -> int | None:
    """Returns the bytes that JAX takes of each device, or None if that is unknown."""
    if not is_target(devices[0]):
        own = [device for device in devices if device.process_index == jax.process_index()]
        limits = [(device.memory_stats() or {}).get("bytes_limit") for device in own]
        return min(filter(None, limits), default=None)
    card = _card_of(devices[0])
    given = os.getenv("XLA_CLIENT_MEM_FRACTION") or os.getenv("XLA_PYTHON_CLIENT_MEM_FRACTION")
    return None if card is None else int(card.memory * float(given or _MEMORY_FRACTION))


@dataclasses.dataclass(frozen=True)
class Machine:
    """Cards of one kind, and how they are joined.

    Attributes:
        hosts: The host of each device, in the order of the mesh.
        network: The bytes that a host can send to others in a second.
    """

    card: Card
    hosts: tuple[int, ...]
    network: float = _NETWORK

    @classmethod
    def of(cls, devices: Sequence[jax.Device]) -> "Machine | None":
        """Returns None for devices that have no description."""
        if (card := _card_of(devices[0])) is None:
            return None
        # A real host may have a process for each card.
        host = "process_index" if is_target(devices[0]) else "slice_index"
        hosts = tuple(getattr(device, host, device.process_index) for device in devices)
        return cls(card, hosts, _networks.get(devices[0].client, _NETWORK))
