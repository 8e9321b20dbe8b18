"""What a cell of a table means as a number, and why one that has no such meaning has none."""

import decimal
import math
import re
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

BOOLEANS = {"true": "1", "false": "0"}
_MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"})
_WITH_COMMA = re.compile(r"[-+\u2212]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}([,.'\u2019\s]\d{3})+([.,]\d+)?")
# The typographic minus, and the wide signs of East Asian keyboards. `float` reads their digits.
_SIGNS = str.maketrans("\u2212\uff0d\uff0b\uff0e_", "--+.?")
_PLAIN = "Write numbers as in -1234.5"


def _plain(cell: str, decimal_mark: str) -> str:
    """Returns a stripped cell as Python spells numbers, or else as something that is none."""
    if decimal_mark == ",":
        cell = cell.replace(".", "?").replace(",", ".")
    return BOOLEANS.get(cell.lower()) or cell.translate(_SIGNS)


def is_number(cell: str) -> bool:
    """Whether a stripped cell is a number, with a decimal point or a decimal comma."""
    try:
        float(_plain(cell.replace(",", "."), "."))
    except ValueError:
        return False
    return True


def is_missing(cell: str) -> bool:
    """Whether a stripped cell is one of the usual marks for no value."""
    return cell.lower() in _MISSING


def find_decimal_mark(cells: Iterable[str]) -> str:
    """Returns a comma if a cell has one that cannot separate thousands, and else a point."""
    commas = (cell for cell in cells if "," in cell and _WITH_COMMA.fullmatch(cell))
    return "," if any(not _THOUSANDS.fullmatch(cell) for cell in commas) else "."


def to_number(cell: str, decimal_mark: str, exact: bool) -> float | int:
    """Returns a stripped cell's value, if `exact` as an integer. The error says what it is not."""
    text = _plain(cell, decimal_mark)
    try:
        value = float(text)
    except ValueError:
        raise ValueError(_problem(cell, decimal_mark)) from None
    if math.isinf(value) and any(map(str.isdigit, text)):
        raise ValueError(f"{cell[:40]} is too large for any float.")
    if not exact or abs(value) < 2**53 or not math.isfinite(value):
        return int(value) if exact and value.is_integer() else value
    return int(decimal.Decimal(text))


def _problem(cell: str, decimal_mark: str) -> str:
    shown = repr(cell[:40])
    if not cell:
        return "the cell is empty. Give every value, or remove the row."
    if is_missing(cell):
        return f"{shown} marks a missing value. Give every value, or remove the row."
    if decimal_mark == "," and "." in cell and re.fullmatch(r"[-+\d.,eE]+", cell):
        return (
            f"{shown} has a decimal point or a thousands separator, but the file has decimal "
            f"commas. {_PLAIN}."
        )
    if _THOUSANDS.fullmatch(cell) or _WITH_COMMA.fullmatch(cell):
        return f"{shown} may have a thousands separator or a decimal comma. {_PLAIN}."
    if re.fullmatch(r"[-+\d.eE]+([,;\s]+[-+\d.eE]+)+", cell):
        return f"{shown} is several numbers, from mixed separators or decimal commas. {_PLAIN}."
    return f"{shown} is not a number. {_PLAIN}, with no unit or other sign."


def unfit(values: np.ndarray, dtype: Any) -> np.ndarray:
    """Returns where real `values` would overflow in `dtype`, or lose a fraction or a NaN."""
    with np.errstate(over="ignore", invalid="ignore"):
        if jnp.issubdtype(dtype, jnp.inexact):
            return np.isfinite(values) & ~np.isfinite(values.astype(dtype))
        low, high = (0, 1) if dtype == np.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        wide = values.astype(np.float64) if values.dtype.kind in "bfV" else values
        return ~((wide >= int(low)) & (wide < int(high) + 1) & (wide % 1 == 0))
