"""A barrier through files in a shared folder, for processes that have not joined a job."""

import os
import pathlib
import re
import time
import urllib.parse

from jaxdist.cluster import checked_timeout, name_ranks

_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 1.0


def file_barrier(
    folder: str | os.PathLike[str], name: str, rank: int, size: int, timeout: float | None
) -> None:
    """Writes `ready.<name>.<rank>.done` and waits for the same file of every other rank.

    The files stay, since no rank knows when the others have seen them. A process without peers
    writes nothing.
    """
    seconds = checked_timeout(timeout)
    if size == 1:
        return
    if re.match(r"\w{2,}:/", os.fspath(folder)):
        raise ValueError(f"{folder} is a URL. Give a folder that every worker has mounted.")
    folder = pathlib.Path(folder)
    markers = [f"ready.{urllib.parse.quote(name, safe='')}.{peer}.done" for peer in range(size)]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / markers[rank]).touch()
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
    while True:
        # A listing, because NFS remembers for a while that a file was absent.
        present = set(os.listdir(folder))
        missing = [peer for peer, marker in enumerate(markers) if marker not in present]
        if not missing:
            return
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError(
                f"{name_ranks(missing)} did not get ready within {seconds:g} s: there is no "
                f"{folder / markers[missing[0]]}. Check that every worker runs and sees this "
                "folder, or raise `timeout`."
            )
        time.sleep(min(pause, left))
        pause = min(1.2 * pause, _LONGEST_PAUSE)
