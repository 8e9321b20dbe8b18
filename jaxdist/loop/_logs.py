"""What `fit` shows and writes: a progress bar, metrics.jsonl and TensorBoard events."""

import contextlib
import json
import logging
import math
import os
import pathlib
import re
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxdist import _files
from jaxdist.loop import _tensorboard

_logger = logging.getLogger("jaxdist")
Record = Mapping[str, Any]  # "step", and metrics by name.


def local_folder(logdir: str | os.PathLike[str]) -> pathlib.Path:
    path = os.fspath(logdir)
    if re.match(r"[\w+.-]+:/", path):  # `pathlib` drops a URL's second slash.
        raise ValueError(f"logdir is {path!r}, but logs need a local folder. Pass one, or on_log=.")
    return pathlib.Path(path).expanduser().absolute()


def _set_aside_after(path: pathlib.Path, step: int) -> None:
    """Moves the records of steps that are being taken again to a file beside `path`."""
    with path.open("r+b") as file:
        size = 0
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                pass  # A line that someone else wrote stays.
            size += len(line)
        file.seek(size)
        if later := file.read():
            with path.with_name("metrics.superseded.jsonl").open("ab") as backup:
                backup.write(later.removesuffix(b"\n") + b"\n")
            file.truncate(size)


@contextlib.contextmanager
def log_files(folder: pathlib.Path, start: int) -> Iterator[Callable[[Record], None]]:
    """Yields a function that appends a record to the logs of a run now at step `start`."""
    import tensorboardX

    path = folder / "metrics.jsonl"
    folder.mkdir(parents=True, exist_ok=True)
    path.touch()
    writers: list[tensorboardX.SummaryWriter] = []
    unshown = {"step"}

    def begin(kept: int) -> None:  # A run without a record supersedes nothing.
        _set_aside_after(path, kept)
        # The file's name holds the time in seconds, which two runs can share.
        suffix = f".{start}.{uuid.uuid4().hex[:8]}"
        writers.append(
            tensorboardX.SummaryWriter(str(folder), purge_step=kept + 1, filename_suffix=suffix)
        )

    def write(record: Record) -> None:
        plain = {name: _plain(value) for name, value in record.items()}
        with _files.naming(path):
            if not writers:
                begin(min(start, record["step"] - 1))
            with path.open("a", encoding="utf-8") as lines:
                print(json.dumps(plain, default=str), file=lines)
        with _files.naming(folder):
            for name, value in record.items():
                if name in unshown or value is None:
                    continue
                if not _tensorboard.add(writers[0], name, value, record["step"]):
                    unshown.add(name)
                    _logger.warning("TensorBoard cannot show %r. It is only in %s.", name, path)
            writers[0].flush()

    try:
        yield write
    finally:
        with _files.naming(folder):
            for writer in writers:
                writer.close()


def _plain(value: Any) -> Any:
    """Returns strict JSON for a value, which may be an array that `on_eval` has added."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def say(line: str) -> None:
    """Writes a line where the progress bar goes."""
    with contextlib.suppress(OSError):  # After SIGHUP or Ctrl-C, the terminal or pipe may be gone.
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
