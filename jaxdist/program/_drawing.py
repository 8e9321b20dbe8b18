"""Describes a program to Graphviz, with each run of operations in one module as one box."""

import collections
import dataclasses
import itertools
import math
import shutil
import subprocess
from collections.abc import Mapping, Sequence

from jaxdist.program._graph import COLLECTIVES, Collective, Graph, Op
from jaxdist.program._scopes import levels
from jaxdist.program._signature import Signature
from jaxdist.program._spec import Variable
from jaxdist.program._text import byte_size, counted, printable, total_bytes

_READABLE_BOXES = 30  # The default depth is the greatest that gives no more.
_MAX_BOXES = 300  # Beyond it, Graphviz takes minutes, so neighbours are merged.
_LAYOUT_SECONDS = 60
_MAX_LINE = 90
_HEAVY = ("dot_general", "convolution")
_TELLING = frozenset({*_HEAVY, "gather", "scatter", "reduce", "sort", "exponential"})
_PLUMBING = frozenset({"broadcast_in_dim", "dynamic_broadcast_in_dim", "convert", "reshape"})

_STYLES = {
    "input": ("ellipse", "#d5ecd0"),
    "output": ("ellipse", "#d5ecd0"),
    "weights": ("cylinder", "#fff2c2"),
    "forward": ("box", "#dbe8f7"),
    "backward": ("box", "#e7ddf3"),
    "other": ("box", "#f2f2f2"),
    "collective": ("octagon", "#ffd3a8"),
    "marked": ("cylinder", "#ffb3b3"),
}


@dataclasses.dataclass(frozen=True)
class _Step:
    op: Op
    levels: tuple[str, ...]
    sent: tuple[Collective, ...]


def _steps(graph: Graph, sources: Sequence[Variable]) -> list[_Step]:
    """Returns the operations on data, leaving out constants and arithmetic on shapes."""
    data, sent, steps = {variable.name for variable in sources}, iter(graph.collectives), []
    for op in graph.ops:
        operands = tuple(itertools.islice(sent, len(op.inputs))) if op.type in COLLECTIVES else ()
        if operands or (op.type != "get_dimension_size" and not data.isdisjoint(op.inputs)):
            data.update(op.outputs)
            steps.append(_Step(op, levels(op.module), operands))
    # Linen puts the model's class at the head of every path, and a level of one is no use.
    roots = collections.Counter(step.levels[0] for step in steps if len(step.levels) > 1)
    root = next(iter(roots)) if len(roots) == 1 else ""
    if root[:1].isupper() and not any(v.name.startswith(f"{root}.") for v in sources):
        steps = [
            dataclasses.replace(s, levels=s.levels[1:]) if s.levels[:1] == (root,) else s
            for s in steps
        ]
    return steps


def _boxes(steps: Sequence[_Step], depth: int, every_op: bool) -> list[list[_Step]]:
    """Cuts the operations into runs. Being in program order, the boxes form no cycle."""
    boxes: list[list[_Step]] = []
    previous = None
    for step in steps:
        op, module = step.op, step.levels[:depth]
        control = None if module and not step.sent else (op.in_loop, op.conditional)
        key = (module, op.backward, op.type if step.sent else "", control)
        if every_op or key != previous or (not module and op.type in _HEAVY):
            boxes.append([])
        boxes[-1].append(step)
        previous = key
    return boxes


def _choose(steps: Sequence[_Step], depth: int | None) -> tuple[list[list[_Step]], int]:
    deepest = max((len(step.levels) for step in steps), default=0)
    for chosen in [depth] if depth is not None else range(deepest + 1, min(deepest, 1) - 1, -1):
        boxes = _boxes(steps, chosen, every_op=chosen > deepest)
        if len(boxes) <= _READABLE_BOXES:
            break
    merge = max(1, math.ceil(len(boxes) / _MAX_BOXES))
    starts = range(0, len(boxes), merge)
    return [[step for box in boxes[i : i + merge] for step in box] for i in starts], chosen


