"""A compiled step as what one device does in turn: kernels, collectives and loops."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping

from jaxdist._compat import hlo
from jaxdist.targets import _kernels

_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_KERNELS = ("fusion", "custom-call", "copy", "dot", "convolution", "sort")


def bytes_sent(kind: str, nbytes: float, devices: int) -> float:
    """Returns what one device sends in a ring, given the bytes of its operand."""
    others = (devices - 1) / devices
    shares = {"all_reduce": 2 * others, "all_gather": devices - 1, "collective_permute": 1}
    return nbytes * shares.get(kind, others)


@dataclasses.dataclass(frozen=True)
class Kernel:
    flops: Mapping[str, int]
    nbytes: float


@dataclasses.dataclass(frozen=True, eq=False)
class Transfer:
    """A collective starts to travel. Kernels go on until its `Arrival`.

    Attributes:
        operands: One device's.
        group: Devices that take part together, by their place in the mesh.
    """

    kind: str
    operands: tuple[hlo.Shape, ...]
    group: tuple[int, ...]

    @property
    def sent(self) -> float:
        return bytes_sent(self.kind, sum(x.nbytes for x in self.operands), len(self.group))


@dataclasses.dataclass(frozen=True)
class Arrival:
    collective: Transfer


@dataclasses.dataclass(frozen=True)
class Loop:
    body: "Schedule"
    trips: int


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A loop of unknown length counts as one round, and a choice as its longest branch."""

    events: tuple[Kernel | Transfer | Arrival | Loop, ...]

    @classmethod
    def read(cls, text: str, devices: int) -> "Schedule":
        """Reads `Compiled.as_text()` of a program for so many devices."""
        module = hlo.parse(text)
        return _schedule(module, module.entry, devices)

    def flat(self, times: int = 1) -> Iterator[tuple[Kernel | Transfer | Arrival, int]]:
        """Yields each event once, with how often it happens."""
        for event in self.events:
            if isinstance(event, Loop):
                yield from event.body.flat(times * event.trips)
            else:
                yield event, times

    @property
    def collectives(self) -> list[tuple[Transfer, int]]:
        return [(event, times) for event, times in self.flat() if isinstance(event, Transfer)]

    @property
    def sent(self) -> float:
        return sum(collective.sent * times for collective, times in self.collectives)

    @property
    def flops(self) -> dict[str, int]:
        """Of one device's products, by XLA's name of their type."""
        total = collections.Counter[str]()
        for event, times in self.flat():
            if isinstance(event, Kernel):
                total.update({dtype: count * times for dtype, count in event.flops.items()})
        return dict(total)


def _schedule(module: hlo.Module, name: str, devices: int) -> Schedule:
    among = module.computations[name]
    events: list[Kernel | Transfer | Arrival | Loop] = []
    started: dict[str, list[Transfer]] = {}
    for op in among.values():
        opcode = op.opcode.removesuffix("-start")
        if op.opcode.endswith("-done"):
            events += map(Arrival, started.pop(op.operands[0], ()))
        elif found := list(_collectives(module, among, op, devices)):
            events += found
            if opcode == op.opcode or op.is_sync:
                events += map(Arrival, found)
            else:
                started[op.name] = found
        elif opcode in ("while", "call", "conditional", "async"):
            bodies = [_schedule(module, called, devices) for called in op.called]
            body = max(bodies, key=lambda body: (body.sent, sum(1 for _ in body.flat())))
            events.append(Loop(body, 1 if op.trips is None else op.trips))
        elif opcode in _KERNELS:
            op = op._replace(opcode=opcode)
            work = _kernels.flops(module, among, op), _kernels.bytes_moved(module, among, op)
            events.append(Kernel(*work))
    return Schedule(tuple(events))


def _collectives(
    module: hlo.Module, among: hlo.Computation, op: hlo.Instruction, devices: int
) -> Iterator[Transfer]:
    """Yields the collective that an instruction is, or those that it wraps."""
    opcode = op.opcode.removesuffix("-start")
    if opcode in _COLLECTIVES:
        operands = tuple(shape for name in op.operands for shape in among[name].results)
        yield Transfer(opcode.replace("-", "_"), operands, op.group or tuple(range(devices)))
    elif opcode in ("async", "fusion"):
        inner = module.computations[op.called[0]]
        for part in inner.values():
            yield from _collectives(module, inner, part, devices)
