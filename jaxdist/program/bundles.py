"""A bundle's `manifest.json`: its format version, its functions and the checksums of its files."""

import contextlib
import dataclasses
import hashlib
import json
import os
import pathlib
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import jax

import jaxdist
from jaxdist.program import _formats
from jaxdist.program._paths import local_path, read_json
from jaxdist.program._signature import DAMAGE, Signature
from jaxdist.program._spec import Variable

MANIFEST = "manifest.json"
PROGRAM = "program.mlirbc"
WEIGHTS = "weights.safetensors"
CALL = "__call__"  # The name of the function of a bundle that was saved without `functions=`.
# A save makes its files the bundle's by giving their folder this name, and then moves them out.
INCOMING = ".jaxdist-incoming"
UNFINISHED = ".unfinished"  # While that folder has this file, its others do not count.

_FORMAT = "jaxdist.bundle"
_VERSION = 2
_MAX_MEBIBYTES = 64
_READ_ATTEMPTS = 5
_PROGRAM_FILE = re.compile(r"program(\.\w+)?\.mlirbc")

_T = TypeVar("_T")


def _file_checksum(path: pathlib.Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def program_file(function: str) -> str:
    return PROGRAM if function == CALL else f"program.{function}.mlirbc"


def _is_cached_file(path: pathlib.Path) -> bool:
    """Whether this is a link as Hugging Face's cache has them: from `snapshots` into `blobs`."""
    blobs = (f.with_name("blobs") for f in path.parent.resolve().parents if f.name == "snapshots")
    return path.resolve().parent in [folder.resolve() for folder in blobs]


def member(directory: pathlib.Path, name: str) -> pathlib.Path:
    """Returns the path of one of a bundle's files, which must lie inside it or in its cache."""
    path = directory / INCOMING / name
    if not path.exists() or path.with_name(UNFINISHED).exists():
        path = directory / name
    if not (path.resolve().is_relative_to(directory.resolve()) or _is_cached_file(path)):
        raise ValueError(f"{path} links outside the bundle. Replace the link with a copy.")
    if not path.is_file():
        raise ValueError(f"{directory} is not a whole bundle: it has no {name}.")
    return path


@dataclasses.dataclass(frozen=True)
class Function:
    """What the manifest says of one program."""

    signature: Signature
    no_gradient: str = ""  # Why the program has no gradient, or ''.
    custom_calls: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class BundleManifest:
    directory: pathlib.Path
    functions: dict[str, Function]
    parameters: frozenset[str] | None  # The weights to train. Format 1 does not say.
    checksums: dict[str, str]
    jax_version: str

    @property
    def weights(self) -> tuple[Variable, ...]:
        """Those of all functions, once each."""
        signatures = (function.signature for function in self.functions.values())
        return tuple({v.name: v for signature in signatures for v in signature.weights}.values())

    def choose(self, function: str | None) -> str:
        """Returns the function's name. None stands for the only one, or else the plain call."""
        names = list(self.functions)
        if function in names:
            return function
        if function is None and (len(names) == 1 or CALL in names):
            return names[0] if len(names) == 1 else CALL
        problem = "has several functions" if function is None else f"has no function {function!r}"
        raise ValueError(
            f"{self.directory} {problem}. Choose one of {names}, with --function=NAME or function=."
        )

    def intact(self, name: str) -> bool:
        return _file_checksum(member(self.directory, name)) == self.checksums[name]

    def verified(self, name: str) -> pathlib.Path:
        """Returns the path of a file whose checksum holds."""
        if not self.intact(name):
            raise ValueError(
                f"{self.directory / name} is truncated or altered: its checksum is not the one "
                f"in {MANIFEST}. Copy or save the bundle again."
            )
        return member(self.directory, name)


def write(
    directory: pathlib.Path, functions: Mapping[str, Function], parameters: Collection[str]
) -> None:
    """Writes the manifest of the files in `directory`."""
    files = (*map(program_file, functions), WEIGHTS)
    content = {
        "format": _FORMAT,
        "format_version": _VERSION,
        "written_by": {"jaxdist": jaxdist.__version__, "jax": jax.__version__},
        "files": {name: _file_checksum(directory / name) for name in files},
        "parameters": sorted(parameters),
        "functions": {
            name: {
                "no_gradient": function.no_gradient,
                "custom_calls": function.custom_calls,
                "signature": function.signature.to_json(),
            }
            for name, function in functions.items()
        },
    }
    text = json.dumps({**content, "checksum": _checksum(content)}, indent=1)
    (directory / MANIFEST).write_text(text + "\n", encoding="utf-8")
    _content(directory)  # What is past the limits of reading must not replace a bundle.


def _content(directory: pathlib.Path) -> dict[str, Any]:
    path = member(directory, MANIFEST)
    content = read_json(path, _MAX_MEBIBYTES)
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise ValueError(f"{path} is not the manifest of a jaxdist bundle.")
    return content


def own_files(directory: pathlib.Path) -> set[str]:
    """Returns the names of a bundle's files, damaged or not. Empty if the folder is no bundle."""
    try:
        listed = _content(directory).get("files")
    except ValueError:
        return set()
    names = listed if isinstance(listed, dict) else [PROGRAM]
    return {MANIFEST, WEIGHTS, *filter(_PROGRAM_FILE.fullmatch, names)}


def set_aside(directory: pathlib.Path) -> pathlib.Path:
    """Returns where a killed save of format 1 may have left the older bundle."""
    return directory.with_name(f".{directory.name}.older")


def _parse(directory: pathlib.Path, content: Mapping[str, Any]) -> BundleManifest:
    if content["format_version"] == 1:
        entries, parameters = {CALL: content}, None
    else:
        entries, parameters = content["functions"], frozenset(content["parameters"])
    if not entries or not all(map(str.isidentifier, entries)):
        raise ValueError(f"its functions are {list(entries)}")
    functions = {
        name: Function(
            Signature.from_json(entry["signature"]),
            str(entry["no_gradient"]),
            tuple(entry["custom_calls"]),
        )
        for name, entry in entries.items()
    }
    checksums = {name: content["files"][name] for name in (*map(program_file, entries), WEIGHTS)}
    return BundleManifest(directory, functions, parameters, checksums, content["written_by"]["jax"])


def read(path: str | os.PathLike[str]) -> BundleManifest:
    directory = local_path(path)
    if not directory.exists() and set_aside(directory).is_dir():
        directory = set_aside(directory)
    if not directory.exists():
        raise FileNotFoundError(f"There is no bundle at {directory}.")
    if not directory.is_dir():
        if directory.is_file() and (found := _formats.foreign(directory)):
            raise ValueError(f"Cannot read {directory} as a bundle: {found}.")
        raise ValueError(f"{directory} is a file. A bundle is the folder that holds {MANIFEST}.")
    content = _content(directory)
    version = content.get("format_version")
    if isinstance(version, int) and version > _VERSION:
        raise ValueError(
            f"{directory / MANIFEST} has format {version}, and jaxdist {jaxdist.__version__} "
            f"reads up to {_VERSION}. Upgrade jaxdist to open it."
        )
    fix = "Copy or save the bundle again."
    if content.pop("checksum", None) != _checksum(content):
        raise ValueError(f"{directory / MANIFEST} is altered: its checksum does not hold. {fix}")
    try:
        return _parse(directory, content)
    except (ValueError, *DAMAGE) as error:
        raise ValueError(f"{directory / MANIFEST} is damaged ({error!r:.200}). {fix}") from None


def _stamp(directory: pathlib.Path) -> list[tuple[int, int]]:
    """Returns something that each step of a save into the folder changes."""
    found = []
    for name in (INCOMING, MANIFEST):
        with contextlib.suppress(OSError):
            status = (directory / name).stat()
            found.append((status.st_ino, status.st_mtime_ns))
    return found


def opened(path: str | os.PathLike[str], reader: Callable[[BundleManifest], _T]) -> _T:
    """Returns `reader(manifest)`, reading again if a save replaced the files meanwhile."""
    directory = local_path(path)
    for _ in range(_READ_ATTEMPTS):
        before = _stamp(directory)
        try:
            result = reader(read(directory))
        except (ValueError, FileNotFoundError):
            if _stamp(directory) == before:
                raise
        else:
            if _stamp(directory) == before:
                return result
    raise ValueError(f"{path} was replaced each time that it was read. Load it again.")
