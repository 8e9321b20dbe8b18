"""Who started this process, where a launcher's variables leave that open."""

import contextlib

import psutil


def starter_without(variable: str) -> int:
    """Returns the id of the nearest ancestor that lacks `variable`, and so is the one to set it."""
    for parent in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):  # A launcher that belongs to root is closed to us.
            if variable in parent.environ():
                continue
        return parent.pid
    return 0


def is_run_by(pid: int) -> bool:
    """Whether this process is `pid` or descends from it, with no prompt in between.

    A program that has options at most, such as `bash -l` or a bare `python`, is taken for a prompt.
    """
    own = psutil.Process()
    with contextlib.suppress(psutil.Error):
        for process in (own, *own.parents()):
            if all(argument.startswith("-") for argument in process.cmdline()[1:]):
                return False
            if process.pid == pid:
                return True
    return False
