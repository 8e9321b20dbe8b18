"""Counts the arithmetic of a compiled instruction, and the bytes that it reads and writes."""

import collections
import math

from jaxdist._compat.hlo import Computation, Instruction, Module, Shape

_READS_A_PART = ("slice", "dynamic-slice", "gather")
_WRITES_A_PART = {"dynamic-update-slice": 1, "scatter": -1}  # The operand that is written.


def flops(module: Module, among: Computation, op: Instruction) -> collections.Counter[str]:
    """Returns the FLOPs of its products, by their operands' type."""
    found = collections.Counter[str]()
    if op.opcode == "fusion":
        inner = module.computations[op.called[0]]
        for part in inner.values():
            found += flops(module, inner, part)
    elif op.opcode in ("dot", "convolution", "custom-call"):
        operands = [shape for name in op.operands for shape in among[name].results[:1]]
        if count := _multiply_adds(op, operands):
            found[operands[0].dtype] = 2 * count
    return found


def _multiply_adds(op: Instruction, operands: list[Shape]) -> int:
    if op.opcode == "dot" or "__cublas$" in op.target:
        return op.results[0].size * math.prod(operands[0].sizes[i] for i in op.contracted_axes)
    if op.opcode == "convolution" or "__cudnn$conv" in op.target:
        # cuDNN's backward calls keep the labels, and the arithmetic, of the forward one.
        kernel, output = operands[1], op.results[0]
        if op.target.endswith("BackwardInput"):
            output = operands[0]
        elif op.target.endswith("BackwardFilter"):
            kernel, output = output, kernel
        return output.size * kernel.size // max(kernel.sizes[op.dim_labels[1].index("o")], 1)
    if "__cudnn$fmha" in op.target:
        # Two products forward. Backward there are four, and the scores are computed again.
        return (5 if "Backward" in op.target else 2) * op.scores * operands[0].sizes[-1]
    return 0


def bytes_moved(module: Module, among: Computation, op: Instruction) -> float:
    """Of an array that a kernel slices, or updates in place, only that part counts."""
    if op.opcode != "fusion":
        return op.nbytes + sum(among[name].nbytes for name in op.operands)
    inner = module.computations[op.called[0]]
    users = collections.defaultdict(list)
    for part in inner.values():
        for position, name in enumerate(part.operands):
            users[name].append((part, position))

    def read(array: Instruction) -> float:
        total = 0.0
        for user, position in users[array.name]:
            if user.opcode == "bitcast":
                total += read(user)
            elif position == 0 and user.opcode in _READS_A_PART:
                total += user.nbytes
            elif position or user.opcode not in _WRITES_A_PART:
                return array.nbytes
        return min(total, array.nbytes) if users[array.name] else array.nbytes

    def written(array: Instruction) -> float:
        if array.opcode in ("tuple", "bitcast"):
            return sum(written(inner[name]) for name in array.operands)
        if array.opcode in _WRITES_A_PART:
            return inner[array.operands[_WRITES_A_PART[array.opcode]]].nbytes
        return array.nbytes

    parts = list(inner.values())
    return written(parts[-1]) + sum(read(part) for part in parts if part.opcode == "parameter")
