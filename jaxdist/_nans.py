"""The rule by which a search, one operation at a time, blames a NaN or an infinity.

Each value that is not finite remembers its origin, and a finite one forgets it. So the -inf of an
attention mask, or a NaN that `where` discards, is not blamed for a later fault.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Culprit:
    """Where numbers stopped being finite.

    Attributes:
        order: When that was. Inputs come before all operations.
        details: What the search wants to report of it.
        is_meant: Whether it is a constant, such as -inf. What mixes that with data is to blame.
    """

    order: int
    details: Any
    is_meant: bool = False


@dataclasses.dataclass(frozen=True)
class Followed:
    array: Any
    culprit: Culprit | None = None


def inherited(array: np.ndarray, operands: Sequence[Followed]) -> Culprit | None:
    """Returns the culprit that best explains a result, or None if its operation is to blame."""
    bad, is_unary = ~np.isfinite(array), len(operands) == 1
    suspects = [
        (not np.isnan(value.array).any(), value.culprit.order, value.culprit)
        for value in operands
        if value.culprit is not None
        and (is_unary or not value.culprit.is_meant)
        and (
            is_unary or value.array.shape != array.shape or (bad & ~np.isfinite(value.array)).any()
        )
    ]
    return min(suspects, key=lambda suspect: suspect[:2])[2] if suspects else None
