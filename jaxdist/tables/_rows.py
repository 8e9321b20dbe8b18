"""The rows of a table, block by block, as text or as numbers."""

import decimal
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdist.tables import _files, _numbers
from jaxdist.tables._columns import Column, features
from jaxdist.tables._layout import Table, is_comment, split
from jaxdist.tables._numbers import unfit

_SWAP = {".": {}, ",": str.maketrans(",.", ".,")}
_PIECE = 1 << 18
_NOT_FINITE = re.compile(r"(?i)[-+\u2212]?(nan|inf|infinity)")


class Chunk(NamedTuple):
    """Rows of one width: the line of each, from 1, and their values."""

    lines: np.ndarray
    values: np.ndarray


def read_cells(layout: Table) -> Iterator[Chunk]:
    """Yields all rows of data as strings. Under a header they have its width, and else any."""
    for block in (blocks := _files.text_blocks(layout.content)):
        yield from _cells(layout, split(block, blocks, layout.separator), has_text=True)


def read_rows(
    layout: Table, dtype: Any, chosen: Any = slice(None), columns: Sequence[Column] = ()
) -> Iterator[Chunk]:
    """Yields the `chosen` cells of all rows as `dtype`, or what `columns` make of those cells."""
    places = np.arange(len(layout.names or layout.head[0].cells))[chosen].tolist()
    has_text = 0 not in places or any(column.categories for column in columns)
    converters = _converters(layout, places, columns)
    for block in (blocks := _files.text_blocks(layout.content)):
        found = _plain(layout, *block, converters, chosen, None if columns else dtype)
        if not found:
            parts = _cells(layout, split(block, blocks, layout.separator), has_text)
            found = [_parsed(layout, cells, np.dtype(dtype), chosen, columns) for cells in parts]
        for lines, values in found:
            values = features(columns, values) if columns else values
            yield Chunk(lines, values.astype(dtype, copy=False))


def _converters(layout: Table, places: list[int], columns: Sequence[Column]) -> dict[Any, Any]:
    """Returns a quick function from a cell to a number, for each column that is not just digits."""
    words, swap = _numbers.USUAL_WORDS, _SWAP[layout.decimal_mark]
    found: dict[int, Any] = dict.fromkeys({*range(len(layout.names or ()))} - {*places}, len)
    worded = {place for place, cell in enumerate(layout.head[0].cells) if cell in words}
    for place, column in zip(places, columns or [Column("")] * len(places), strict=True):
        if column.categories:
            codes = {c.translate(swap): i for i, c in enumerate(column.categories)}
            found[place] = ({"": np.nan, "NA": np.nan, "?": np.nan} | codes).__getitem__
        elif column.marks_missing or place in worded:
            found[place] = lambda c: words[c] if c in words else float(c.replace("_", "?"))
    return found


def _plain(
    layout: Table, start: int, text: str, converters: dict[Any, Any], chosen: Any, dtype: Any
) -> list[Chunk]:
    """Reads a block with nothing unusual, much faster than `csv`. With no `dtype`, gaps pass."""
    first, swap, separator = layout.head[0], _SWAP[layout.decimal_mark], layout.separator
    width = len(layout.names or first.cells) if layout.names or first.ends_empty else None
    text = text.replace(f"{separator}\n", "\n") if first.ends_empty and not converters else text
    is_odd = text.count('"') % 2 or (converters and "total" in text.lower()) or text.isspace()
    if start < first.line or is_odd or (separator == " " and not text.isascii()):
        return []
    # NumPy holds a line in many times its size, so a long one is cut between its cells.
    cuts = re.finditer(rf"(.{{{_PIECE}}}.*?|.+)(?:{re.escape(separator)}(?= *\S)|$)", text)
    is_long = len(text) > _PIECE and text.count("\n") == 1
    is_cut = is_long and not (converters or layout.names or '"' in text)
    lines = [text] if is_cut else text.translate(swap).split("\n")
    pieces, found = [], start + np.flatnonzero(list(map(bool, lines)))
    delimiter = separator.translate(swap).strip(" ") or None
    for part in ([cut[1].translate(swap)] for cut in cuts) if is_cut else [lines]:
        try:
            values = np.loadtxt(part, float, None, delimiter, converters, quotechar='"', ndmin=2)
        except ValueError:
            return []
        if len(values) != len(found) or (width not in (None, values.shape[1]) and not is_cut):
            return []
        gaps = np.isnan(values := values[:, chosen])
        is_lost = (gaps.all(axis=1) if dtype is None else gaps | unfit(values, dtype)).any()
        if is_lost or (np.abs(values) >= 2**53).any():
            return []
        pieces.append(values.astype(dtype))
    return [Chunk(found, np.hstack(pieces))]