def _some(items: Sequence[str], most: int) -> list[str]:
    rest = len(items) - most
    return list(items) if rest <= 1 else [*items[:most], f"and {rest:,} more"]


def _box_label(box: Sequence[_Step], depth: int) -> tuple[str, list[str]]:
    """Returns a box's style and lines."""
    ops = [step.op for step in box]
    modules = list(dict.fromkeys(".".join(s.levels[:depth]) for s in box if s.levels[:depth]))
    title = " to ".join(dict.fromkeys(modules[:1] + modules[-1:]))
    counts = collections.Counter(op.target or op.type for op in ops)
    kinds = sorted(
        counts, key=lambda kind: (kind not in _HEAVY, kind not in _TELLING, kind in _PLUMBING)
    )
    what = ", ".join(kinds[:2]) + (", ..." if len(kinds) > 2 else "")
    backward = all(op.backward for op in ops)
    lines = [f"{title}, backward".removeprefix(", ") if backward else title]
    style = "backward" if backward else "forward" if title else "other"
    if sent := [operand for step in box for operand in step.sent]:
        size = byte_size(total_bytes(operand.nbytes for operand in sent))
        names = ", ".join(dict.fromkeys(operand.kind for operand in sent))
        style, lines = "collective", [names, f"{counted(len(sent), 'operand')}, {size}", title]
    else:
        lines.append(what if len(ops) == 1 else f"{len(ops):,} ops: {what}")
    for flag, noun in (("in_loop", "loop"), ("conditional", "branch")):
        inside = [getattr(op, flag) for op in ops]
        if any(inside):
            lines.append(f"in a {noun}" if all(inside) else f"has a {noun}")
    return style, [line for line in lines if line]


def _quoted(lines: Sequence[str]) -> str:
    """Returns a label in which each character is only text, whatever Graphviz would make of it."""
    shown = (line if len(line) <= _MAX_LINE else line[:_MAX_LINE] + "..." for line in lines)
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in shown) + '"'


def _node(name: str, style: str, lines: Sequence[str]) -> str:
    shape, colour = _STYLES[style]
    return f'  {name} [label={_quoted(lines)}, shape={shape}, fillcolor="{colour}"];'


def _listing(variables: Sequence[Variable]) -> list[str]:
    return _some([f"{variable.name}: {variable.type}" for variable in variables], 3)


