"""The numbers of a table, block by block.

`numpy.loadtxt` reads a block of plain rows. A block that it refuses goes through `csv` cell by
cell, which takes the rarer spellings or else names the line and the cell at fault.
"""

import collections
import contextlib
import io
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdist.tables import _files, _numbers
from jaxdist.tables._layout import Layout, Record, records

_BLOCK_CHARACTERS = 1 << 17
_CELL_LINES = 1000
_SWAP = str.maketrans(",.", ".,")

Coders = Mapping[int, Callable[[str], int]]


class Rows(NamedTuple):
    """Rows of one width: the line of each, from 1, and their values."""

    lines: np.ndarray
    values: np.ndarray


def read_rows(layout: Layout, dtype: Any, coders: Coders | None = None) -> Iterator[Rows]:
    """Yields all rows of data. Under a header they have its width; without one, any width.

    Args:
        layout: The table.
        dtype: The type of the values, which each must fit.
        coders: For each column of text, by position, a function from a cell to a number for it.
    """
    dtype, coders = np.dtype(dtype), coders or {}
    text, line = _files.open_text(layout.content), layout.first.line
    collections.deque(itertools.islice(text, line - 1), maxlen=0)
    while block := text.readlines(_BLOCK_CHARACTERS):
        if "".join(block).count('"') % 2:  # A cell in quotes goes on in the next line.
            for more in itertools.islice(text, _CELL_LINES):
                block.append(more)
                if more.count('"') % 2:
                    break
        if rows := _plain_block(block, line, layout, dtype, coders):
            yield rows
        else:
            yield from _cell_by_cell(block, line, layout, dtype, coders)
        line += len(block)


def _is_exact(dtype: np.dtype) -> bool:
    """Whether the type has values that a float64 cannot hold."""
    return dtype.kind in "iu" and dtype.itemsize == 8


