"""What a cell of a table means as a number, and why one that has no such meaning has none."""

import math
import re
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

_BOOLEANS = {"true": 1.0, "false": 0.0}
_MISSING = frozenset({"", "?", ".", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"})
USUAL_WORDS = dict.fromkeys(("", "NA", "?"), math.nan) | {
    spell(w): value for w, value in _BOOLEANS.items() for spell in (str, str.title, str.upper)
}
_WITH_COMMA = re.compile(r"[-+\u2212]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}([,.'\u2019\s]\d{3})+([.,]\d+)?")
# The typographic minus, and the wide signs of East Asian keyboards. `float` would read 1_0 as 10.
_SIGNS = str.maketrans("\u2212\uff0d\uff0b\uff0e_", "--+.?")
_SPELLING = {".": _SIGNS, ",": _SIGNS | str.maketrans(",.", ".,")}
_PLAIN = "Write numbers as in -1234.5"


def spelled(text: str, mark: str) -> str:
    """Returns text with its numbers as Python spells them, given its decimal mark."""
    is_plain = mark == "." and text.isascii() and "_" not in text
    return text if is_plain else text.translate(_SPELLING[mark])


def parse(cells: Iterable[str], decimal_mark: str) -> np.ndarray:
    """Returns each cell's number, or NaN if it has none."""
    texts = spelled("\0".join([*cells, ""]), decimal_mark).split("\0")[:-1]
    values: list[float] = []
    rest = map(float, texts)
    while len(values) < len(texts):
        try:
            values.extend(rest)
        except ValueError:
            values.append(_BOOLEANS.get(texts[len(values)].strip().lower(), math.nan))
    return np.array(values)


def is_missing(cell: str, *, in_text: bool = False) -> bool:
    """Whether a stripped cell marks a missing value. Among words, "none" is a value."""
    return cell.lower() in _MISSING and not (in_text and cell.lower() == "none")


def find_decimal_mark(cells: Iterable[str]) -> str:
    """Returns a comma if a cell has one that cannot separate thousands, and else a point."""
    commas = (cell for cell in cells if "," in cell and _WITH_COMMA.fullmatch(cell))
    return "," if any(not _THOUSANDS.fullmatch(cell) for cell in commas) else "."


def problem(cell: str, decimal_mark: str) -> str:
    """Says why a stripped cell is no finite number."""
    shown = repr(cell[:40])
    if is_missing(cell):
        what = f"{shown} marks a missing value" if cell else "the cell is empty"
        return f"{what}. Give every value, or remove the row."
    if np.isinf(parse([cell], decimal_mark)):
        return f"{cell[:40]} is too large for any float."
    if decimal_mark == "," and "." in cell and re.fullmatch(r"[-+\d.,eE]+", cell):
        return f"{shown} has a point, but the file has decimal commas. {_PLAIN}."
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
