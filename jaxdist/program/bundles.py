"""A bundle's `manifest.json`: its format version, its signature and the checksums of its files."""

import dataclasses
import hashlib
import json
import pathlib
from typing import Any

import jax

import jaxdist
from jaxdist.program._signature import Signature

MANIFEST = "manifest.json"
PROGRAM = "program.mlirbc"
WEIGHTS = "weights.safetensors"

_FORMAT = "jaxdist.bundle"
_VERSION = 1


def _file_checksum(path: pathlib.Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def member(directory: pathlib.Path, name: str) -> pathlib.Path:
    """Returns the path of one of a bundle's files, which must be a plain file inside it."""
    path = directory / name
    if not path.resolve().is_relative_to(directory.resolve()):
        raise ValueError(f"{path} links outside the bundle. Replace the link with a copy.")
    if not path.is_file():
        raise ValueError(f"{directory} is not a whole bundle: it has no {name}.")
    return path


@dataclasses.dataclass(frozen=True)
class Manifest:
    directory: pathlib.Path
    signature: Signature
    checksums: dict[str, str]
    jax_version: str
    no_gradient: str  # Why the program has no gradient, or ''.

    def intact(self, name: str) -> bool:
        return _file_checksum(member(self.directory, name)) == self.checksums[name]

    def verified(self, name: str) -> pathlib.Path:
        """Returns the path of a file whose checksum holds."""
        if not self.intact(name):
            raise ValueError(
                f"{self.directory / name} is truncated or altered: its checksum is not the one "
                f"in {MANIFEST}. Copy or save the bundle again."
            )
        return self.directory / name


def write(
    directory: pathlib.Path, signature: Signature, no_gradient: str, custom_calls: list[str]
) -> None:
    content = {
        "format": _FORMAT,
        "format_version": _VERSION,
        "written_by": {"jaxdist": jaxdist.__version__, "jax": jax.__version__},
        "files": {name: _file_checksum(directory / name) for name in (PROGRAM, WEIGHTS)},
        "no_gradient": no_gradient,
        "custom_calls": custom_calls,
        "signature": signature.to_json(),
    }
    text = json.dumps({**content, "checksum": _checksum(content)}, indent=1)
    (directory / MANIFEST).write_text(text + "\n", encoding="utf-8")


def _content(directory: pathlib.Path) -> dict[str, Any]:
    path = member(directory, MANIFEST)
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or altered: it is not JSON ({error}).") from None
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise ValueError(f"{path} is not the manifest of a jaxdist bundle.")
    return content


def is_bundle(directory: pathlib.Path) -> bool:
    try:
        _content(directory)
    except ValueError:
        return False
    return True


def set_aside(directory: pathlib.Path) -> pathlib.Path:
    """Returns where a save keeps the older bundle for a moment, if folders cannot be swapped."""
    return directory.with_name(f".{directory.name}.older")


def read(directory: pathlib.Path) -> Manifest:
    if not directory.exists() and set_aside(directory).is_dir():
        directory = set_aside(directory)
    if not directory.exists():
        raise FileNotFoundError(f"There is no bundle at {directory}.")
    if not directory.is_dir():
        raise ValueError(f"{directory} is a file. A bundle is the folder that holds {MANIFEST}.")
    content = _content(directory)
    version = content.get("format_version")
    if isinstance(version, int) and version > _VERSION:
        raise ValueError(
            f"{directory / MANIFEST} has format {version}, and jaxdist {jaxdist.__version__} "
            f"reads up to {_VERSION}. Upgrade jaxdist to open it."
        )
    if content.pop("checksum", None) != _checksum(content):
        raise ValueError(
            f"{directory / MANIFEST} is altered: its checksum does not hold. "
            "Copy or save the bundle again."
        )
    return Manifest(
        directory,
        Signature.from_json(content["signature"]),
        content["files"],
        content["written_by"]["jax"],
        content["no_gradient"],
    )
