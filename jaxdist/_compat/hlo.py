"""Reads the collectives of a compiled program, which JAX shows only as text."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_COLLECTIVE = re.compile(
    r" = (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(-start)?\("
)
_SHAPE = re.compile(r"\b(?:pred|[a-z]+?(\d+)\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"(?:body|calls|to_apply|_computations?)=(\{[^}]*\}|%?[\w.-]+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


class Collective(NamedTuple):
    kind: str
    nbytes: float  # Of one device's operands.
    devices: int  # That take part together.
    times: int  # In a call. A loop of unknown length counts as one round.


def collectives(text: str, devices: int) -> Iterator[Collective]:
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}

    def walk(name: str, times: int) -> Iterator[Collective]:
        for line in bodies.get(name, "").splitlines():
            if match := _COLLECTIVE.search(line):
                yield _collective(match[1], match[2], match[3], _group_size(line) or devices, times)
            trips = _TRIPS.search(line)
            for called in re.findall(r"[\w.-]+", " ".join(_CALLED.findall(line))):
                yield from walk(called, times * (int(trips[1]) if trips else 1))

    return walk(next(name for entry, name, _ in found if entry), 1)


def _collective(result: str, kind: str, start: str | None, devices: int, times: int) -> Collective:
    sizes = [
        int(bits or 8) / 8 * math.prod(int(size) for size in shape.split(",") if size)
        for bits, shape in _SHAPE.findall(result)
    ]
    nbytes = sum(sizes)
    if start and kind != "all-reduce":  # Its result repeats the operands before the outputs.
        nbytes = sum(sizes[: len(sizes) // 2]) if kind == "all-gather" else sizes[0]
    elif kind == "all-gather":
        nbytes /= devices
    elif kind == "reduce-scatter":
        nbytes *= devices
    return Collective(kind.replace("-", "_"), nbytes, devices, times)


def _group_size(line: str) -> int | None:
    """Reads `replica_groups` in each of XLA's three spellings."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return listed[1].count(",") + 1
    if tiled := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(tiled[1])
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", line):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh[2])
        return math.prod(int(part or sizes[axis]) for axis, part in axes)
    return None
