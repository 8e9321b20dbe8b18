"""Reads the classifier's rows from a table, and decides what each of its columns is."""

import os
import re
import reprlib
import shlex
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdist import tables

_FEW, _MAX_CATEGORIES = 10, 256
_TEXT = np.dtype("T")  # Strings of any length.
_ID = re.compile(r"(?i:(row.?)?(id|index|idx|no\.?|#|names)?|unnamed: 0|.*[\W_]id)|.*[a-z]I[dD]")
_COUNTER = re.compile(r"(?i).*(id|index|no|nr|num|number|row|obs|case)\.?|id.*")
# Numbers such as $1,200, 12% and 1.5 kg, but neither the date 1.2.2024 nor 1st or 2B.
_SIGNED = re.compile(r"(?!\d+\.\d+\.\d{4})[^\w<>]{0,3}\d[\d.,'\u2019\s]*+[^\w+]?")
_UNIT = re.compile(r"-?\d[\d.,]*+(?!(st|nd|rd|th|[A-Z])$)\s?[^\d\s+]{1,4}")
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum|average|mean):?")


class _ColumnCells(NamedTuple):
    layout: tables.Table
    place: int
    lines: np.ndarray
    texts: list[str]

    def error(self, row: int, problem: str) -> ValueError:
        return ValueError(f"{self.layout.place(self.lines[row], self.place)}: {problem}")


def read_labelled_table(
    path: str | os.PathLike[str], label: str | None, ignore: Sequence[str], keep: Sequence[str]
) -> tuple[np.ndarray, np.ndarray, tuple[tables.Column, ...], tuple[tuple[str, str], ...]]:
    """Returns the model's input, the labels, the columns used, and what was done with each."""
    layout = tables.find_layout(tables.read_bytes(path), True, [label] if label else [])
    if label is None:
        raise ValueError(
            "it is not an .npz file. For a table, name the column of labels, as in "
            f"--label=COLUMN. Its header is {layout.listing()}."
        )
    target = layout.column(label)
    ignored, kept = set(map(layout.column, ignore)), set(map(layout.column, keep))
    blocks = [(rows.lines, rows.values.astype(_TEXT)) for rows in tables.read_cells(layout)]
    lines = np.concatenate([lines for lines, _ in blocks])
    used: list[tuple[tables.Column, np.ndarray]] = []
    treatment, faults = [], {}
    for place, name in enumerate(names := layout.names or ()):
        texts = [text for _, block in blocks for text in block[:, place].tolist()]
        cells = _ColumnCells(layout, place, lines, texts)
        try:
            if place == target:
                labels, found = _labels(cells, name), "the label"
            elif place in ignored:
                found = "left out"
            else:
                read = _column(cells, name, place in kept)
                used += [] if isinstance(read, str) else [read]
                found = read if isinstance(read, str) else _describe(*read)
            treatment.append((name, found))
        except ValueError as error:
            faults[name] = str(error)
    if faults:
        # A faulty label often shows a row that is no data, which explains the other faults.
        first = [faults.pop(names[target])] if names[target] in faults else []
        flags = [shlex.quote(f"--ignore={name}") for name in faults]
        advice = f" To leave out what cannot be used, pass {' '.join(flags)}" * bool(flags)
        raise ValueError("\n".join([*first, *faults.values()]) + advice)
    if not used:
        found = "; ".join(f"{name!r} is {what}" for name, what in treatment[:_FEW])
        raise ValueError(f"it has no column to learn from: {found}.")
    if len(lines) * (width := sum(column.width for column, _ in used)) > 1 << 30:
        raise ValueError(f"its rows of {width:,} values take over 4 GiB. Give a part of it.")
    x = np.hstack([tables.features([column], values[:, None]) for column, values in used])
    return x, labels, tuple(column for column, _ in used), tuple(treatment)


