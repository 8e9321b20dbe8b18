"""Devices that can be compiled for without being there, and what a compiled step asks of them."""

from jaxdist.targets._cards import CARDS, Card
from jaxdist.targets._devices import Machine, capacity, compiling_for, is_target, target_devices
from jaxdist.targets._estimate import Time, estimate
from jaxdist.targets._schedule import Schedule, Transfer, bytes_sent

__all__ = [
    "CARDS",
    "Card",
    "Machine",
    "Schedule",
    "Time",
    "Transfer",
    "bytes_sent",
    "capacity",
    "compiling_for",
    "estimate",
    "is_target",
    "target_devices",
]
