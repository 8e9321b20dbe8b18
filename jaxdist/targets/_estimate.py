"""Estimates the time of a step by replaying its schedule on one card and its link."""

import dataclasses

from jaxdist.targets._cards import Card
from jaxdist.targets._devices import Machine
from jaxdist.targets._schedule import Arrival, Kernel, Loop, Schedule, Transfer

# The shares of a card's peaks that good kernels are taken to reach.
_OF_FLOPS, _OF_MEMORY, _OF_NVLINK = 0.66, 0.8, 0.82
_KERNEL_SECONDS, _COLLECTIVE_SECONDS = 2e-6, 20e-6  # What each costs at the least.
_SLOWNESS = {"f32": 2, "f64": 15, "c64": 8, "c128": 60}  # Of a product, beside bfloat16.


@dataclasses.dataclass(frozen=True, repr=False)
class Time:
    """The estimated seconds of a step. Nothing was run to find them.

    Attributes:
        computing: In kernels, each bound by the card's arithmetic or by its memory.
        waiting: For the collectives that no kernel hides.
    """

    computing: float
    waiting: float

    @property
    def step(self) -> float:
        return self.computing + self.waiting

    def __repr__(self) -> str:
        return (
            f"an estimated {self.step * 1e3:,.1f} ms: {self.computing * 1e3:,.1f} computing and "
            f"{self.waiting * 1e3:,.1f} waiting"
        )


def estimate(schedule: Schedule, machine: Machine) -> Time:
    now, _ = _replay(schedule, machine, 0.0, 0.0)
    kernels = ((event, times) for event, times in schedule.flat() if isinstance(event, Kernel))
    computing = sum(_kernel_seconds(kernel, machine.card) * times for kernel, times in kernels)
    return Time(computing, max(now - computing, 0.0))


def _replay(schedule: Schedule, machine: Machine, now: float, free: float) -> tuple[float, float]:
    """Returns when the card is done, and when its link is. Collectives travel one at a time."""
    ends: dict[Transfer, float] = {}
    for event in schedule.events:
        match event:
            case Kernel():
                now += _kernel_seconds(event, machine.card)
            case Transfer():
                free = ends[event] = max(now, free) + _collective_seconds(event, machine)
            case Arrival():
                now = max(now, ends[event.collective])
            case Loop() if event.trips:
                now, free = _replay(event.body, machine, now, free)
                if event.trips > 1:  # Later rounds take as long as the second.
                    after, last_free = _replay(event.body, machine, now, free)
                    skipped = (after - now) * (event.trips - 2)
                    now, free = after + skipped, last_free + skipped * (last_free > free)
    return now, free


def _kernel_seconds(kernel: Kernel, card: Card) -> float:
    work = sum(count * _SLOWNESS.get(dtype, 1) for dtype, count in kernel.flops.items())
    bounds = work / (card.flops * _OF_FLOPS), kernel.nbytes / (card.memory_speed * _OF_MEMORY)
    return max(bounds) + _KERNEL_SECONDS


def _collective_seconds(collective: Transfer, machine: Machine) -> float:
    """A ring is as slow as its slowest link, and the rings of a host share its network."""
    hosts = [machine.hosts[device] for device in collective.group]
    speed = machine.card.nvlink * _OF_NVLINK
    if len(set(hosts)) > 1:
        rings = machine.hosts.count(hosts[0]) / hosts.count(hosts[0])
        speed = min(speed, machine.network / rings)
    return collective.sent / speed + _COLLECTIVE_SECONDS
