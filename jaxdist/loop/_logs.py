"""What `fit` shows and writes: a progress bar, metrics.jsonl and TensorBoard events."""

import contextlib
import json
import math
import os
import pathlib
import sys
from collections.abc import Callable, Iterator, Mapping

Record = Mapping[str, float]  # "step", and metrics by name.


def _drop_after(path: pathlib.Path, step: int) -> None:
    """Cuts off the records of steps that are about to be taken again, and a half-written one."""
    with path.open("r+b") as file:
        size = 0
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                pass  # A line that someone else wrote stays.
            size += len(line)
        file.truncate(size)


@contextlib.contextmanager
def log_files(logdir: str | os.PathLike[str], start: int) -> Iterator[Callable[[Record], None]]:
    """Yields a function that appends a record to the logs of a run now at step `start`."""
    import tensorboardX

    path = pathlib.Path(logdir, "metrics.jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    _drop_after(path, start)
    # The file's name holds the time in seconds, which two runs can share.
    events = tensorboardX.SummaryWriter(
        str(path.parent.absolute()), purge_step=start + 1, filename_suffix=f".{start}"
    )
    with events, path.open("a", encoding="utf-8") as lines:

        def write(record: Record) -> None:
            strict = {name: v if math.isfinite(v) else None for name, v in record.items()}
            print(json.dumps(strict), file=lines, flush=True)
            for name, value in record.items():
                if name != "step" and math.isfinite(value):
                    events.add_scalar(name, value, record["step"])
            events.flush()

        yield write


def say(line: str) -> None:
    """Writes a line where the progress bar goes."""
    print(line, file=sys.stderr, flush=True)


class _Lines:
    """A stream that gives each redrawing of a bar its own line, for logs and pipes."""

    def __init__(self) -> None:
        self._last = ""

    def write(self, text: str) -> None:
        line = text.strip()
        if line and line != self._last:
            say(line)
            self._last = line

    def flush(self) -> None:
        pass


@contextlib.contextmanager
def progress_bar(start: int, total: int | None) -> Iterator[Callable[[int, float, float], None]]:
    """Yields `show(step, loss, rows_per_second)`, which updates a bar on stderr."""
    import tqdm

    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    layout = "step {n} [{elapsed}{postfix}]"
    if total:
        layout = "{percentage:3.0f}%|{bar:20}| step {n}/{total} [{elapsed}<{remaining}{postfix}]"
    with tqdm.tqdm(
        initial=start,
        total=total,
        file=sys.stderr if live else _Lines(),
        mininterval=0.1 if live else 5,
        miniters=1,
        bar_format=layout,
    ) as bar:

        def show(step: int, loss: float, rows_per_second: float) -> None:
            bar.set_postfix_str(f"loss {loss:.4g}, {rows_per_second:,.0f} rows/s", refresh=False)
            bar.update(step - bar.n)

        yield show