def _weight_nodes(
    weights: Sequence[Variable], boxes: Sequence[Sequence[_Step]], marks: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Ties each weight to the forward modules that read it, or else to its first reader.

    Returns:
        Lines of the drawing, and the node that shows each weight.
    """
    readers: dict[str, dict[int, bool]] = {weight.name: {} for weight in weights}
    for i, box in enumerate(boxes):
        for step in box:
            for name in readers.keys() & step.op.inputs:
                in_model = bool(step.levels) and step.levels[0] not in ("optimizer", "exchange")
                readers[name][i] = readers[name].get(i) or (in_model and not step.op.backward)
    groups = collections.defaultdict(list)
    for weight in weights:
        found = readers[weight.name]
        shown = tuple(i for i, forward in found.items() if forward) or tuple(found)[:1]
        groups[shown, weight.name if weight.name in marks else None].append(weight)
    lines, nodes = [], {}
    for n, ((shown, marked), group) in enumerate(groups.items()):
        total = f"{len(group):,} weights, {byte_size(total_bytes(w.nbytes for w in group))}"
        label = _listing(group) if len(group) <= 2 else [_stem(group), total]
        label += [marks[marked]] if marked else []
        label += [] if shown else ["not used"]
        lines.append(_node(f"w{n}", "marked" if marked else "weights", label))
        lines += [f'  w{n} -> b{i} [color="#b8962e"];' for i in shown]
        nodes.update({weight.name: f"w{n}" for weight in group})
    return lines, nodes


def _stem(variables: Sequence[Variable]) -> str:
    """Returns what the names have in common, such as `blocks.3.*`."""
    columns = zip(*(variable.name.split(".") for variable in variables), strict=False)
    shared = [c[0] for c in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]
    return ".".join([*shared, "*"]) if shared else f"{variables[0].name}, ..."


def to_dot(graph: Graph, signature: Signature, depth: int | None, marks: Mapping[str, str]) -> str:
    """Returns Graphviz source. `marks` has a remark for each weight to show in red."""
    count = len(signature.weights)
    weights, inputs = graph.variables[:count], graph.variables[count:][: len(signature.inputs)]
    boxes, depth = _choose(_steps(graph, (*weights, *inputs)), depth)
    by_name = {variable.name: variable for variable in graph.variables}
    lines, holder = _weight_nodes(weights, boxes, marks)

    maker = {}
    for i, variable in enumerate(inputs):
        maker[variable.name] = f"i{i}"
        lines.append(_node(f"i{i}", "input", [variable.name, variable.type]))
    flows: dict[tuple[str, str], dict[str, None]] = collections.defaultdict(dict)
    styles = {}
    for i, box in enumerate(boxes):
        styles[f"b{i}"], label = _box_label(box, depth)
        lines.append(_node(f"b{i}", styles[f"b{i}"], label))
        for step in box:
            for name in step.op.inputs:
                if maker.get(name, f"b{i}") != f"b{i}":
                    flows[maker[name], f"b{i}"][name] = None
            maker.update(dict.fromkeys(step.op.outputs, f"b{i}"))
    results = collections.defaultdict(list)
    for name, output in zip(graph.results, signature.outputs, strict=True):
        results[maker.get(name, holder.get(name))].append(output)
    for n, (source, group) in enumerate(results.items()):
        label = [_stem(group), counted(len(group), "output")] if len(group) > 3 else _listing(group)
        lines.append(_node(f"o{n}", "output", label))
        lines += [f"  {source} -> o{n};"] if source else []

    # Long edges cost Graphviz the most, and those from a layer to its backward pass are longest.
    saved, large = False, len(boxes) > 2 * _READABLE_BOXES
    for (source, target), names in flows.items():
        if styles[target] == "backward" and styles.get(source) in ("forward", "other", None):
            saved, attributes = True, 'style=dashed, color="#999999", weight=0'
            if large:
                continue
        else:
            types = list(dict.fromkeys(by_name[name].type for name in names))
            attributes = f"label={_quoted([' ' + text for text in _some(types, 1)])}, weight=4"
        lines.append(f"  {source} -> {target} [{attributes}];")

    legend = ["Ovals: inputs and outputs.  Boxes: operations, by module.  ?: a dynamic size."]
    legend += (
        ["Cylinders: weights. Their later uses, as in the backward pass, are not drawn."]
        if weights
        else []
    )
    legend += ["Octagons: data sent between devices."] if graph.collectives else []
    legend += [f"{'Not drawn' if large else 'Dashed'}: values kept for the backward pass."] * saved
    hurry = ", nslimit=4" if large else ""  # It bends the edges.
    font = 'fontname="Helvetica"'
    head = [
        "digraph program {",
        f"  graph [{font}, fontsize=10, ranksep=0.25{hurry}, label={_quoted(legend)}];",
        f'  node [{font}, fontsize=11, style=filled, margin="0.12,0.05"];',
        f'  edge [{font}, fontsize=9, color="#444444", arrowsize=0.7];',
    ]
    return "\n".join([*head, *lines, "}\n"])


def has_graphviz() -> bool:
    return shutil.which("dot") is not None


def render(dot: str, kind: str) -> bytes:
    """Returns the picture in the format `kind`, such as `svg`."""
    try:
        done = subprocess.run(
            ["dot", f"-T{kind}"], input=dot.encode(), capture_output=True, timeout=_LAYOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(
            f"Graphviz did not finish in {_LAYOUT_SECONDS} s. Choose a smaller depth."
        ) from None
    if done.returncode:
        raise OSError(f"Graphviz failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
