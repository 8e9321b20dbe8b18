"""How a table's columns become a model's input, and the file in a bundle that records it."""

import dataclasses
import json
import os
import pathlib
import reprlib
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdist.tables import _numbers
from jaxdist.tables._layout import folded

_FILE, _FORMAT, _MAX_BYTES = "table.json", 2, 64 << 20


@dataclasses.dataclass(frozen=True)
class Column:
    """A column of numbers or categories, and the values that a model gets for it."""

    name: str
    categories: tuple[str, ...] = ()  # Each has a value of its own, 1 or 0.
    offset: float = 0.0  # It is subtracted before a number is rounded to float32.
    fill: float = 0.0  # The number for a missing cell.
    marks_missing: bool = False  # Whether a last value is 1 for a missing cell.

    @property
    def width(self) -> int:
        return (len(self.categories) or 1) + self.marks_missing

    def parse(self, cells: Collection[str], decimal_mark: str) -> np.ndarray:
        """Returns each cell's number or the position of its category, or else NaN."""
        if not self.categories:
            return _numbers.parse(cells, decimal_mark)
        codes = {key(c): i for key in (folded, str) for i, c in enumerate(self.categories)}
        known = {c: codes.get(c.strip(), codes.get(folded(c), np.nan)) for c in set(cells)}
        return np.array([known[cell] for cell in cells], float)

    def problem(self, cell: str, decimal_mark: str) -> str:
        """Says why `parse` has no finite number for a stripped cell."""
        if self.categories:
            known = reprlib.repr(list(self.categories))
            return f"the model knows {known}, but not {cell[:40]!r}. Use one, or leave a gap."
        return _numbers.problem(cell, decimal_mark)


def features(columns: Sequence[Column], values: np.ndarray) -> np.ndarray:
    """Returns the model's input for rows of what `Column.parse` gives."""
    facts = [(c.width, c.offset, c.fill, not c.categories, c.marks_missing) for c in columns]
    widths, offsets, fills, is_number, marks = map(np.array, zip(*facts, strict=True))
    ends, gaps = np.cumsum(widths), np.isnan(values)
    for i in np.flatnonzero(gaps.any(axis=0) & ~marks).tolist():
        message = f"The column {columns[i].name!r} has gaps, which the model never saw in training."
        warnings.warn(message, stacklevel=1)
    result, starts = np.zeros((len(values), ends[-1]), np.float32), ends - widths
    result[:, starts[is_number]] = (np.where(gaps, fills, values) - offsets)[:, is_number]
    rows, places = np.nonzero(~gaps & ~is_number)
    result[rows, starts[places] + values[rows, places].astype(np.intp)] = 1
    result[:, ends[marks] - 1] = gaps[:, marks]
    return result


def write_columns(
    bundle: str | os.PathLike[str], columns: Mapping[str, Sequence[Column]], classes: Sequence[Any]
) -> None:
    """Records each input's columns, and the label that each logit stands for."""
    stored = {"format": _FORMAT, "columns": columns, "classes": classes}
    partial = pathlib.Path(bundle, f".{_FILE}.partial")
    partial.write_text(json.dumps(stored, indent=2, default=dataclasses.asdict) + "\n")
    partial.replace(partial.with_name(_FILE))


def read_columns(bundle: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns each input's `Column`s, or in format 1 their names, if the bundle has them."""
    return _read(bundle)[0]


def read_classes(bundle: str | os.PathLike[str]) -> list[str | int]:
    """Returns the label of each logit, if the bundle has them."""
    return _read(bundle)[1]


def _column(stored: Any) -> Column:
    name, categories, offset, fill, marks = dataclasses.astuple(Column(**stored))
    return Column(str(name), (*map(str, categories),), float(offset), float(fill), bool(marks))


def _read(bundle: str | os.PathLike[str]) -> tuple[dict[str, Any], list[str | int]]:
    path = pathlib.Path(bundle, _FILE).expanduser()
    if not path.is_file():
        return {}, []
    try:
        with path.open("rb") as file:
            stored = json.loads(file.read(_MAX_BYTES))
        if stored["format"] <= _FORMAT:
            read = str if stored["format"] == 1 else _column
            columns = {name: list(map(read, each)) for name, each in stored["columns"].items()}
            return columns, list(stored["classes"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError(f"{path} is damaged. Restore it, or run jaxdist train again.") from None
    raise ValueError(f"{path} has format {stored['format']}. Upgrade jaxdist.")