def _column(cells: _ColumnCells, name: str, keep: bool) -> tuple[tables.Column, np.ndarray] | str:
    """Returns how a column is read and its values, or else why it is left out."""
    column, mark = tables.Column(name), cells.layout.decimal_mark
    if not name and not cells.place:
        return "left out, as the rows' index"
    values = column.parse(cells.texts, mark)
    odd = {row: cells.texts[row].strip() for row in np.flatnonzero(~np.isfinite(values)).tolist()}
    words = {row: text for row, text in odd.items() if not tables.is_missing(text)}
    numbers = np.unique(values[np.isfinite(values)])
    if not words:
        if not len(numbers):
            return "left out, as it is empty"
        # Files are often sorted by label, so a model would learn the label from the row's number.
        is_id = _ID.fullmatch(name) and len(numbers) > 0.9 * len(values)
        is_count = _COUNTER.fullmatch(name) and len(numbers) == len(values) == np.ptp(numbers) + 1
        if (is_id or is_count) and not keep and (numbers % 1 == 0).all():
            return "left out, as an identifier"
        return _numeric(cells, name, values, keep), values
    distinct, count = set(words.values()), len(values) - len(odd) + len(words)
    kinds = len(distinct) + len(numbers)
    is_few = kinds <= _MAX_CATEGORIES and (2 * kinds <= count or kinds < min(count, 2 * _FEW))
    # A measurement with a faulty cell is no category, but 0, 1, 2 and "3+" are.
    is_measured = len(numbers) > _FEW or (numbers % 1).any() or len(words) <= max(1, count / 100)
    is_faulty = len(numbers) and is_measured and len(distinct) <= max(5, len(numbers) / 10)
    dressed = [w for w in distinct if _SIGNED.fullmatch(w) or (kinds > 4 and _UNIT.fullmatch(w))]
    if is_faulty or 2 * len(dressed) > len(distinct):
        row, text = next(iter(words.items()))
        advice = " If this is a row of units, remove it." * (row == 0 and len(words) == 1)
        raise cells.error(row, column.problem(text, mark) + advice)
    if not is_few:
        return f"left out, as text with {kinds:,} different values"
    has_gaps = any(tables.is_missing(text, in_text=True) for text in odd.values())
    column = tables.Column(name, tuple(sorted(_spellings(cells))), marks_missing=has_gaps)
    return column, column.parse(cells.texts, mark)


def _numeric(cells: _ColumnCells, name: str, values: np.ndarray, keep: bool) -> tables.Column:
    if (large := np.flatnonzero(tables.unfit(values, np.float32))).size:
        raise cells.error(int(large[0]), f"{values[large[0]]} does not fit in float32.")
    given = values[~np.isnan(values)]
    numbers, median, offset = np.unique(given), float(np.median(given)), 0.0
    count = len(set(cells.texts)) if abs(median) >= 2**53 else len(numbers)
    # Timestamps differ only in digits that float32 lacks.
    if len(np.unique(numbers.astype(np.float32))) < count and abs(median) > 2 * np.ptp(numbers):
        offset = 0.0 if keep else median
    apart = len(np.unique((numbers - offset).astype(np.float32)))
    if 2 * apart < count - 1 and not keep:
        raise ValueError(
            f"column {name!r}: float32 tells only {apart:,} of its {count:,} values "
            "apart. Subtract what they have in common, or pass --keep for it to round them."
        )
    return tables.Column(name, (), offset, median, marks_missing=len(given) < len(values))


def _describe(column: tables.Column, values: np.ndarray) -> str:
    known = column.categories
    text = f"categories ({len(known)}), {reprlib.repr(list(known))}" if known else "numbers"
    text += f", less {column.offset:.16g}" * bool(column.offset)
    filled = "" if known else f"filled with {column.fill:.6g} and "
    return text + f"; {np.isnan(values).sum():,} missing, {filled}marked" * column.marks_missing


def _labels(cells: _ColumnCells, name: str) -> np.ndarray:
    texts = cells.texts
    spellings = {text: _tidy(text) for text in dict.fromkeys(texts)}
    for text, label in spellings.items():
        if tables.is_missing(label, in_text=True):
            problem = f"the label is missing ({label!r}). Give it, or remove the row."
            raise cells.error(texts.index(text), problem)
        is_odd = label == name or (text == texts[-1] and _TOTAL.fullmatch(label))
        if is_odd and texts.count(text) == 1:
            problem = f"{label!r} looks like a footer or a second header. Remove the row."
            raise cells.error(texts.index(text), problem)
    # Codes such as 010 and 0010 are text.
    number = rf"[-+]?(?!0\d)\d*\{cells.layout.decimal_mark}?\d+([eE][-+]?\d+)?"
    if all(re.fullmatch(r"[-+]?(?!0\d)\d{1,18}", label) for label in spellings.values()):
        return np.array([int(spellings[text]) for text in texts])
    if all(re.fullmatch(number, label) and len(label) < 16 for label in spellings.values()):
        return tables.Column(name).parse(texts, cells.layout.decimal_mark)
    _spellings(cells)
    return np.array([spellings[text] for text in texts], _TEXT)


def _tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _spellings(cells: _ColumnCells) -> list[str]:
    """Returns a column's different values. Two spellings of one would split it, and are refused."""
    seen: dict[str, tuple[str, str]] = {}
    for text in dict.fromkeys(cells.texts):
        if tables.is_missing(value := _tidy(text), in_text=True):
            continue
        # Signs stay, as in "A+" and "<=50K", and "a" and "A" may well be two values.
        bare = "".join(c for c in value if unicodedata.category(c) != "Cf").strip(".,;*_`'\" ")
        key = tables.folded(bare) if len(bare) > 1 else bare or value
        first, first_text = seen.setdefault(key, (value, text))
        if value != first:
            line = cells.lines[cells.texts.index(first_text)]
            problem = f"{value!r} differs from {first!r} in line {line} only in letter case or "
            raise cells.error(cells.texts.index(text), f"{problem}punctuation. Spell them alike.")
    return [value for value, _ in seen.values()]
