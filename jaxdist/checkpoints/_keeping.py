"""Which checkpoints stay once a new one is whole. Process 0 alone calls these functions."""

import contextlib
import logging
from collections.abc import Collection, Mapping

from etils import epath

from jaxdist.checkpoints import _directory, _manifest
from jaxdist.checkpoints._chunks import DamagedError
from jaxdist.checkpoints._directory import Saved
from jaxdist.checkpoints._manifest import NewerFormatError, Score

_logger = logging.getLogger("jaxdist")


def scores(directory: epath.Path) -> dict[Saved, Score]:
    """Returns the score of each checkpoint that has one, oldest first."""
    found = {}
    for entry in _directory.entries(directory):
        with contextlib.suppress(DamagedError):
            if score := _manifest.read(directory / entry.name).score:
                found[entry] = score
    return found


def ranking(scored: Mapping[Saved, Score], name: str, mode: str) -> list[Saved]:
    """Returns the checkpoints that were scored in this way, best first; of equals, the earliest."""
    comparable = [entry for entry, score in scored.items() if score[:2] == (name, mode)]
    return sorted(comparable, key=lambda entry: (scored[entry].badness, entry))


def set_aside_damaged(directory: epath.Path, entry: Saved, problem: object) -> None:
    path = _directory.set_aside(directory, entry, "damaged")
    _logger.warning("Moved a damaged checkpoint to %s: %s.", path, problem)


def prune(directory: epath.Path, new: Saved, keep: int | None) -> None:
    """Removes the checkpoints before `new` that are neither among the newest nor the best."""
    entries = _directory.entries(directory)
    if entries[-1] > new:
        _logger.warning(
            "Saved step %d, but `resume` will take the later checkpoint %s. To go on from this "
            "one, call `rollback(%d)`.",
            new.step,
            directory / entries[-1].name,
            new.step,
        )
    earlier = [entry for entry in entries if entry < new and (keep or entry.step == new.step)]
    if not _surplus(earlier, new, keep):
        return
    sound = [entry for entry in earlier if _is_ours_and_whole(directory, entry)]
    # Whatever a run kept as its best stays, also if this run was not told of that metric.
    scored = scores(directory)
    best = {ranking(scored, *criterion)[0] for criterion in {s[:2] for s in scored.values()}}
    for entry in _surplus(sound, new, keep):
        if entry not in best:
            _directory.remove(directory, entry)


def _surplus(earlier: Collection[Saved], new: Saved, keep: int | None) -> list[Saved]:
    latest = {entry.step: entry for entry in (*earlier, new)}
    kept = sorted(latest.values(), reverse=True)[:keep]
    return [entry for entry in earlier if entry not in kept]


def _is_ours_and_whole(directory: epath.Path, entry: Saved) -> bool:
    """A run can restore frozen weights from its own, so their damage condemns no checkpoint."""
    folder = directory / entry.name
    try:
        _manifest.opened(folder, unchecked=set(_manifest.read(folder).frozen(folder)))
    except DamagedError as error:
        set_aside_damaged(directory, entry, error)
        return False
    except NewerFormatError:
        return False
    return True
