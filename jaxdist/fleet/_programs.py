"""Program files under Paddle's names."""

import os
import pathlib
from collections.abc import Mapping

from jaxdist import inspection, program
from jaxdist.program import Program, Source

Path = str | os.PathLike[str]


def load_program(model_filename: Path, is_text: bool = False) -> Program:
    """Opens a StableHLO file or a bundle, as `jaxdist.load_program` does. Paddle's are not read.

    Args:
        model_filename: The file, or the bundle's folder.
        is_text: Unused: the content shows the format.
    """
    return program.load_program(model_filename)


def save_program(
    program: Program, model_filename: Path = "__model__", is_text: bool = False
) -> None:
    """Writes a program, without its weights, as StableHLO text or bytecode under any name."""
    inspection.convert(program, model_filename, text=bool(is_text))


def draw(source: Source, folder: Path, name: str, marks: Mapping[str, str] | None = None) -> None:
    """Writes `<name>.dot` and `<name>.pdf`."""
    for suffix in (".dot", ".pdf"):
        inspection.draw(source, pathlib.Path(folder, name + suffix), marks=marks)
