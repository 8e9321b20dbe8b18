"""Cuts the rows of a table into the samples of one input."""

import dataclasses
import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdist import tables
from jaxdist.program import Variable, counted

# A line that is one number, whose commas are a decimal mark or separate thousands.
_THOUSANDS = r"[-+]?\d{1,3}(?:,\d{3})*(?:\.\d+)?"
_DECIMAL_COMMA = r"[-+]?\d+(?:,\d+(?:[eE][-+]?\d+)?)?"


@dataclasses.dataclass(frozen=True)
class Reading:
    """What is known of a feed, apart from its input's shape and type."""

    header: bool | None = None
    others: Collection[str] = ()  # The names of the program's other inputs.
    columns: Sequence[str | tables.Column] = ()  # This input's columns, in order.


def read_table(content: bytes, variable: Variable, reading: Reading) -> np.ndarray:
    """Returns the input's value."""
    columns = [column for column in reading.columns if isinstance(column, tables.Column)]
    names = tuple(c.name if isinstance(c, tables.Column) else c for c in reading.columns)
    layout = tables.find_layout(content, reading.header, names)
    if variable.lod_level > 1:
        raise ValueError(f"text cannot give the dynamic sizes of {variable.type}. Use a .npy file.")
    sample = [size if isinstance(size, int) else -1 for size in variable.shape[1:]]
    width, is_sequence = abs(math.prod(sample)), -1 in sample
    takes = f"each sample of input {variable.name!r} ({variable.type}) takes "
    takes += f"{'a multiple of ' * is_sequence}{width}"
    chosen: Any = slice(None)
    if layout.names is not None:
        chosen = _chosen_columns(layout, names, variable.name, reading.others)
        count = sum(column.width for column in columns) or len(chosen)
        if not width or (count % width if is_sequence else count != width):
            raise ValueError(
                f"line {layout.header_line}: its header names {counted(len(chosen), 'column')} "
                f"({layout.listing()}), but {takes}. Keep only its columns, and remove any title."
            )
    elif columns:
        layout = dataclasses.replace(layout, names=names)
    elif width == 1 and layout.separator == "," and b", " not in content[:4096]:
        _check_commas(layout, variable)
    data, lines, first = bytearray(), 0, layout.head[0]  # It grows in place, with no copy.
    line, step = layout.header_line, 2  # Some programs leave an empty line after every row.
    for numbers, values in tables.read_rows(layout, variable.dtype, chosen, columns):
        steps, line = np.diff(numbers, prepend=line), numbers[-1]
        step = min(step, steps.min())
        if layout.header_line and len(layout.names or ()) == 1 and (steps > step).any():
            raise ValueError(
                f"line {numbers[steps > step][0] - 1}: it holds no value, which in a single "
                "column may be an empty cell. Give the value, or remove the line and any title."
            )
        found = f"line {numbers[0]}: it has {counted(values.shape[1], 'number')}"
        count = count if lines else values.shape[1]
        if not width or values.shape[1] % width:
            raise ValueError(
                f"{found}, but {takes}. Put whole samples on a line, with no decimal comma or "
                "thousands separator."
            )
        if is_sequence and values.shape[1] != count:
            raise ValueError(f"{found}, but line {first.line} has {count}. Pad them to one length.")
        if first.ends_empty and count < values.shape[1]:
            raise ValueError(f"line {first.line}: its last cell is empty. Give every value.")
        data += np.ascontiguousarray(values).view(np.uint8).data
        lines += len(numbers)
    if reading.header is None and not layout.header_line and lines > 1 and _may_be_header(layout):
        raise ValueError(
            f"line {first.line}: it may be a sample, or a header of years or column numbers. Say "
            "which with --header or --noheader (in Python, header=True or False)."
        )
    flat = np.frombuffer(data, variable.dtype)
    if not variable.shape and flat.size == 1:
        return flat.reshape(())
    return flat.reshape(lines if is_sequence else -1, *sample)


def _chosen_columns(
    layout: tables.Table, wanted: Sequence[str], own: str, others: Collection[str]
) -> np.ndarray:
    """Returns where the input's values are: by name if it has names, and else in order."""
    names = layout.names or ()
    # pandas and R write the rows' index as a first column that has no name.
    positions = np.arange(int(names[0] == ""), len(names))
    numbers = [re.fullmatch(r"(\D*)(\d{1,9})\]?", names[i]) for i in positions]
    if wanted and names[positions[0] :] != tuple(map(str, range(len(wanted)))):
        return np.array([layout.column(name) for name in wanted])
    _check_names(layout, own, others)
    if len({number and number[1] for number in numbers}) == 1 and numbers[0]:
        order = np.array([int(number[2]) for number in numbers if number])
        if order.min() <= 1 and (np.diff(np.sort(order)) == 1).all() and (np.diff(order) < 0).any():
            raise ValueError(
                f"line {layout.header_line}: its columns are numbered, but out of order "
                f"({layout.listing()}). Put them in the input's order, and number them so."
            )
    return positions


def _check_names(layout: tables.Table, own: str, others: Collection[str]) -> None:
    """Refuses a header that names another input, whole or by parts such as `count_0`."""
    names = {name.casefold() for name in layout.names or ()}
    if names.isdisjoint(name.casefold() for name in (own, *others)):
        names = {re.sub(r"[_.\[ ]*\d+\]?$", "", name) for name in names}
    for other in sorted(others):
        if other.casefold() in names and own.casefold() not in names:
            raise ValueError(
                f"line {layout.header_line}: its header names the input {other!r}, but it is fed "
                f"to {own!r}. Exchange the feeds, or rename the column."
            )


def _check_commas(layout: tables.Table, variable: Variable) -> None:
    """Refuses one column of numbers whose own commas would cut each into several samples."""
    texts = {",".join(row.cells): row.line for row in layout.head}
    text = next((text for text in texts if "," in text), None)
    for number in (_THOUSANDS, _DECIMAL_COMMA)[: 1 + jnp.issubdtype(variable.dtype, jnp.inexact)]:
        if text and all(re.fullmatch(number, text) for text in texts):
            raise ValueError(
                f"line {texts[text]}: {text[:40]!r} may be one number or several. Write numbers as "
                "in 1234.5, with no decimal comma or thousands separator, or with spaces between."
            )


def _may_be_header(layout: tables.Table) -> bool:
    """Whether the first row counts as column names do, and is unlike the samples below it."""
    first, below = layout.head[0].cells, [cell for row in layout.head[1:9] for cell in row.cells]
    if not all(re.fullmatch(r"\d{1,9}", cell) for cell in first):
        return False
    steps = set(np.diff(list(map(int, first))).tolist())
    years = [cell for cell in first + below if re.fullmatch(r"(1[89]|20)\d\d", cell)]
    has_fractions = not all(cell.isdecimal() for cell in below)
    are_years = years == first and (has_fractions or len(first) > 1) and 0 not in steps
    is_even = len(first) > 2 and len(steps) == 1 and 0 not in steps and has_fractions
    is_quoted = re.match(rb'[^\n"]{0,3}"[^\n]*\n[^"]{2}', layout.content)
    return bool((first[0] == "0" and steps <= {1}) or are_years or is_even or is_quoted)
