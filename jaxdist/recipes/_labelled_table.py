"""Reads the classifier's rows from a table: one column of labels, and numbers in the others."""

import html
import math
import os
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdist import tables

_ROW_NUMBERS = re.compile(r"(row[\W_]?)?(id|index|idx|no\.?|#)?|unnamed: 0", re.IGNORECASE)
_TOTAL = re.compile(r"((grand )?totals?|sum|average|mean):?", re.IGNORECASE)
# A terminal's colours, HTML's tags, and characters that cannot be seen.
_MARKUP = re.compile(r"\x1b\[[\d;]*m|</?[a-z]+( [^<>]*)?/?>|[\xad\u200b\u200e\u200f\u2060\ufeff]")


class LabelledTable(NamedTuple):
    x: np.ndarray
    labels: np.ndarray  # Numbers, if all are, and else strings.
    columns: tuple[str, ...]  # The names of the columns of `x`.
    left_out: tuple[str, ...]


class _Coder(dict[str, int]):
    """Numbers the labels as they come."""

    def __missing__(self, cell: str) -> int:
        if tables.is_missing(cell) and cell.lower() != "none":  # "none" is a usual class.
            raise ValueError(f"the label is missing ({cell!r}). Give it, or remove the row.")
        self[cell] = len(self)
        return self[cell]


def read_labelled_table(
    path: str | os.PathLike[str], label: str | None, ignore: Sequence[str]
) -> LabelledTable:
    content = tables.read_bytes(path)
    if label is None:
        try:
            found = f"Its header is {tables.find_layout(content, header=True).listing()}."
        except ValueError as error:
            found = f"As a table, though, {error}"
        raise ValueError(
            "it is not an .npz file. For a table, name the column of labels, as in "
            f"--label=COLUMN. {found}"
        )
    layout = tables.find_layout(content, header=True, naming=label)
    names, target, coder = layout.names or (), layout.column(label), _Coder()
    unused = {layout.column(name) for name in ignore} - {target}
    unused |= {0} if names[0] == "" else set()  # The index that pandas and R write.
    coders = {column: lambda _: 0 for column in unused} | {target: coder.__getitem__}
    try:
        blocks = list(tables.read_rows(layout, np.float32, coders))
    except ValueError as error:
        is_feature = ", column " in str(error) and "the label is" not in str(error)
        hint = " To leave a column out, pass --ignore=COLUMN." if is_feature else ""
        raise ValueError(f"{error}{hint}") from None
    lines, values = map(np.concatenate, zip(*blocks, strict=True))
    del blocks
    if (bad := ~np.isfinite(values)).any():
        row, column = np.argwhere(bad)[0]
        raise ValueError(
            f"line {lines[row]}, column {names[column]!r}: the value is {values[row, column]}. "
            "Replace it, or remove the row."
        )
    # Files are often sorted by label, so a model would learn the label from the row's number.
    unused |= {
        column
        for column, name in enumerate(names)
        if column != target and _ROW_NUMBERS.fullmatch(name) and _is_unique(values[:, column])
    }
    kept = [column for column in range(len(names)) if column not in {target, *unused}]
    if not kept:
        raise ValueError(f"it has no column to learn from. Its header is {layout.listing()}.")
    codes = values[:, target].astype(np.intp)
    return LabelledTable(
        values[:, kept],
        _labels(list(coder), codes, lines, layout.decimal_mark),
        tuple(names[column] for column in kept),
        tuple(names[column] for column in sorted(unused)),
    )


def _is_unique(column: np.ndarray) -> bool:
    return bool((column % 1 == 0).all()) and len(np.unique(column)) == len(column)


def _labels(cells: list[str], codes: np.ndarray, lines: np.ndarray, mark: str) -> np.ndarray:
    """Returns each row's label, where `codes` are positions in `cells`."""
    used, firsts, codes, counts = np.unique(codes, True, True, True)
    cells = [" ".join(unicodedata.normalize("NFC", cells[code]).split()) for code in used]
    if counts[codes[-1]] == 1 and _TOTAL.fullmatch(cells[codes[-1]]):
        raise ValueError(f"line {lines[-1]}: {cells[codes[-1]]!r} looks like a footer. Remove it.")
    if all(re.fullmatch(r"[-+]?\d{1,18}", cell) for cell in cells):
        return np.array([int(cell) for cell in cells])[codes]
    if all(re.fullmatch(rf"[-+]?\d*\{mark}?\d+([eE][-+]?\d+)?", cell) for cell in cells):
        numbers = [float(cell.replace(",", ".")) for cell in cells]
        if all(map(math.isfinite, numbers)):
            return np.array(numbers)[codes]
    _check_spellings(cells, lines[firsts])
    return np.array(cells, np.dtypes.StringDType())[codes]


def _check_spellings(labels: Sequence[str], lines: np.ndarray) -> None:
    """Refuses two spellings of what is probably one label, which would split its class."""
    seen: dict[str, tuple[str, int]] = {}
    for line, label in sorted(zip(lines, labels, strict=True)):
        first, first_line = seen.setdefault(_bare(label), (label, line))
        if label != first:
            is_case = label.casefold() == first.casefold()
            how = "letter case" if is_case else "punctuation, markup or the form of its letters"
            raise ValueError(
                f"line {line}: the label {label!r} differs from {first!r} in line {first_line} "
                f"only in {how}. Spell them alike, or if they are two classes, more unlike."
            )


def _bare(label: str) -> str:
    """Returns a label without its decoration. Signs stay, as in "A+" and "<=50K"."""
    text = html.unescape(_MARKUP.sub("", label)).strip()
    if any(unicodedata.east_asian_width(letter) == "F" for letter in text):
        text = unicodedata.normalize("NFKC", text)
    text = re.sub(r"""^(\*\*?|__?|[`'"])(.+)\1$""", r"\2", text.rstrip(".,; ")).strip()
    if not any(map(str.isalnum, text)):  # Such as ratings in stars.
        return label
    return text.casefold() if len(text) > 1 else text  # "a" and "A" may well be two classes.