def _cells(layout: Table, rows: Iterator[tuple[int, list[str]]], has_text: bool) -> Iterator[Chunk]:
    width, kept = len(layout.names or layout.head[0].cells), []
    first = layout.header_line + 1 if layout.header_line else layout.head[0].line
    for line, row in rows:
        is_empty = not any(map(str.strip, row)) and (row != [""] or width > 1)
        # In a column of text, "# 1" may be a row's own text.
        if line < first or is_empty or (is_comment(row) and not (has_text and len(row) == width)):
            continue
        while len(row) > width and not row[-1].strip():
            row.pop()
        if layout.names and len(row) != width:
            header = f"header in line {layout.header_line}" if layout.header_line else "input"
            raise ValueError(
                f"line {line}: the {header} is {width} wide, but this row is {len(row)}: "
                f"{layout.separator.join(row[:40])[:40]!r}. Give each column one cell, remove any "
                "title or footer, and put a cell that has the separator in quotes."
            )
        kept.append((line, row))
    for _, group in itertools.groupby(kept, key=lambda pair: len(pair[1])):
        lines, cells = zip(*group, strict=True)
        yield Chunk(np.array(lines), np.array(cells, object))


def _parsed(
    layout: Table, rows: Chunk, dtype: np.dtype, chosen: Any, columns: Sequence[Column]
) -> Chunk:
    cells, mark = rows.values[:, chosen], layout.decimal_mark
    places, last = np.arange(rows.values.shape[1])[chosen], rows.values[-1, 0].strip()
    is_total = 0 not in places and re.fullmatch(r"(?i)(grand )?totals?:?", last)
    if is_total and sum(row.cells[0] == last for row in layout.head) < 2:
        raise ValueError(f"line {rows.lines[-1]}: {last!r} looks like a footer. Remove the row.")
    words = [i for i, column in enumerate(columns) if column.categories]
    values, numeric = np.empty(cells.shape), np.delete(np.arange(cells.shape[1]), words)
    values[:, numeric] = _numbers.parse(cells[:, numeric].flat, mark).reshape(len(cells), -1)
    for i in words:
        values[:, i] = columns[i].parse(cells[:, i], mark)

    def error(row: int, i: int, problem: str) -> ValueError:
        if rows.lines[row] == layout.head[0].line and not layout.header_line:
            problem += " If this row is a title, remove it. If it is a header, pass --header."
        return ValueError(f"{layout.place(rows.lines[row], places[i])}: {problem}")

    for row, i in np.argwhere(~np.isfinite(values)).tolist():
        cell = cells[row, i].strip()
        if not (_numbers.is_missing(cell) if columns else _NOT_FINITE.fullmatch(cell)):
            raise error(row, i, (columns[i] if columns else Column("")).problem(cell, mark))
    if dtype.kind in "iu" and (large := np.isfinite(values) & (abs(values) >= 2**53)).any():
        values = values.astype(object)  # A float64 lacks their last digits.
        values[large] = [int(decimal.Decimal(_numbers.spelled(c, mark))) for c in cells[large]]
    for row, i in np.argwhere(unfit(values, dtype))[:1].tolist():
        raise error(row, i, f"{str(values[row, i]).removesuffix('.0')} does not fit in {dtype}.")
    return Chunk(rows.lines, values)
