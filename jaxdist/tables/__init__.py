"""Reads users' data files: their bytes, unpacked, and the tables in them."""

from jaxdist.tables._columns import (
    Column,
    columns_file,
    features,
    read_classes,
    read_columns,
    write_columns,
)
from jaxdist.tables._files import MAX_BYTES, as_utf8, read_bytes
from jaxdist.tables._layout import Table, find_layout, folded
from jaxdist.tables._numbers import is_missing, unfit
from jaxdist.tables._rows import read_cells, read_rows

__all__ = [
    "MAX_BYTES",
    "Column",
    "Table",
    "as_utf8",
    "columns_file",
    "features",
    "find_layout",
    "folded",
    "is_missing",
    "read_bytes",
    "read_cells",
    "read_classes",
    "read_columns",
    "read_rows",
    "unfit",
    "write_columns",
]
