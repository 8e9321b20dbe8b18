"""Stand-ins for damaged frozen weights. Checkpoints share those files, and so their damage."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from etils import epath

from jaxdist.checkpoints import _manifest
from jaxdist.checkpoints._chunks import HEADER, DamagedError, StoredArray, in_threads
from jaxdist.checkpoints._writing import on_first

Spares = Mapping[str, np.ndarray | None]  # By name: the values, or None to leave an array out.


class Lender(NamedTuple):
    """What the caller has in place of a checkpoint's arrays.

    Attributes:
        needs: Whether the caller wants the array of this name.
        whole: Returns the caller's own values of it, or None. Every process calls it.
    """

    needs: Callable[[str], bool]
    whole: Callable[[str], np.ndarray | None] = lambda name: None


def damaged_frozen(folder: epath.Path) -> list[str]:
    """Returns the frozen arrays that have a damaged file. Every process calls it."""

    def is_damaged(array: StoredArray) -> bool:
        try:
            for file in (HEADER, *(file for file, _ in array.chunks())):
                array.read(folder, file)
        except DamagedError:
            return True
        return False

    def search() -> list[str]:
        manifest = _manifest.read(folder)
        arrays = [manifest.arrays[name] for name in manifest.frozen(folder)]
        found = in_threads(functools.partial(is_damaged, array) for array in arrays)
        return [array.name for array, is_bad in zip(arrays, found, strict=True) if is_bad]

    return on_first("checking the frozen weights", search)


def borrow(folder: epath.Path, names: list[str], lender: Lender) -> Spares | None:
    """Returns spares for all of these arrays, or None unless the lender has the very values."""
    spares = {name: lender.whole(name) if lender.needs(name) else None for name in names}

    def fit() -> bool:
        arrays = _manifest.read(folder).arrays
        needed = {name: values for name, values in spares.items() if lender.needs(name)}
        return all(x is not None and arrays[name].has_values(x) for name, x in needed.items())

    return spares if on_first("checking the caller's frozen weights", fit) else None
