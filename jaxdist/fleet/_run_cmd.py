"""`run_cmd`: a shell command with Paddle's retry settings."""

from jaxdist.fleet import _shell


def run_cmd(cmd: str, time_out: float = -1, sleep_inter: float = -1) -> str:
    r"""Runs a command in bash with `pipefail`, and returns its stdout.

    Args:
        cmd: Shell code. Put a file's name into it through `shlex.quote`.
        time_out: A budget in milliseconds. If it is positive, a command that fails is run again
            until the budget ends, and then killed with its children. Otherwise there is one
            attempt, which may take any time.
        sleep_inter: The milliseconds between attempts, if positive.

    Raises:
        subprocess.CalledProcessError: With the status and stderr of the last attempt that ended.
        TimeoutError: The budget ended during the first attempt.

    Examples:
        >>> run_cmd("echo one two | wc -w").split()
        ['2']
    """
    if time_out > 0:
        return _shell.run_until(cmd, time_out / 1000, sleep_inter / 1000)
    return _shell.run_once(cmd)
