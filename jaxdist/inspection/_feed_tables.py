"""Cuts the rows of a table into the samples of one input."""

import dataclasses
import math
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdist import tables
from jaxdist.program import Variable, counted

# A line that is one number, whose commas are a decimal mark or separate thousands.
_THOUSANDS = rb"[-+]?\d{1,3}(?:,\d{3})*(?:\.\d+)?"
_DECIMAL_COMMA = rb"[-+]?\d+(?:,\d+(?:[eE][-+]?\d+)?)?"


@dataclasses.dataclass(frozen=True)
class Reading:
    """What is known of a feed, apart from its input's shape and type."""

    header: bool | None = None
    others: Collection[str] = ()  # The names of the program's other inputs.
    columns: Sequence[str] = ()  # The names of this input's columns, in order.


def read_table(content: bytes, variable: Variable, reading: Reading) -> np.ndarray:
    """Returns the input's value."""
    header = reading.header
    naming = reading.columns[0] if reading.columns and header is not False else None
    layout = tables.find_layout(content, header=header, naming=naming)
    if variable.lod_level > 1:
        raise ValueError(
            f"text cannot give the several dynamic sizes of input {variable.name!r}, which is "
            f"{variable.type}. Use a .npy file."
        )
    sample = [size if isinstance(size, int) else -1 for size in variable.shape[1:]]
    width, is_sequence = abs(math.prod(sample)), -1 in sample
    chosen: Any = slice(None)
    coders = {}
    if layout.names is not None:
        chosen = _chosen_columns(layout, variable.name, reading)
        _check_header_width(layout, len(chosen), variable, width, is_sequence)
        coders = dict.fromkeys(set(range(len(layout.names))) - set(chosen), lambda _: 0)
    elif width == 1:
        _check_commas(layout, variable)

    blocks = tables.read_rows(layout, variable.dtype, coders)
    if layout.names is not None and len(layout.names) == 1:
        blocks = _without_gaps(blocks, layout.header_line)
    data = bytearray()  # It grows in place, where joining blocks would need a copy.
    lines = first_count = 0
    for rows in blocks:
        if layout.names is None:
            first_count = first_count or rows.values.shape[1]
            _check_line_width(layout, rows, first_count, variable, width, is_sequence)
        data += np.ascontiguousarray(rows.values[:, chosen]).view(np.uint8).data
        lines += len(rows.lines)
    if header is None and layout.names is None and lines > 1:
        _check_not_column_numbers(layout)
    flat = np.frombuffer(data, variable.dtype)
    if not variable.shape and flat.size == 1:
        return flat.reshape(())
    return flat.reshape(lines if is_sequence else -1, *sample)


def _takes(variable: Variable, width: int, is_sequence: bool) -> str:
    multiple = "a multiple of " if is_sequence else ""
    return f"each sample of input {variable.name!r} ({variable.type}) takes {multiple}{width}"


def _chosen_columns(layout: tables.Layout, own: str, reading: Reading) -> np.ndarray:
    """Returns where the input's values are: by name if it has names, and else in order."""
    names = layout.names or ()
    # pandas and R write the rows' index as a first column that has no name.
    positions = np.arange(int(names[0] == ""), len(names))
    numbers = [re.fullmatch(r"(\D*)(\d{1,9})\]?", names[i]) for i in positions]
    if reading.columns and not all(number and not number[1] for number in numbers):
        return np.array([layout.column(name) for name in reading.columns])
    _check_names(layout, own, reading.others)
    if len({number and number[1] for number in numbers}) == 1 and numbers[0]:
        order = np.array([int(number[2]) for number in numbers if number])
        if order.min() <= 1 and (np.diff(np.sort(order)) == 1).all() and (np.diff(order) < 0).any():
            raise ValueError(
                f"line {layout.header_line}: its columns are numbered, but out of order "
                f"({layout.listing()}). Put them in the input's order, and number them so."
            )
    return positions


