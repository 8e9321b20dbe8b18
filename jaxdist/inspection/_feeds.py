"""Reads a feed file: `.npy`, or text with whole samples on each line."""

import csv
import dataclasses
import decimal
import math
import os
import pathlib
import re
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdist.program import (
    InputSpec,
    Variable,
    check_shapes,
    conform,
    counted,
    input_variables,
    mlir,
)

_BOOLEANS = {"true": "1", "false": "0"}
_MISSING = frozenset({"na", "n/a", "#n/a", "null", "none"})
_DECIMAL_COMMA = re.compile(r"[-+]?\d+(,\d+([eE][-+]?\d+)?)?")
_THOUSANDS = re.compile(r"[-+]?\d{1,3}(,\d{3})*(\.\d+)?")
_COMMA_ADVICE = (
    "A decimal comma or a thousands separator cannot be told from the comma between two numbers. "
    "Write numbers as in 1234.5"
)


@dataclasses.dataclass(frozen=True)
class _Line:
    number: int
    text: str
    fields: list[str]

    def error(self, problem: str) -> ValueError:
        return ValueError(f"line {self.number}: {problem}")


def _split(number: int, text: str) -> _Line:
    delimiter = next((mark for mark in ";," if mark in text), None)
    if delimiter is None:
        fields = [field.strip('"') for field in text.split()]
    else:
        try:
            fields = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise ValueError(f"line {number}: {error}.") from None
    fields = [_BOOLEANS.get(field.strip().lower(), field.strip()) for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return _Line(number, text.strip(), fields)


def _is_number(field: str) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True


def _is_header(line: _Line) -> bool:
    """Whether a line is all names. One with any number in it is never skipped."""
    names = [field for field in line.fields if field]
    return (names[0][0].isalpha() or names[0][0] in "_#") and not any(
        _is_number(name) or name.lower() in _MISSING for name in names
    )


def _unreadable(line: _Line, field: str, first: bool) -> ValueError:
    if not field:
        return line.error(f"field {line.fields.index('') + 1} is empty. Give every value.")
    if re.search(r"\d,\d", line.text) and re.fullmatch(r"[-+\d.eE]+([,\s]+[-+\d.eE]+)+", field):
        return line.error(f"{line.text[:40]!r} has commas inside its numbers. {_COMMA_ADVICE}.")
    advice = "Write numbers as in -1234.5, separated by spaces, tabs or commas."
    if first and 2 * sum(map(_is_number, line.fields)) <= len(line.fields):
        advice = "If it is a title or header row, remove it: only one row of names is skipped."
    return line.error(f"{field[:40]!r} is not a number. {advice}")


def _integer(field: str) -> int | None:
    value = decimal.Decimal(field)  # Exact, also for 3.000e+00, as np.savetxt writes it.
    whole = value.is_finite() and value.adjusted() < 20 and value == value.to_integral_value()
    return int(value) if whole else None


def _numbers(line: _Line, dtype: Any, first: bool) -> np.ndarray:
    try:
        wide = np.array([float(field) for field in line.fields])
    except ValueError:
        field = next(field for field in line.fields if not _is_number(field))
        raise _unreadable(line, field, first) from None
    if jnp.issubdtype(dtype, jnp.inexact):
        with np.errstate(over="ignore"):
            values: Any = wide.astype(dtype)
        odd = [line.fields[i] for i in np.flatnonzero(~np.isfinite(values))]
        unfit = [field for field in odd if any(map(str.isdigit, field))]
    else:
        low, high = (0, 1) if dtype == np.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        values = [_integer(field) for field in line.fields]
        pairs = zip(line.fields, values, strict=True)
        unfit = [field for field, value in pairs if value is None or not low <= value <= high]
    if unfit:
        raise line.error(f"{unfit[0]} does not fit in {dtype}.")
    return np.asarray(values, dtype)


def _check_unambiguous(lines: Sequence[_Line], one_per_sample: bool, dtype: Any) -> None:
    """Refuses files that read without error, but perhaps not as their author meant."""
    floating = jnp.issubdtype(dtype, jnp.inexact)
    with_comma = next((line for line in lines if "," in line.text), None)
    for pattern in (_THOUSANDS, _DECIMAL_COMMA) if floating else (_THOUSANDS,):
        if one_per_sample and with_comma and all(pattern.fullmatch(x.text) for x in lines):
            raise with_comma.error(
                f"{with_comma.text!r} may be one number or several. {_COMMA_ADVICE}, or separate "
                "them with spaces."
            )
    first = lines[0]
    counts_columns = first.fields == [str(i) for i in range(max(2, len(first.fields)))]
    if counts_columns and len(lines) > 1 and all("." in field for field in lines[1].fields):
        raise first.error(
            "it looks like a header of column numbers, as pandas writes. Remove it, or if it is "
            "data, write 0 as 0.0."
        )


def _from_text(text: str, variable: Variable) -> np.ndarray:
    split = (_split(number, line) for number, line in enumerate(text.split("\n"), 1))
    lines = [line for line in split if line.fields]
    if lines and _is_header(lines[0]):
        header = lines.pop(0)
        if not header.fields[0]:
            raise header.error(
                "the first column has no name, so it looks like a row index. Remove that column."
            )
    if not lines:
        raise ValueError("it holds no numbers.")
    if variable.lod_level > 1:
        raise ValueError(
            f"text cannot give the several dynamic sizes of input {variable.name!r}, which is "
            f"{variable.type}. Use a .npy file."
        )
    sample = [size if isinstance(size, int) else -1 for size in variable.shape[1:]]
    width = abs(math.prod(sample))
    _check_unambiguous(lines, width == 1, variable.dtype)
    rows = []
    for line in lines:
        rows.append(_numbers(line, variable.dtype, first=line is lines[0]))
        found = f"it has {counted(len(line.fields), 'number')}"
        if not width or len(line.fields) % width:
            raise line.error(
                f"{found}, but each sample of input {variable.name!r} ({variable.type}) takes "
                f"{'a multiple of ' if -1 in sample else ''}{width}. Put whole samples on a line."
            )
        if -1 in sample and len(line.fields) != len(lines[0].fields):
            raise line.error(
                f"{found}, but line {lines[0].number} has {len(lines[0].fields)}. The samples of "
                f"input {variable.name!r} must have one length: pad them."
            )
    flat = np.concatenate(rows)
    if not variable.shape and flat.size == 1:
        return flat.reshape(())
    return flat.reshape(len(rows) if -1 in sample else -1, *sample)


def _read(path: pathlib.Path, variable: Variable) -> np.ndarray:
    with path.open("rb") as file:
        is_npy = file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
    if is_npy:
        # Mapping checks the header's shape against the file's size before anything is allocated.
        array = np.array(np.load(path, mmap_mode="r", allow_pickle=False))
        if array.dtype != variable.dtype and array.dtype.kind in "fi":
            array = array.astype(f"{array.dtype.kind}8")  # A .npy file cannot hold bfloat16.
        return conform(variable, array)
    try:
        return _from_text(path.read_text(encoding="utf-8-sig"), variable)
    except UnicodeDecodeError:
        raise ValueError("it is neither a .npy file nor UTF-8 text. Save it as one.") from None


def read_feed(path: str | os.PathLike[str], spec: InputSpec | Variable) -> Any:
    """Reads the value of one input from a file.

    A sample is one row of the input's leading axis. A text file has one or more whole samples on
    each line, separated by spaces, tabs, commas or semicolons. A BOM, CRLF, blank lines and one
    header row of names are allowed. If a sample has a dynamic size, each line is one sample.

    Args:
        path: A `.npy` file or UTF-8 text.
        spec: What to read: an `InputSpec`, or one of a program's inputs.

    Raises:
        ValueError: The file does not fit `spec`. The message names the file and the line.
    """
    given = (
        input_variables([spec], [spec.name or "input"])[0] if isinstance(spec, InputSpec) else spec
    )
    variable = mlir.physical(given)
    try:
        array = _read(pathlib.Path(path), variable)
        check_shapes([variable], [array.shape])
    except (ValueError, EOFError) as error:
        joint = ", " if str(error).startswith("line ") else ": "
        raise ValueError(f"{path}{joint}{error}") from None
    return mlir.from_physical(given.dtype, array)
