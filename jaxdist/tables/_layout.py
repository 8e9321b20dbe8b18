"""What the first lines of a table say: its separator, its decimal mark, titles and the header."""

import csv
import dataclasses
import io
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxdist.tables import _files, _numbers

_HEAD_CHARACTERS = 1 << 16
_HEAD_LINES = 8
_TITLE_LINES = 50
_LONG_LINE = 1 << 20
_NUMBERS = re.compile(r"([-+\d.eE,;| \t]{4096,}\d)[,;| \t]")
_AS_UTF8 = 'Save it as UTF-8, which Excel calls "CSV UTF-8".'
_IN_QUOTES = re.compile(r'(?<![^\s,;|])"[^"]*+(?:""[^"]*+)*+"')


class Record(NamedTuple):
    """A row as text. Its cells are stripped, and the empty ones at its end are counted apart."""

    line: int
    cells: list[str]
    empty: int

    @property
    def is_comment(self) -> bool:
        return self.cells[0].split(maxsplit=1)[:1] == ["#"]


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a table is written.

    Attributes:
        content: The whole file, as UTF-8.
        separator: The character between cells. A space stands for any run of spaces and tabs.
        decimal_mark: A point or a comma.
        names: The header's cells, or None if there is no header.
        header_line: The header's line, from 1, or 0.
        first: The first row of data. Of a very long first line, it is only the start.
    """

    content: bytes = dataclasses.field(repr=False)
    separator: str
    decimal_mark: str
    names: tuple[str, ...] | None
    header_line: int
    first: Record

    def column(self, name: str) -> int:
        """Returns the position of the column of this name, in any letter case if that is clear."""
        names = self.names or ()
        for key in (str.strip, _folded):
            found = [i for i, other in enumerate(names) if key(other) == key(name)]
            if len(found) == 1:
                return found[0]
            if found:
                raise ValueError(f"it has {len(found)} columns named {name!r}. Rename all but one.")
        raise ValueError(f"it has no column {name!r}. Its header is {self.listing()}.")

    def listing(self) -> str:
        """Returns the header's names for a message."""
        shown = [repr(name[:40]) for name in self.names or ()]
        return ", ".join(shown if len(shown) <= 12 else [*shown[:8], "...", *shown[-3:]])


def records(lines: Iterable[str], separator: str, start: int) -> Iterator[Record]:
    """Yields each row, also one with no cells. The first of `lines` has the number `start`."""
    if separator == " ":
        lines = (line.replace("\t", " ") for line in lines)
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), start
    try:
        for row in reader:
            cells = list(map(str.strip, row))
            while cells and not cells[-1]:
                cells.pop()
            # Spaces at the end of a line are no cell, but `""` on a line of its own is one.
            yield Record(line, cells, len(row) - len(cells) if separator != " " else 0)
            line = start + reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"line {line}: a quote is not closed, or a cell is huge ({error})."
        ) from None


def find_layout(content: bytes, *, header: bool | None = None, naming: str | None = None) -> Layout:
    """Looks at the start of a table. An error begins with "it" or with the line at fault.

    Args:
        content: The file's bytes.
        header: Whether there is a header. By default, a row of names above the numbers is one.
        naming: The name of a column. The first row that has it is the header.
    """
    content = _files.as_utf8(content)
    lines = _head(content, header)
    hint = re.fullmatch(r'"?sep=([^"\w\n])"?\W*', lines[0], re.IGNORECASE) if lines else None
    separator = hint[1] if hint else _find_separator(lines, naming)
    skipped = int(hint is not None)
    rows = [row for row in records(lines[skipped:], separator, 1 + skipped) if row.cells]
    heading = _named_header(rows, naming) if naming else None
    if heading is None and header is not False:
        heading = _find_header(rows, separator, required=bool(header))
    start = heading.line if heading else 0
    # Beside a column of labels, "# 1" may be a row's own text.
    width = len(heading.cells) if heading and naming else None
    data = [r for r in rows if r.line > start and (len(r.cells) == width or not r.is_comment)]
    if not heading and header is None:
        data = data[_titles(data) :]
    if not data:
        raise ValueError("it holds no rows of numbers.")
    mark = _numbers.find_decimal_mark(cell for row in data for cell in row.cells)
    if separator == ";" and mark == ".":
        _check_points(data)
    return Layout(content, separator, mark, heading and tuple(heading.cells), start, data[0])


