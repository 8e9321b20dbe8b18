"""Reads the instructions of a compiled program, which JAX shows only as text."""

import math
import re
from typing import NamedTuple

import numpy as np

_HEAD = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+?(\d+)\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")


class Shape(NamedTuple):
    dtype: str  # As XLA spells it, such as "bf16".
    bits: int
    sizes: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @property
    def nbytes(self) -> float:
        return self.size * self.bits / 8


class Instruction(NamedTuple):
    name: str
    opcode: str
    results: tuple[Shape, ...]  # A tuple's arrays, flattened.
    operands: tuple[str, ...]
    attributes: str

    @property
    def nbytes(self) -> float:
        return sum(shape.nbytes for shape in self.results)

    @property
    def called(self) -> list[str]:
        """The computations that it runs: a fusion's, a loop's body, or the branches."""
        keys = "to_apply" if self.opcode == "call" else r"body|calls|\w+_computations?"
        found = re.findall(rf"\b(?:{keys})=(\{{[^}}]*\}}|%[\w.-]+)", self.attributes)
        return _NAME.findall(" ".join(found))

    @property
    def trips(self) -> int | None:
        """The rounds of a loop, if the compiler knows them."""
        found = self._find(r'"known_trip_count":\s*\{"n":\s*"(\d+)"')
        return None if found is None else int(found)

    @property
    def target(self) -> str:
        """The library function of a custom call."""
        return self._find(r'custom_call_target="([^"]*)"') or ""

    @property
    def is_sync(self) -> bool:
        """Whether the devices wait for a collective, although it is spelt as started."""
        return '"is_sync":true' in self.attributes

    @property
    def scores(self) -> int:
        """The scores that cuDNN's attention computes. It skips those that a causal mask hides."""
        sizes = self._find(r'"intermediate_tensor_shape":.*?"dimensions":\s*\[(.*?)\]') or "0"
        is_causal = "CAUSAL" in (self._find(r'"mask_type":\s*"(\w+)"') or "")
        return math.prod(_numbers(sizes)) // (2 if is_causal else 1)

    @property
    def contracted_axes(self) -> list[int]:
        """The axes of a matrix product's left operand that are summed over."""
        return _numbers(self._find(r'lhs_contracting_dim(?:s=\{|ensions":\s*\[)([^\]}]*)') or "")

    @property
    def dim_labels(self) -> list[str]:
        """What each axis of a convolution's input, kernel and output is, as in "b01f"."""
        return re.split("_|->", self._find(r"dim_labels=([\w>-]+)") or "")

    @property
    def group(self) -> tuple[int, ...] | None:
        """The first set of devices that run a collective together; None for all of them."""
        if listed := self._find(r"(?:replica_groups|source_target_pairs)=\{\{([\d,]+)\}"):
            return tuple(_numbers(listed))
        if tiled := re.search(r"replica_groups=\[\d+,(\d+)\]<=(\S+)", self.attributes):
            return tuple(_iota(tiled[2])[: int(tiled[1])].tolist())
        mesh = re.search(r"replica_groups=mesh\[(.*?)\](.*?) \{(.*?)\}", self.attributes)
        return _group_in_mesh(*mesh.groups()) if mesh else None

    def _find(self, pattern: str) -> str | None:
        match = re.search(pattern, self.attributes)
        return match[1] if match else None


Computation = dict[str, Instruction]  # In the order in which they run. The result is the last.


class Module(NamedTuple):
    computations: dict[str, Computation]
    entry: str


def parse(text: str) -> Module:
    computations: dict[str, Computation] = {}
    current: Computation = {}
    entry = ""
    for line in text.splitlines():
        if head := _HEAD.match(line):
            current = computations[head[2]] = {}
            entry = head[2] if head[1] else entry
        elif match := _INSTRUCTION.match(line):
            name, result, opcode, operands, attributes = match.groups()
            results = tuple(
                Shape(dtype, int(bits or 8), tuple(_numbers(sizes)))
                for dtype, bits, sizes in _ARRAY.findall(result)
            )
            names = tuple(_NAME.findall(operands))
            current[name] = Instruction(name, opcode, results, names, attributes)
    if not computations.get(entry):
        raise ValueError("This version of JAX prints compiled programs in a way that is not known.")
    return Module(computations, entry)


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _iota(text: str) -> np.ndarray:
    """Reads device numbers that are written as `[4,2]T(1,0)`: a range, reshaped and transposed."""
    sizes, _, order = text.partition("T")
    numbers = np.arange(math.prod(_numbers(sizes))).reshape(_numbers(sizes))
    return numbers.transpose(_numbers(order) or range(numbers.ndim)).ravel()


def _group_in_mesh(mesh: str, order: str, chosen: str) -> tuple[int, ...]:
    """A group runs along some axes. `'x':(2)4` is the 4 that follow 2 in the factors of x."""
    sizes = {axis: int(size) for axis, size in re.findall(r"'(\w+)'=(\d+)", mesh)}
    strides = {axis: math.prod([*sizes.values()][i + 1 :]) for i, axis in enumerate(sizes)}
    places = np.zeros(1, int)
    for axis, before, part in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", chosen):
        size = int(part or sizes[axis])
        stride = strides[axis] * sizes[axis] // (int(before or 1) * size)
        places = (places[:, None] + stride * np.arange(size)).ravel()
    if "device_ids" in order:
        places = (_iota(order) if "[" in order else np.array(_numbers(order)))[places]
    return tuple(places.tolist())
