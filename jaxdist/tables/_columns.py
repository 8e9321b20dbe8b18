"""The file in a bundle's folder that names the columns and classes of the table it learnt from."""

import json
import os
import pathlib
from collections.abc import Mapping, Sequence

FILE = "table.json"
_FORMAT = 1
_MAX_BYTES = 64 << 20


def write_columns(
    bundle: str | os.PathLike[str], columns: Mapping[str, Sequence[str]], classes: Sequence[object]
) -> None:
    """Records the names of each input's columns, and the label that each logit stands for."""
    text = json.dumps({"format": _FORMAT, "columns": columns, "classes": classes}, indent=2)
    partial = pathlib.Path(bundle, f".{FILE}.partial")
    partial.write_text(text + "\n")
    partial.replace(partial.with_name(FILE))


def read_columns(bundle: str | os.PathLike[str]) -> dict[str, list[str]]:
    """Returns the names of each input's columns, as far as the bundle has them."""
    path = pathlib.Path(bundle, FILE).expanduser()
    if not path.is_file():
        return {}
    try:
        with path.open("rb") as file:
            stored = json.loads(file.read(_MAX_BYTES))
        if stored["format"] <= _FORMAT:
            return {name: list(map(str, names)) for name, names in stored["columns"].items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError(
            f"{path} is damaged. Restore it, or remove it to have columns taken in order."
        ) from None
    raise ValueError(f"{path} has format {stored['format']}. Upgrade jaxdist.")