def _head(content: bytes, header: bool | None) -> list[str]:
    """Returns the first lines, after checking that the whole is text."""
    if re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*[-\d\[{"]|\{)', content[:4096]):
        raise ValueError("it is JSON, not a table. Save it as CSV, with a line for each row.")
    text = _files.open_text(content)
    try:
        lines = [text.readline(_LONG_LINE)]
        is_data = len(lines[0]) == _LONG_LINE and not header and not lines[0].startswith(",")
        if is_data and (start := _NUMBERS.match(lines[0])):
            lines = [start[1]]  # As strings, its cells would take many times the file's size.
        else:
            text.seek(0)
            lines = _first_lines(text)
        while text.read(1 << 20):
            pass
    except UnicodeDecodeError:
        raise ValueError(f"it is not UTF-8 text. {_AS_UTF8}") from None
    if b"\0" in content:
        line = content.count(b"\n", 0, content.index(b"\0")) + 1
        raise ValueError(
            f"line {line}: it has a NUL character, so it is not plain text. {_AS_UTF8}"
        )
    return lines


def _first_lines(text: io.TextIOWrapper) -> list[str]:
    lines = text.readlines(_HEAD_CHARACTERS)
    # Long lines leave room for few, of which the first may be a header.
    while len(lines) < 2 or (len(lines) < _HEAD_LINES and sum(map(len, lines)) < _LONG_LINE):
        lines.append(text.readline())
    return lines


def _find_separator(lines: Sequence[str], naming: str | None) -> str:
    """Judges by the last lines of the head, since titles above the table may hold anything."""
    text = "\n".join(line[:_HEAD_CHARACTERS] for line in lines)
    text = re.sub(r"([,;|])[ \t]+", r"\1", _IN_QUOTES.sub("0", text))
    rows = [row.strip() for row in text.split("\n") if re.search(r"\d", row) and row[:2] != "# "]
    sample = rows[-20:]
    numeric = [row for row in sample if not re.search(r"[^\W\deE]", row)]

    def evidence(mark: str) -> tuple[bool, ...]:
        cells = (cell for line in lines[:_TITLE_LINES] if mark in line for cell in line.split(mark))
        judged = numeric or sample or lines
        count = sum(mark in row for row in judged)
        return (
            naming is not None
            and any(_folded(cell.strip('"\n ')) == _folded(naming) for cell in cells),
            count == len(judged) > 0,
            2 * count >= len(judged) > 0,
            bool(numeric) and count > 0,
        )

    best = max(";|\t,", key=evidence)  # In a tie, the commas are decimal commas.
    return best if any(evidence(best)) else " "


def _check_points(rows: Sequence[Record]) -> None:
    """Where cells are separated by semicolons, 1.250 often means 1250."""
    dotted = [(r.line, cell) for r in rows for cell in r.cells if re.fullmatch(r"-?\d*\.\d*", cell)]
    if dotted and all(re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", cell) for _, cell in dotted):
        raise ValueError(
            f"line {dotted[0][0]}: the point in {dotted[0][1]!r} may be a decimal point or a "
            "thousands separator. Write no thousands separators, and commas between the cells."
        )


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _is_text(row: Record) -> bool:
    """Whether a row can be a title or a header. One with any number in it cannot."""
    cells = [cell for cell in row.cells if cell]
    is_data = any(_numbers.is_number(cell) or _numbers.is_missing(cell) for cell in cells)
    return row.is_comment or (
        bool(re.match(r"[^\W\d]|[(\[#][^\W\dA-Z]|#$", cells[0])) and not is_data
    )


def _titles(rows: Sequence[Record]) -> int:
    return next((i for i, row in enumerate(rows) if not _is_text(row)), len(rows))


def _uncommented(row: Record, separator: str) -> Record:
    """Takes the mark from a header as `numpy.savetxt` writes it."""
    if not row.is_comment:
        return row
    first = row.cells[0][1:].strip()
    return row._replace(cells=[first] * bool(first or separator != " ") + row.cells[1:])


def _named_header(rows: Sequence[Record], name: str) -> Record | None:
    for row, below in itertools.pairwise(rows):
        names = row.cells
        if row.is_comment and len(names) > 1:
            names = names[1:] if names[0] == "#" and len(names) > len(below.cells) else names
            names = [names[0].removeprefix("#").strip(), *names[1:]]
        # A title may be the name too, but a table has more than that one column.
        if len(names) > 1 and _folded(name) in map(_folded, names):
            return row._replace(cells=names)
        if sum(map(_numbers.is_number, names)) > len(names) / 2:
            break
    return None


def _find_header(rows: Sequence[Record], separator: str, required: bool) -> Record | None:
    count = _titles(rows)
    if count == len(rows):
        return next(iter(rows), None)
    first, above = rows[count], [row for row in rows[:count] if not row.is_comment]
    width = len(first.cells)
    if width > 1 and first.cells == ["", *map(str, range(width - 1))]:
        return first  # As pandas writes an array.
    if not count:
        return first if required else None
    if not above:
        last = _uncommented(rows[count - 1], separator)
        return last if len(last.cells) == width else first if required else None
    *titles, header = above
    if width == 1 and separator == " ":  # One column, whose name may have spaces.
        header = header._replace(cells=[" ".join(header.cells)])
    elif len(header.cells) != width and first.line > header.line + 1 and not titles:
        return first if required else None  # A title, set off by an empty line.
    for title, below in zip(titles, above[1:], strict=True):
        if len(title.cells) >= len(header.cells) and below.line == title.line + 1:
            raise ValueError(
                f"line {below.line}: {below.cells[0][:40]!r} is not a number, and line "
                f"{title.line} is text too. Leave one header row, with no title or units."
            )
    return header
