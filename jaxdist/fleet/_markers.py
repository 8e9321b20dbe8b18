"""A barrier through files in a shared folder, for processes that have not joined a job.

A file may be left from an earlier run, so its presence proves nothing. Each call draws a random
token instead. The others answer rank 0's token with their own, and rank 0 lists the answers.
"""

import errno
import json
import os
import pathlib
import re
import secrets
import time
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

from jaxdist import _files
from jaxdist.cluster import checked_timeout, name_ranks

_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 1.0


def file_barrier(
    folder: str | os.PathLike[str], name: str, rank: int, size: int, timeout: float | None
) -> None:
    """Writes `ready.<name>.<rank>.done`, and waits until every other rank has come to this call.

    The files stay, since no rank knows when the others have seen them. A process without peers
    writes nothing.
    """
    seconds = checked_timeout(timeout)
    if size == 1:
        return
    if re.match(r"\w{2,}:/", os.fspath(folder)):
        raise ValueError(f"{folder} is a URL. Give a folder that every worker has mounted.")
    folder = pathlib.Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    quoted = urllib.parse.quote(name, safe="")
    markers = [folder / f"ready.{quoted}.{peer}.done" for peer in range(size)]
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
    for missing in _answer(markers, rank) if rank else _call_roll(markers):
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError(
                f"{name_ranks(missing)} did not get ready within {seconds:g} s: this run has not "
                f"written {markers[missing[0]]}. Check that every worker runs and sees this "
                "folder, or raise `timeout`."
            )
        time.sleep(min(pause, left))
        pause = min(1.2 * pause, _LONGEST_PAUSE)


def _call_roll(markers: Sequence[pathlib.Path]) -> Iterator[list[int]]:
    """Rank 0's part. Yields the missing ranks for as long as there are any."""
    token = secrets.token_hex(8)
    # If the name is used again at once, a slow rank has yet to read that it may pass.
    released = _read(markers[0]).get("released", [])
    answers = [token] + [""] * (len(markers) - 1)
    _write(markers[0], token=token, answers=answers, released=released)
    while missing := [peer for peer, answer in enumerate(answers) if not answer]:
        yield missing
        _refresh(markers[0].parent)
        notes = {peer: _read(markers[peer]) for peer in missing}
        if came := [peer for peer in missing if notes[peer].get("answering") == token]:
            for peer in came:
                answers[peer] = notes[peer]["token"]
            released = answers if all(answers) else released
            _write(markers[0], token=token, answers=answers, released=released)


def _answer(markers: Sequence[pathlib.Path], rank: int) -> Iterator[list[int]]:
    """Another rank's part. Yields the missing ranks for as long as there are any."""
    token, answering = secrets.token_hex(8), None
    while True:
        present = _refresh(markers[0].parent)
        roll = _read(markers[0])
        if token in roll.get("released", []):
            return
        if roll.get("token", "") != answering:
            answering = roll.get("token", "")
            _write(markers[rank], token=token, answering=answering)
        if token in roll.get("answers", []):
            yield [peer for peer, answer in enumerate(roll["answers"]) if not answer]
        else:
            others = (peer for peer in range(1, len(markers)) if peer != rank)
            yield [0, *(peer for peer in others if markers[peer].name not in present)]


def _refresh(folder: pathlib.Path) -> set[str]:
    """Lists the folder, because NFS otherwise remembers for a while what a name led to."""
    return set(os.listdir(folder))


def _read(marker: pathlib.Path) -> dict[str, Any]:
    try:
        note = json.loads(marker.read_bytes())
    except ValueError:  # Another program's marker, such as Paddle's empty one.
        return {}
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return {}
    return note if isinstance(note, dict) else {}


def _write(marker: pathlib.Path, **note: Any) -> None:
    with _files.replacing(marker) as draft:
        draft.write_text(json.dumps(note))