def _plain_block(
    block: list[str], start: int, layout: Layout, dtype: np.dtype, coders: Coders
) -> Rows | None:
    """Returns a row for each line that is not empty, or None if the block has anything unusual."""
    if layout.separator == " " and not all(map(str.isascii, block)):
        return None  # NumPy would split a number at the no-break space between its thousands.
    lines = np.arange(start, start + len(block))
    if "\n" in block:
        lines = lines[[text != "\n" for text in block]]
        block = [text for text in block if text != "\n"]
    width = len(layout.names) if layout.names else None
    if layout.first.empty:  # Each row ends in a separator, so a short row has an empty cell.
        block = [text.rstrip(f"{layout.separator}\n") + "\n" for text in block]
        width = width or len(layout.first.cells)
    with contextlib.suppress(ValueError, IndexError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns of a block without rows.
        if len(block) == 1 and not coders and '"' not in block[0]:
            parts = _parts(block[0], layout.separator)
            values = np.hstack([_load([part], layout, dtype, {}) for part in parts])
        else:
            values = _load(block, layout, dtype, coders)
        if len(values) == len(lines) > 0 and width in (None, values.shape[1]):
            return Rows(lines, values)
    return None


def _parts(line: str, separator: str) -> Iterator[str]:
    """Cuts a long line between cells, since NumPy holds a whole line in many times its size."""
    start = 0
    while (end := line.find(separator, start + _BLOCK_CHARACTERS, len(line) - 64)) > 0:
        yield line[start:end]
        start = end + 1
    yield line[start:]


def _load(block: list[str], layout: Layout, dtype: np.dtype, coders: Coders) -> np.ndarray:
    swap = _SWAP if layout.decimal_mark == "," else {}
    converters: dict[int | str, Any] = {
        column: lambda cell, code=code: code(cell.translate(swap).strip())
        for column, code in coders.items()
    }
    for column, cell in enumerate(layout.first.cells if len(block) > 1 else ()):
        if cell.lower() in _numbers.BOOLEANS:
            converters.setdefault(column, lambda cell: _numbers.BOOLEANS[cell.strip().lower()])

    text = "".join(block)

    def parse(as_type: Any) -> np.ndarray:
        if as_type != np.float64 and not text.isascii():
            raise ValueError("NumPy's parser of integers takes some letters for digits.")
        return np.loadtxt(
            io.StringIO(text.translate(swap)) if swap else block,
            as_type,
            comments=None,
            delimiter=None if layout.separator == " " else layout.separator.translate(swap),
            converters=converters or None,
            quotechar='"',
            ndmin=2,
        )

    try:
        values = parse(np.uint64)  # Pixels and tokens are parsed much faster as integers.
    except ValueError:
        values = parse(dtype if _is_exact(dtype) else np.float64)
    if np.isinf(values).any() or _numbers.unfit(values, dtype).any():  # 1e999 is read as inf.
        raise ValueError("A number may not fit.")
    return values.astype(dtype)


def _cell_by_cell(
    block: Sequence[str], start: int, layout: Layout, dtype: np.dtype, coders: Coders
) -> Iterator[Rows]:
    def is_data(row: Record) -> bool:
        # Under a header, "# 1" may be a row's own text.
        is_row = bool(coders) and len(row.cells) == len(layout.first.cells)
        return bool(row.cells) and (is_row or not row.is_comment)

    exact = _is_exact(dtype)
    found = []
    for row in records(block, layout.separator, start):
        if is_data(row):
            found.append((row.line, _values(row, layout, exact, coders)))
        elif not row.cells and block[row.line - start].strip() == '""':
            raise ValueError(f"line {row.line}: the cell is empty. Give it, or remove the row.")
    for _, group in itertools.groupby(found, key=lambda pair: len(pair[1])):
        lines, values = zip(*group, strict=True)
        rows = Rows(np.array(lines), np.array(values, object if exact else np.float64))
        yield _fitted(rows, layout, dtype)


def _values(row: Record, layout: Layout, exact: bool, coders: Coders) -> list[float]:
    width = len(layout.names or layout.first.cells)
    cells = row.cells + [""] * min(row.empty, width - len(row.cells))
    if layout.names and len(cells) != width:
        split = len(cells) > width and layout.separator == ","
        text = layout.separator.join(cells[:40])
        shown = text if len(text) <= 40 else f"{text[:37]}..."
        raise ValueError(
            f"line {row.line}: the header in line {layout.header_line} is {width} wide, "
            f"but this row is {len(cells)}: {shown!r}. Give each column one value, remove any "
            "title or footer"
            + (", and write no decimal comma or thousands separator." if split else ".")
        )
    values: list[float] = []
    try:
        for column, cell in enumerate(cells):
            code = coders.get(column)
            values.append(
                code(cell) if code else _numbers.to_number(cell, layout.decimal_mark, exact)
            )
    except ValueError as error:
        is_first = row.line == layout.first.line
        hint = " If this is a title or a row of units, remove it." * (is_first and _is_words(cells))
        raise ValueError(f"{_place(layout, row.line, len(values))}: {error}{hint}") from None
    return values


def _is_words(cells: Sequence[str]) -> bool:
    given = [cell for cell in cells if not _numbers.is_missing(cell)]
    return 2 * sum(map(_numbers.is_number, given)) <= len(given) > 0


def _place(layout: Layout, line: int, column: int) -> str:
    return f"line {line}, column {repr(layout.names[column][:40]) if layout.names else column + 1}"


def _fitted(rows: Rows, layout: Layout, dtype: np.dtype) -> Rows:
    if (bad := _numbers.unfit(rows.values, dtype)).any():
        row, column = np.argwhere(bad)[0].tolist()
        value = str(rows.values[row, column]).removesuffix(".0")
        raise ValueError(
            f"{_place(layout, rows.lines[row], column)}: {value} does not fit in {dtype}."
        )
    return Rows(rows.lines, rows.values.astype(dtype))
