"""Writes a program in other forms: text or binary, listings, and drawings."""

import os
import pathlib
from collections.abc import Mapping
from typing import Any

from jaxdist.inspection._onnx import to_onnx
from jaxdist.program import Program, Source, Variable, as_program, has_graphviz, render, write_whole


def convert(
    source: Source,
    destination: str | os.PathLike[str],
    *,
    text: bool | None = None,
    function: str | None = None,
) -> pathlib.Path:
    """Writes a program as text for `.mlir` or as binary for `.mlirbc`, and returns the path.

    Names and signature are kept. A bundle's gradient is not, since the copy may be edited. For
    `.onnx`, it calls `to_onnx`.

    Args:
        source: A program, or the path of a program file or a bundle.
        destination: The file to write.
        text: Whether to write text, whatever the suffix.
        function: Which function to use, of a bundle that has several.
    """
    if os.fspath(destination).lower().endswith(".onnx") and text is None:
        if isinstance(source, Program):
            raise ValueError("A program holds no weights, which ONNX needs. Give a bundle's path.")
        return to_onnx(source, destination, function=function).files[0]
    as_program(source, function).save(destination, text=text)
    return pathlib.Path(destination)


def _variable_row(variable: Variable) -> dict[str, Any]:
    return {
        "name": variable.name,
        "shape": str(variable.shape),
        "lod_level": variable.lod_level,
        "dtype": str(variable.dtype),
        "type": "weight" if variable.persistable else "tensor",
    }


def write_logs(
    source: Source, directory: str | os.PathLike[str], *, function: str | None = None
) -> list[pathlib.Path]:
    """Writes `ops.log`, `vars_all.log` and `vars_persistable.log`, and returns their paths.

    Each has a heading and then a Python dict on each line, which `ast.literal_eval` reads.
    `function` chooses one of a bundle that has several.
    """
    program = as_program(source, function)
    ops = (
        {
            "type": op.type,
            "input_arg_names": str(list(op.inputs)),
            "output_arg_names": str(list(op.outputs)),
            "module": op.module,
        }
        for op in program.ops
    )
    paths = []
    for name, heading, rows in (
        ("ops.log", "ops:", ops),
        ("vars_all.log", "all vars:", map(_variable_row, program.variables)),
        ("vars_persistable.log", "persistable vars:", map(_variable_row, program.weights)),
    ):
        paths.append(pathlib.Path(directory, name))
        write_whole(paths[-1], "\n".join([heading, *map(repr, rows), ""]).encode())
    return paths


def draw(
    source: Source,
    path: str | os.PathLike[str],
    *,
    depth: int | None = None,
    marks: Mapping[str, str] | None = None,
    function: str | None = None,
) -> pathlib.Path:
    """Draws a program as `.pdf`, `.svg`, `.png` or `.dot`, and returns the path.

    Args:
        source: A program, or the path of a program file or a bundle.
        path: The file to write. Its suffix chooses the format.
        depth: How many levels of modules to open. See `Program.to_dot`.
        marks: A remark for each weight to show in red, such as a `Report`'s problems.
        function: Which function to use, of a bundle that has several.

    Raises:
        FileNotFoundError: Graphviz is needed and missing. The `.dot` file is written beside `path`.
    """
    path = pathlib.Path(path)
    kind = path.suffix.lower().removeprefix(".")
    if kind not in ("dot", "pdf", "png", "svg"):
        raise ValueError(f"Name {path} with .pdf, .svg, .png or .dot to choose the format.")
    dot = as_program(source, function).to_dot(depth, marks=marks)
    if kind != "dot" and not has_graphviz():
        write_whole(path.with_suffix(".dot"), dot.encode())
        raise FileNotFoundError(
            f"Wrote {path.with_suffix('.dot')}, but {path.name} needs Graphviz's `dot` command. "
            "Install it with `apt install graphviz` or `brew install graphviz`."
        )
    write_whole(path, dot.encode() if kind == "dot" else render(dot, kind))
    return path