def _check_names(layout: tables.Layout, own: str, others: Collection[str]) -> None:
    """Refuses a header that names another input, whole or by parts such as `count_0`."""
    names = {name.casefold() for name in layout.names or ()}
    if own.casefold() not in names:
        if not any(other.casefold() in names for other in others):
            names = {re.sub(r"[_.\[ ]*\d+\]?$", "", name) for name in names}
        other = next((other for other in sorted(others) if other.casefold() in names), None)
        if other is not None and own.casefold() not in names:
            raise ValueError(
                f"line {layout.header_line}: its header names the input {other!r}, but it is fed "
                f"to {own!r}. Exchange the feeds, or rename the column."
            )


def _check_header_width(
    layout: tables.Layout, columns: int, variable: Variable, width: int, is_sequence: bool
) -> None:
    if not width or (columns % width if is_sequence else columns != width):
        raise ValueError(
            f"line {layout.header_line}: its header names {counted(columns, 'column')} "
            f"({layout.listing()}), but {_takes(variable, width, is_sequence)}. Keep only that "
            "input's columns, or if the line is a title, remove it."
        )


def _check_line_width(
    layout: tables.Layout,
    rows: tables.Rows,
    first_count: int,
    variable: Variable,
    width: int,
    is_sequence: bool,
) -> None:
    count, first = rows.values.shape[1], layout.first
    found = f"line {rows.lines[0]}: it has {counted(count, 'number')}"
    if not width or count % width:
        raise ValueError(
            f"{found}, but {_takes(variable, width, is_sequence)}. Put whole samples on a line, "
            "with no decimal comma or thousands separator."
        )
    if is_sequence and count != first_count:
        raise ValueError(
            f"{found}, but line {first.line} has {first_count}. The samples of input "
            f"{variable.name!r} must have one length: pad them."
        )
    if first.empty and first_count < count:
        raise ValueError(f"line {first.line}: its last cell is empty. Give every value.")


def _check_commas(layout: tables.Layout, variable: Variable) -> None:
    """Refuses one column of numbers whose own commas would cut each into several samples."""
    if layout.separator != ",":
        return
    *_, body = layout.content.removeprefix(b"\xef\xbb\xbf").split(b"\n", layout.first.line - 1)
    floating = jnp.issubdtype(variable.dtype, jnp.inexact)
    for number in (_THOUSANDS, _DECIMAL_COMMA) if floating else (_THOUSANDS,):
        if re.fullmatch(rb"(?:\s*+%s[ \t]*+(?:[\r\n]|\Z))++\s*" % number, body):
            at = body.index(b",")
            line = layout.first.line + body.count(b"\n", 0, at)
            text = body[body.rfind(b"\n", 0, at) + 1 :][:40].split()[0].decode()
            raise ValueError(
                f"line {line}: {text!r} may be one number or several. Write numbers as in 1234.5, "
                "with no decimal comma or thousands separator, or separate them with spaces."
            )


def _check_not_column_numbers(layout: tables.Layout) -> None:
    cells = layout.first.cells
    if all(cell == str(column) for column, cell in enumerate(cells)):
        raise ValueError(
            f"line {layout.first.line}: it may be a sample, or a header of column numbers as "
            "pandas writes. Say which with --header or --noheader (in Python, header=True or "
            "False)."
        )


def _without_gaps(blocks: Iterator[tables.Rows], line: int) -> Iterator[tables.Rows]:
    """Refuses an empty line inside one named column: spreadsheets write an empty cell so."""
    step = None  # Some programs leave an empty line after every row.
    for rows in blocks:
        steps = np.diff(rows.lines, prepend=line)
        step = min(step or 2, steps.min())
        if (gaps := np.flatnonzero(steps > step)).size:
            raise ValueError(
                f"line {rows.lines[gaps[0]] - 1}: it holds no value, and in a single column that "
                "may be an empty cell. Give the value, or remove the line and any title."
            )
        line = rows.lines[-1]
        yield rows
