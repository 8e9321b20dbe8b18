"""Prints pip constraints that hold each requirement in pyproject.toml at its floor."""

import pathlib
import re
import tomllib

project = tomllib.loads((pathlib.Path(__file__).parents[1] / "pyproject.toml").read_text())[
    "project"
]
extras = [text for extra in project["optional-dependencies"].values() for text in extra]
floors = (
    re.match(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)", text) for text in project["dependencies"] + extras
)
print(*sorted({f"{floor[1]}=={floor[2]}" for floor in floors if floor}), sep="\n")
