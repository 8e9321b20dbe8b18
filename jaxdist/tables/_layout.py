"""What the first lines of a table say: its separator, its decimal mark, titles and the header."""

import csv
import dataclasses
import io
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxdist.tables import _files, _numbers

_HEAD_BLOCKS, _HEAD_ROWS, _TITLE_LINES = 5, 10_000, 50
# As strings, all the cells of a very long line would take many times the file's size.
_MANY_NUMBERS = re.compile(r"([-+\d][-+\d.eE,;| \t]{4096,131072}\d)[,;| \t]")
_IN_QUOTES = re.compile(r'(?<![^\s,;|])"[^"]*+(?:""[^"]*+)*+"')

Block = tuple[int, str]  # The first line's number, and whole lines.


class Record(NamedTuple):
    """A row as text. Its cells are stripped, and the empty ones at its end are dropped."""

    line: int
    cells: list[str]
    ends_empty: bool


@dataclasses.dataclass(frozen=True)
class Table:
    """How a table is written."""

    content: bytes = dataclasses.field(repr=False)
    separator: str  # A space stands for any run of spaces and tabs.
    decimal_mark: str
    names: tuple[str, ...] | None  # The header's cells, if there is one.
    header_line: int  # From 1, or 0.
    head: list[Record]  # The first rows of data. Of a very long row, only the start.

    def column(self, name: str) -> int:
        """Returns the position of the column of this name, in any letter case if that is clear."""
        for key in (str.strip, folded):
            wanted = key(name)
            found = [i for i, other in enumerate(self.names or ()) if key(other) == wanted]
            if len(found) == 1:
                return found[0]
            if found:
                raise ValueError(f"it has {len(found)} columns named {name!r}. Rename all but one.")
        raise ValueError(f"it has no column {name!r}. Its header is {self.listing()}.")

    def listing(self) -> str:
        """Returns the header's names for a message."""
        shown = [repr(name[:40]) for name in self.names or ()]
        return ", ".join(shown if len(shown) <= 12 else [*shown[:8], "...", *shown[-3:]])

    def place(self, line: int, column: int) -> str:
        return f"line {line}, column {repr(self.names[column][:40]) if self.names else column + 1}"


def folded(name: str) -> str:
    """Returns a name without its letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def is_comment(cells: Sequence[str]) -> bool:
    return "#" in cells[0] and cells[0].split(maxsplit=1)[0] == "#"


def split(first: Block, later: Iterator[Block], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yields a block's rows with their lines. A cell in quotes may take up `later` blocks too."""

    def lines() -> Iterator[str]:
        for _, text in itertools.chain([first], later):
            if separator == " ":
                text = re.sub(r"[ \t]{2,}|\t", " ", text).replace(" \n", "\n")
            yield from io.StringIO(re.sub(rf'" +(?=[{re.escape(separator)}\n])', '"', text))
            if reader.line_num == done:
                return

    # Were it not strict, a stray quote would swallow rows in silence.
    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True)
    start, done = first[0], 0
    try:
        for row in reader:
            yield start + done, row
            done = reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"line {start + done}: a quote is not closed at the end of its cell, or the cell is "
            f"huge ({error}). Write a quote inside a cell twice."
        ) from None


