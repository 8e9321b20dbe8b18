"""Keeps a run of `jaxdist train` from continuing, or overwriting, the work of another."""

import contextlib
import json
import pathlib
import shutil
from collections.abc import Iterator, Mapping
from typing import Any

from jaxdist import _files

CONFIG = "config.json"
CHECKPOINTS = "checkpoints"
METRICS = "metrics.jsonl"
MODEL = "model"
PROGRAM = "train_program.mlirbc"
SUMMARY = "summary.json"

_FORMAT = 1
_MAX_MEBIBYTES = 1
# What a setting was in a run whose config does not list it.
_UNLISTED = {"depth": 4, "width": 192, "heads": 4, "context": 64}
_UNLISTED_FOR_LOCAL_STEPS = {"wire_dtype": None, "fragments": 1, "delay": 0}
_ELSEWHERE = "choose another --workdir."


def write_json(path: pathlib.Path, value: Any) -> None:
    """Replaces a file whole, or not at all."""
    with _files.replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def _saved_settings(path: pathlib.Path) -> dict[str, Any]:
    from jaxdist.program import read_json

    try:
        config = read_json(path, _MAX_MEBIBYTES)
    except ValueError as error:
        raise ValueError(f"{error} Restore it, or {_ELSEWHERE}") from None
    try:
        if config["format"] <= _FORMAT:
            is_local = config["settings"].get("strategy") in ("local_sgd", "diloco")
            return _UNLISTED | (_UNLISTED_FOR_LOCAL_STEPS if is_local else {}) | config["settings"]
    except (AttributeError, ValueError, KeyError, TypeError):
        raise ValueError(
            f"{path} is damaged, or not from jaxdist train. Restore it, or {_ELSEWHERE}"
        ) from None
    raise ValueError(f"{path} has format {config['format']}. Upgrade jaxdist, or {_ELSEWHERE}")


def earlier_settings(workdir: pathlib.Path) -> dict[str, Any] | None:
    """Returns the settings of the run here. One that has saved nothing may be tried afresh."""
    has_work = any(workdir.glob(f"{CHECKPOINTS}/[0-9]*")) or (workdir / MODEL).exists()
    saved = _saved_settings(workdir / CONFIG) if (workdir / CONFIG).exists() else None
    return saved if has_work else None


def _difference(name: str, saved: Any, now: Any) -> str:
    if name == "data":
        return "--data had other contents"
    was, is_now = ("unset" if value is None else value for value in (saved, now))
    return f"--{name} was {was} and is now {is_now}"


def _check(workdir: pathlib.Path, settings: Mapping[str, Any]) -> None:
    if not (workdir / CONFIG).exists():
        for name in (CHECKPOINTS, METRICS, MODEL, PROGRAM, SUMMARY):
            if (workdir / name).exists():
                raise ValueError(
                    f"{workdir} has {name} but no {CONFIG}, so it is no run of jaxdist train. "
                    f"Move that away, or {_ELSEWHERE}"
                )
        return
    saved = earlier_settings(workdir) or {}
    # Another strategy has other settings; its name is the difference.
    shared = [name for name in settings if name in saved]
    differences = [_difference(n, saved[n], settings[n]) for n in shared if saved[n] != settings[n]]
    if differences:
        raise ValueError(
            f"{workdir} holds a run with another configuration: {'; '.join(differences)}. To "
            f"continue it, pass its flags, which {CONFIG} lists. Otherwise {_ELSEWHERE}"
        )


def forget_fault(workdir: pathlib.Path, step: int) -> None:
    """Removes what `fit` saved before a NaN, if the run has no other checkpoint.

    A run that diverges at once may then be tried again with other flags.
    """
    if [path.name for path in workdir.glob(f"{CHECKPOINTS}/[0-9]*")] == [str(step)]:
        shutil.rmtree(workdir / CHECKPOINTS)


@contextlib.contextmanager
def claim(workdir: pathlib.Path, settings: Mapping[str, Any]) -> Iterator[None]:
    """Holds a new workdir, or one whose run has these settings. Raises ValueError otherwise."""
    if workdir.exists() and not workdir.is_dir():
        raise ValueError(f"{workdir} is a file. Move it away, or {_ELSEWHERE}")
    workdir.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_files.locked(workdir))
        except BlockingIOError:
            raise ValueError(
                f"Another jaxdist train is running in {workdir}. Wait for it, or {_ELSEWHERE}"
            ) from None
        _check(workdir, settings)
        write_json(workdir / CONFIG, {"format": _FORMAT, "settings": settings})
        yield
