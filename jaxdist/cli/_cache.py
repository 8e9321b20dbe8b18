"""Keeps compiled programs from one run to the next, in JAX's persistent cache."""

import contextlib
import os
import pathlib

_FOLDER = "JAX_COMPILATION_CACHE_DIR"
_MOST_BYTES = 2**31


def use_compilation_cache() -> None:
    """Sets the environment that JAX reads at its import, unless the user has chosen.

    It is for jobs on one host. On GPUs only rank 0 writes entries, and in a program of the user's
    own, a process that finds none would wait for rank 0 to tune kernels with it.
    """
    enabled = os.environ.get("JAX_ENABLE_COMPILATION_CACHE", "1").lower()
    can_be_private = hasattr(os, "getuid")  # Not on Windows.
    if (
        not can_be_private
        or _FOLDER in os.environ
        or enabled in ("0", "false", "f", "no", "n", "off")
    ):
        return
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = pathlib.Path(home, "jaxdist")
    with contextlib.suppress(OSError):  # A run does not need the cache.
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if status.st_uid == os.getuid() and status.st_mode & 0o777 == 0o700:  # It holds code.
            _trim(folder)
            os.environ[_FOLDER] = str(folder.absolute())
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def _trim(folder: pathlib.Path) -> None:
    """Removes the oldest entries. JAX's own limit would also apply to a folder the script sets."""
    entries = [(path.stat(), path) for path in folder.glob("*-cache")]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        if (total := total + status.st_size) > _MOST_BYTES:
            path.unlink(missing_ok=True)