def find_layout(content: bytes, header: bool | None = None, naming: Sequence[str] = ()) -> Table:
    """Looks at the start of a table. An error begins with "it" or with the line at fault.

    By default the header is a row with all names in `naming`, or a row of names above the numbers.
    """
    blocks, text, wanted = _files.text_blocks(content), "", set(map(folded, naming))
    for _, block in itertools.islice(blocks, _HEAD_BLOCKS):
        start = len(block) > 1 << 20 and not (header or naming) and _MANY_NUMBERS.match(block)
        text += start[1] + "\n" if start else block
    if re.match(r'\s*(\[\s*[-\d\[{"]|\{)', text):
        raise ValueError("it is JSON, not a table. Save it as CSV, with a line for each row.")
    hint = re.match(r'"?sep=([^"\w\n])[^\w\n]*\n', text, re.IGNORECASE)
    separator = hint[1] if hint else _find_separator(text.split("\n")[:_HEAD_ROWS], wanted)
    found = itertools.islice(split((1, text), blocks, separator), bool(hint), _HEAD_ROWS)
    rows = [row for row in itertools.starmap(_record, found) if row.cells]
    heading = None
    if rows and header is not False:
        heading = _named_header(rows, wanted) or _find_header(rows, separator, bool(header))
    # Beside columns of text, "# 1" may be a row's own text.
    top, width = (heading.line, len(heading.cells) if naming else None) if heading else (0, None)
    data = [r for r in rows if r.line > top and (len(r.cells) == width or not is_comment(r.cells))]
    data = data[_titles(data) :] if not heading and header is None else data
    if not data:
        raise ValueError("it holds no rows of numbers.")
    mark = _numbers.find_decimal_mark(cell for row in data for cell in row.cells)
    if separator == ";" and mark == ".":  # There, 1.250 often means 1250.
        dotted = [(r.line, c) for r in data for c in r.cells if re.fullmatch(r"-?\d*\.\d+", c)]
        if dotted and all(re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", cell) for _, cell in dotted):
            raise ValueError(
                f"line {dotted[0][0]}: the point in {dotted[0][1]!r} may be a decimal point or a "
                "thousands separator. Write no thousands separators, and commas between the cells."
            )
    return Table(content, separator, mark, heading and tuple(heading.cells), top, data)


def _record(line: int, row: list[str]) -> Record:
    cells = list(map(str.strip, row))
    while cells and not cells[-1]:
        cells.pop()
    return Record(line, cells, len(cells) < len(row))


def _find_separator(lines: Sequence[str], wanted: set[str]) -> str:
    """Judges by the last lines of the head, since titles above the table may hold anything."""
    text = re.sub(r"([,;|]) +", r"\1", _IN_QUOTES.sub("0", "\n".join(lines)))
    rows = [row.strip() for row in text.split("\n") if row.strip() and row[:2] != "# "]
    sample = [row for row in rows if re.search(r"\d", row)][-20:]
    numeric = [row for row in sample if not re.search(r"[^\W\deE]", row)]

    def evidence(mark: str) -> tuple[int, ...]:
        tops = (line.split(mark) for line in lines[: _TITLE_LINES * bool(wanted)])
        named = [len(top) for top in tops if wanted <= {folded(c.strip('" #')) for c in top}]
        judged = numeric or sample or rows
        count = sum(mark in row for row in judged)
        is_usual = [count == len(judged) > 0, 2 * count >= len(judged) > 0]
        return max(named, default=0), *is_usual, bool(numeric) and count > 0

    best = max(";|\t,", key=evidence)  # In a tie, the commas are decimal commas.
    return best if any(evidence(best)) else " "


def _is_text(row: Record) -> bool:
    """Whether a row can be a title or a header. One with any number in it cannot."""
    cells = [cell for cell in row.cells if cell]
    numbers = _numbers.parse((cell.replace(",", ".") for cell in cells), ".").tolist()
    is_data = any(map(_numbers.is_missing, cells)) or not all(map(math.isnan, numbers))
    # "1x1" and "1stFlrSF" are names, but "12kg" and "#DIV/0!" are faulty numbers.
    name = r"[^\W\d]|[(\[#][^\W\dA-Z]|\d+([^\W\d]{4}|[^\W\d]+\d)"
    return is_comment(row.cells) or (not is_data and any(re.match(name, cell) for cell in cells))


def _titles(rows: Sequence[Record]) -> int:
    return next((i for i, row in enumerate(rows) if not _is_text(row)), 0)


def _uncommented(row: Record, width: int) -> Record:
    """Takes the mark from a header as `numpy.savetxt` writes it."""
    if not is_comment(row.cells):
        return row
    first = row.cells[0][1:].strip()
    return row._replace(cells=[first] * bool(first or len(row.cells) <= width) + row.cells[1:])


def _named_header(rows: Sequence[Record], wanted: set[str]) -> Record | None:
    pairs = itertools.pairwise(rows[:_TITLE_LINES] if wanted else ())
    tops = (_uncommented(row, len(below.cells)) for row, below in pairs)
    named = (row for row in tops if wanted <= set(map(folded, row.cells)))
    return max(named, key=lambda row: len(row.cells), default=None)  # A title may be a name too.


def _find_header(rows: Sequence[Record], separator: str, required: bool) -> Record | None:
    count = _titles(rows)
    first, above = rows[count], [row for row in rows[:count] if not is_comment(row.cells)]
    width, otherwise = len(first.cells), first if required else None
    if _is_text(first) or (width > 1 and first.cells == ["", *map(str, range(width - 1))]):
        return first  # All rows are text, or pandas wrote an array.
    if not above:
        last = _uncommented(rows[count - 1], width)
        return last if count and len(last.cells) == width else otherwise
    *titles, header = above
    if width == 1 and separator == " ":  # One column, whose name may have spaces.
        header = header._replace(cells=[" ".join(header.cells)])
    elif len(header.cells) != width and first.line > header.line + 1 and not titles:
        return otherwise  # A title, set off by an empty line.
    for title, below in itertools.pairwise(above):
        if len(title.cells) >= len(header.cells) and below.line == title.line + 1:
            raise ValueError(
                f"line {below.line}: {below.cells[0][:40]!r} is not a number, and line "
                f"{title.line} is text too. Leave one header row, with no title or units."
            )
    return header
