"""The files at the top of a checkpoint: Orbax's list of arrays, and the manifest of checksums."""

import dataclasses
import functools
import hashlib
import json
import time
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from etils import epath

from jaxdist.checkpoints._chunks import (
    HEADER,
    DamagedError,
    StoredArray,
    in_threads,
    read_file,
    write_file,
)
from jaxdist.checkpoints._stores import store_of

FORMAT = 2
_METADATA = "_CHECKPOINT_METADATA"  # Orbax's JSON file, which holds the manifest.
_TREE = "_METADATA"
_FINISHED = "commit_success.txt"
_HANDLER = "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler"


class NewerFormatError(ValueError):
    """A later jaxdist wrote the checkpoint."""


class Score(NamedTuple):
    """The value of the metric that decides which checkpoint is best."""

    name: str
    mode: str
    value: float

    @property
    def badness(self) -> float:
        return self.value if self.mode == "min" else -self.value


@dataclasses.dataclass(frozen=True)
class CheckpointManifest:
    """A checkpoint's description, known to be as it was written."""

    format: int
    digest: str
    contents: dict[str, Any]

    @functools.cached_property
    def arrays(self) -> dict[str, StoredArray]:
        """The arrays by name. Format 1 lists them in another way."""
        return {fields["name"]: StoredArray.from_json(fields) for fields in self.contents["arrays"]}

    @property
    def score(self) -> Score | None:
        return Score(**fields) if (fields := self.contents.get("score")) else None

    def frozen(self, folder: epath.Path) -> list[str]:
        """Returns the arrays that were not trained. Without a list, those that share a file."""
        if "frozen" in self.contents or self.format == 1:
            return self.contents.get("frozen", [])
        is_linked = store_of(folder).is_linked
        return [
            name
            for name, array in self.arrays.items()
            if any(is_linked(folder / array.key / file) for file in array.files if file != HEADER)
        ]


def keys_for(names: Sequence[str]) -> list[str]:
    """Returns each name, or a substitute where it would be no folder of its own on every system."""
    folded = [name.casefold() for name in names]
    parents = {name[:i] for name in folded for i, c in enumerate(name) if c == "/"}
    keys, taken = [], set()
    for i, (name, spelling) in enumerate(zip(names, folded, strict=True)):
        parts = name.split("/")
        plain = name.isprintable() and "\\" not in name and len(name.encode()) <= 240
        plain = plain and all(p and p[0] != "." and not p.endswith(".__lock") for p in parts)
        is_free = spelling not in taken and spelling not in parents
        keys.append(name if plain and is_free else f"renamed/{i}")
        taken.add(spelling)
    return keys


def _digest(contents: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


def write(folder: epath.Path, arrays: Iterable[StoredArray], facts: dict[str, Any]) -> None:
    """Completes a folder that holds `arrays`. `facts` go in the manifest beside them."""
    arrays = list(arrays)
    leaf = {"value_type": "np.ndarray", "skip_deserialize": False}
    tree = {
        "tree_metadata": {
            str((a.key,)): {"key_metadata": [{"key": a.key, "key_type": 2}], "value_metadata": leaf}
            for a in arrays
        },
        "use_ocdbt": False,
        "use_zarr3": False,
        "store_array_data_equal_to_fill_value": True,
        "custom_metadata": None,
    }
    checksum = write_file(folder / _TREE, json.dumps(tree).encode())
    listed = {"arrays": [array.to_json() for array in arrays], "files": {_TREE: checksum}}
    contents = json.loads(json.dumps({**listed, **facts}))  # As it will be read, for the digest.
    metadata = {
        "item_handlers": _HANDLER,
        "metrics": {},
        "performance_metrics": {},
        "init_timestamp_nsecs": time.time_ns(),
        "commit_timestamp_nsecs": time.time_ns(),
        "custom_metadata": {"format": FORMAT, "sha256": _digest(contents), "contents": contents},
    }
    write_file(folder / _METADATA, json.dumps(metadata).encode())
    write_file(folder / _FINISHED, b"Checkpoint commit was successful")


def read(folder: epath.Path) -> CheckpointManifest:
    """Raises DamagedError, NewerFormatError, or the OSError that kept it from reading."""
    try:
        stored = json.loads((folder / _METADATA).read_bytes())["custom_metadata"]
        version = stored["format"]
        if version <= FORMAT:
            manifest = CheckpointManifest(version, stored["sha256"], stored["contents"])
    except FileNotFoundError:
        raise DamagedError(f"it has no file {_METADATA}") from None
    except (ValueError, KeyError, TypeError):
        raise DamagedError("its manifest is unreadable") from None
    if version > FORMAT:
        raise NewerFormatError(
            f"The checkpoint {folder} has format {version}, and this jaxdist reads formats up to "
            f"{FORMAT}. Upgrade jaxdist."
        )
    if version not in (1, 2) or manifest.digest != _digest(manifest.contents):
        raise DamagedError("its manifest does not match its checksum")
    return manifest


def opened(folder: epath.Path, unchecked: Collection[str] = ()) -> CheckpointManifest:
    """Like `read`, and also checks all that it can without reading the arrays' values."""
    manifest = read(folder)
    if manifest.format > 1:
        for name, checksum in manifest.contents["files"].items():
            read_file(folder / name, checksum, "Orbax's list of arrays")
        arrays = (array for name, array in manifest.arrays.items() if name not in unchecked)
        in_threads(functools.partial(array.check_files, folder) for array in arrays)
    return manifest


def owner(folder: epath.Path) -> Literal["jaxdist", "orbax", "unknown"]:
    """Tells what is, or is left of, one of our checkpoints from other folders of such a name."""
    names = {path.name for path in folder.iterdir()}
    if {"step", "seed"} <= names and names & {_METADATA, _TREE, _FINISHED}:
        return "jaxdist"
    if _METADATA not in names:
        if {"manifest.ocdbt", _FINISHED} <= names:  # Format 1, if only its manifest were there.
            return "jaxdist"
        return "orbax" if _TREE in names or "default" in names else "unknown"
    data = (folder / _METADATA).read_bytes()
    try:
        is_orbaxs = "item_handlers" in json.loads(data)
    except (ValueError, TypeError):
        is_orbaxs = "default" in names  # The folder in which a CheckpointManager puts its item.
    return "orbax" if is_orbaxs and b'"per_replica"' not in data else "jaxdist"
