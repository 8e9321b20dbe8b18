"""Sums a program up: its signature, operations, collectives, FLOPs and memory."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxdist._compat import export as compat
from jaxdist.inspection._modules import ModuleCost, module_costs
from jaxdist.inspection._random import choose_sizes, shape_at
from jaxdist.program import (
    Collective,
    Program,
    Source,
    Variable,
    as_program,
    byte_size,
    counted,
    printable,
    total_bytes,
)

_MAX_COMPILED_OPS = 20_000  # XLA's time grows faster than the program, and a listing's must not.
_COMPILED_COLLECTIVES = ("kAllGather", "kAllReduce", "kAllToAll", "kCollective", "kReduceScatter")


@dataclasses.dataclass(frozen=True)
class Cost:
    """XLA's estimates for one call on one device. A loop's body counts once.

    Attributes:
        platform: What the program was compiled for.
        sizes: The value that each dynamic size was given.
        flops: Floating-point operations.
        argument_bytes: The memory of the weights and inputs that it reads.
        output_bytes: The memory of the outputs.
        temporary_bytes: The memory that it needs besides.
        collectives: The collective instructions left after XLA has merged some and added others.
    """

    platform: str
    sizes: dict[str, int]
    flops: int
    argument_bytes: int
    output_bytes: int
    temporary_bytes: int
    collectives: int


def _table(title: str, rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["", title]
    for row in cells:
        padded = (
            c.rjust(widths[i]) if i in right else c.ljust(widths[i]) for i, c in enumerate(row)
        )
        lines.append(f"  {'  '.join(padded)}".rstrip())
    return lines


@dataclasses.dataclass(frozen=True)
class Summary:
    """What `summarize` returns. It prints as tables.

    Attributes:
        op_counts: The number of operations of each type, commonest first.
        cost: XLA's estimates, or None if it was not asked or could not give them.
        notes: What a reader of the figures must know, such as that a loop's body counts once.
        modules: The cost of each module down to the depth that was asked for, after that of the
            whole model under ''.

    The other attributes are those of the `Program`.
    """

    inputs: tuple[Variable, ...]
    outputs: tuple[Variable, ...]
    weights: tuple[Variable, ...]
    constraints: tuple[str, ...]
    platforms: tuple[str, ...]
    num_devices: int
    op_counts: dict[str, int]
    collectives: tuple[Collective, ...]
    cost: Cost | None
    notes: tuple[str, ...]
    modules: dict[str, ModuleCost] = dataclasses.field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Returns the summary as what `json.dumps` takes."""

        def rows(variables: Sequence[Variable]) -> list[dict[str, Any]]:
            return [
                {"name": v.name, "shape": list(v.dims), "dtype": str(v.dtype), "nbytes": v.nbytes}
                for v in variables
            ]

        return {
            "inputs": rows(self.inputs),
            "outputs": rows(self.outputs),
            "weights": rows(self.weights),
            "constraints": list(self.constraints),
            "platforms": list(self.platforms),
            "num_devices": self.num_devices,
            "op_counts": self.op_counts,
            "collectives": [dataclasses.asdict(collective) for collective in self.collectives],
            "cost": self.cost and dataclasses.asdict(self.cost),
            "modules": {name: dataclasses.asdict(cost) for name, cost in self.modules.items()},
            "notes": list(self.notes),
        }

    def _collective_lines(self) -> list[str]:
        if not self.collectives:
            return ["", "Collectives: none"]
        rows = []
        for c, count in collections.Counter(self.collectives).items():
            when = [text for text, on in (("a loop", c.in_loop), ("a branch", c.conditional)) if on]
            place = f"in {' and '.join(when)}" if when else "always"
            rows.append([c.kind, f"{count} x", c.type, byte_size(c.nbytes), place, c.module])
        size = byte_size(total_bytes(collective.nbytes for collective in self.collectives))
        title = f"Collectives: {counted(len(self.collectives), 'operand')}, {size} on each device"
        return _table(title, rows, right=(1, 3))

    def _cost_lines(self) -> list[str]:
        if (cost := self.cost) is None:
            return []
        rows = [
            ["FLOPs", f"{cost.flops:,}"],
            ["memory for arguments", byte_size(cost.argument_bytes)],
            ["memory for outputs", byte_size(cost.output_bytes)],
            ["temporary memory", byte_size(cost.temporary_bytes)],
        ]
        if cost.collectives or self.collectives:
            rows.append(["collectives as compiled", str(cost.collectives)])
        at = ", ".join(f"{name}={size}" for name, size in cost.sizes.items())
        title = f"One call on one {cost.platform} device{f', with {at}' if at else ''}"
        return _table(f"{title} (XLA's estimate)", rows, right=(1,))

    def _module_lines(self) -> list[str]:
        rows = [
            [
                name or "(all)",
                f"{m.flops:,}",
                f"{m.weights:,}",
                *map(byte_size, (m.weight_bytes, m.activation_bytes)),
            ]
            for name, m in self.modules.items()
        ]
        heading = ["", "FLOPs", "weights", "their bytes", "activations"]
        return _table("Modules", [heading, *rows], right=(1, 2, 3, 4)) if rows else []

    def __str__(self) -> str:
        platforms = printable(", ".join(self.platforms)) or "any platform"
        lines = [f"A program for {platforms}, on {counted(self.num_devices, 'device')}"]
        for title, variables in (("Inputs", self.inputs), ("Outputs", self.outputs)):
            lines += _table(title, [[v.name, v.type] for v in variables] or [["none"]])
        if self.constraints:
            lines += _table("Constraints", [[constraint] for constraint in self.constraints])
        values = counted(sum(weight.size or 0 for weight in self.weights), "value")
        rows = [[weight.name, weight.type, byte_size(weight.nbytes)] for weight in self.weights]
        size = byte_size(total_bytes(weight.nbytes for weight in self.weights))
        title = f"{counted(len(rows), 'array')}, {values}, {size}" if rows else "none"
        lines += _table(f"Weights: {title}", rows, right=(2,))
        rows = [[kind, f"{count:,}"] for kind, count in self.op_counts.items()]
        lines += _table(f"Operations: {sum(self.op_counts.values()):,}", rows, right=(1,))
        lines += self._collective_lines() + self._cost_lines() + self._module_lines()
        return "\n".join([*lines, *([""] if self.notes else []), *map(printable, self.notes)])


