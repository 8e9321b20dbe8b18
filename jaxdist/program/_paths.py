"""Local paths, and files that are written whole or read within limits."""

import json
import os
import pathlib
import re
from typing import Any

from jaxdist import _files

MAX_JSON_DEPTH = 200

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:/")  # One slash, since `pathlib` drops the second.


def local_path(path: str | os.PathLike[str]) -> pathlib.Path:
    """Returns `path`, unless it is a URL, which `pathlib` would take for a folder named `gs:`."""
    if _URL.match(os.fspath(path)):
        raise ValueError(
            f"{path} is a URL, and bundles and programs are local files. Give a local or mounted "
            "path, and copy to or from the store with its own tool."
        )
    return pathlib.Path(path)


def write_whole(path: pathlib.Path, data: bytes) -> None:
    """Writes a file and its folders, so that a failure leaves an older file as it was."""
    if local_path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file to write.")
    with _files.replacing(path) as partial:
        partial.write_bytes(data)


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = (item for item in level if isinstance(item, dict | list))
        level = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
    return bool(level)


def read_json(path: pathlib.Path, max_mebibytes: int) -> Any:
    """Returns a file's JSON. Raises a ValueError if it is none, too large or nested too deep."""
    if not path.is_file():
        raise ValueError(f"{path} is not a plain file.")
    if path.stat().st_size > max_mebibytes << 20:
        raise ValueError(f"{path} is larger than the limit of {max_mebibytes} MiB.")
    too_deep = ValueError(f"{path} is nested deeper than the limit of {MAX_JSON_DEPTH} levels.")
    try:
        value = json.loads(path.read_bytes())
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{path} is truncated or altered: it is not JSON ({error}).") from None
    if _too_deep(value):
        raise too_deep
    return value
