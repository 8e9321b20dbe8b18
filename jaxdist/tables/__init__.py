"""Reads users' data files: their bytes, unpacked, and the tables of numbers in them."""

from jaxdist.tables._columns import read_columns, write_columns
from jaxdist.tables._files import MAX_BYTES, as_utf8, read_bytes
from jaxdist.tables._layout import Layout, find_layout
from jaxdist.tables._numbers import is_missing, is_number, unfit
from jaxdist.tables._rows import Rows, read_rows

__all__ = [
    "MAX_BYTES",
    "Layout",
    "Rows",
    "as_utf8",
    "find_layout",
    "is_missing",
    "is_number",
    "read_bytes",
    "read_columns",
    "read_rows",
    "unfit",
    "write_columns",
]