def _cost(program: Program, sizes: dict[str, int]) -> Cost:
    if len(program.ops) > _MAX_COMPILED_OPS:
        raise ValueError(f"Only programs of up to {_MAX_COMPILED_OPS:,} operations are compiled.")
    weights, inputs = (
        [jax.ShapeDtypeStruct(shape_at(v, sizes), v.dtype) for v in group]
        for group in (program.weights, program.inputs)
    )
    compiled = program._runner.compile(weights, inputs)
    memory, opcodes = compiled.memory_analysis(), compat.compiled_opcodes(compiled)
    return Cost(
        jax.export.default_export_platform(),
        sizes,
        max(0, int((compiled.cost_analysis() or {}).get("flops", 0))),
        memory.argument_size_in_bytes,
        memory.output_size_in_bytes,
        memory.temp_size_in_bytes,
        sum(op.startswith(_COMPILED_COLLECTIVES) and not op.endswith("Done") for op in opcodes),
    )


def summarize(
    source: Source,
    *,
    cost: bool = True,
    depth: int | None = None,
    batch_size: int | None = None,
    sizes: Mapping[str, int] | None = None,
    function: str | None = None,
) -> Summary:
    """Lists a program's inputs, outputs, weights, operation counts, collectives and cost.

    Args:
        source: A program, or the path of a program file or a bundle.
        cost: Whether to compile it, for FLOPs and memory. Where that fails, a note says why.
        depth: How many levels of modules to list with their costs; `blocks.3` is one level.
        batch_size: The size of dynamic leading axes in those figures. By default 1.
        sizes: Other dynamic sizes by name. By default 8, or the least that is allowed.
        function: Which function to use, of a bundle that has several.

    Examples:
        >>> from jaxdist import InputSpec
        >>> program = Program.trace(lambda x: x @ x, InputSpec([4, 4]))
        >>> summary = summarize(program)
        >>> summary.op_counts, summary.cost.flops
        ({'dot_general': 1}, 128)
    """
    if depth is not None and depth < 1:
        raise ValueError(f"depth must be at least 1, not {depth}.")
    program = as_program(source, function)
    notes, estimate = [], None
    if any(op.in_loop for op in program.ops):
        notes.append(
            "Operation counts, collective bytes and FLOPs count a loop body once, however often "
            "it runs."
        )
    if any(op.conditional for op in program.ops):
        notes.append("Operation counts and collective bytes include every branch, taken or not.")
    if program.state:
        notes.append(f"Each call changes these weights: {', '.join(program.state)}.")
    if batch_size is not None or sizes:
        choose_sizes(program, batch_size, sizes)  # The caller's mistake is an error, not a note.
    if cost:
        try:
            estimate = _cost(program, choose_sizes(program, batch_size, sizes))
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            notes.append(f"FLOPs and memory are unknown. {str(error).splitlines()[0]}")
    modules = {}
    if depth is not None:
        chosen = choose_sizes(program, batch_size, sizes)
        modules = module_costs(program, chosen, depth)
        at = ", ".join(f"{name}={size}" for name, size in chosen.items())
        notes.append(
            f"The modules' figures are counted before XLA fuses anything{at and f', with {at}'}."
        )
    kinds = collections.Counter(f"{op.type} {op.target}".strip() for op in program.ops)
    return Summary(
        program.inputs,
        program.outputs,
        program.weights,
        program.constraints,
        program.platforms,
        program.num_devices,
        dict(kinds.most_common()),
        program.collectives,
        estimate,
        tuple(notes),
        modules,
    )
