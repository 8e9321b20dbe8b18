"""Tries one checkpoint after another, until one can be read."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from etils import epath

from jaxdist.checkpoints import _reading, _spares
from jaxdist.checkpoints._chunks import DamagedError
from jaxdist.checkpoints._directory import Saved
from jaxdist.checkpoints._spares import Lender
from jaxdist.checkpoints._writing import on_first

_T = TypeVar("_T")
_logger = logging.getLogger("jaxdist")
_ONLY_FROZEN = (
    "The trained weights are unharmed. To go on, pass a state with the original frozen weights. "
    "`Checkpoints.model()` returns the others."
)


class _FrozenDamageError(DamagedError):
    """A frozen weight is damaged, and the caller does not have it."""


def first_intact(
    directory: epath.Path,
    candidates: Callable[[], list[Saved]],
    build: Callable[[_reading.StoredArrays], _T],
    lenders: Sequence[Lender],
    damaged: dict[Saved, str | None],
    advice: str,
) -> _T:
    """Returns `build` of the first checkpoint that is intact. Every process calls it.

    Args:
        directory: Holds the checkpoints.
        candidates: Lists those that would serve. It is asked anew, since a job may be saving.
        build: As for `_reading.load`.
        lenders: Each is tried on all checkpoints, for the frozen weights that are damaged.
        damaged: Receives each checkpoint that is beyond repair, with the array at fault.
        advice: What to do if none is intact.
    """
    problems: dict[Saved, str] = {}

    def choose() -> Saved | None:
        return next((entry for entry in candidates() if entry not in problems), None)

    for lender in lenders:
        problems.clear()
        while chosen := on_first("choosing a checkpoint", choose):
            entry = Saved(*chosen)
            folder = directory / entry.name
            try:
                result = _load(folder, build, lender)
            except DamagedError as error:
                problems[entry] = f"{folder} is damaged: {error}."
                if isinstance(error, _FrozenDamageError):
                    advice = _ONLY_FROZEN
                else:
                    damaged[entry] = error.array
                continue
            except ValueError as error:
                raise ValueError(f"Cannot restore {folder}. {error}") from None
            for problem in problems.values():
                warn(f"{problem} Restoring step {entry.step} instead.")
            return result
    raise FileNotFoundError(" ".join(["No checkpoint is intact.", *problems.values(), advice]))


def _load(folder: epath.Path, build: Callable[[_reading.StoredArrays], _T], lender: Lender) -> _T:
    try:
        return _reading.load(folder, build, {})
    except DamagedError as error:
        names = _spares.damaged_frozen(folder) if error.array else []
        if error.array not in names:
            raise
        if (spares := _spares.borrow(folder, names, lender)) is None:
            raise _FrozenDamageError(str(error), error.array) from None
        result = _reading.load(folder, build, spares)
        remedy = "is left out" if spares[error.array] is None else "comes from the given model"
        others = f", like {len(names) - 1} more" if names[1:] else ""
        warn(f"In {folder}, {error}. That frozen weight {remedy}{others}.")
        return result


def warn(message: str) -> None:
    if jax.process_index() == 0:
        _logger.warning("%s", message)
