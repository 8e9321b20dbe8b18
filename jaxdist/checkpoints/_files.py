"""The checkpoint format: named NumPy arrays in Orbax's files, with a manifest of checksums.

One process calls these functions. Orbax is told so, and never waits for another.
"""

import asyncio
import hashlib
import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

FORMAT = 1
_NAME = re.compile(r"(0|[1-9][0-9]*)(?:\.([1-9][0-9]*))?")
_METADATA = "_CHECKPOINT_METADATA"  # Orbax's JSON file, which holds the manifest.
_UNFINISHED = "*.orbax-checkpoint-tmp*"


class DamagedError(ValueError):
    """A checkpoint's files are not the ones that were written."""


class Entry(NamedTuple):
    """One checkpoint's folder. Entries sort from oldest to newest."""

    step: int
    generation: int  # A step saved again gets a new folder, so that the old one stays whole.

    @property
    def name(self) -> str:
        return f"{self.step}.{self.generation}" if self.generation else str(self.step)


def entries(directory: epath.Path) -> list[Entry]:
    """Returns the finished checkpoints in `directory`, oldest first."""
    found = []
    for path in directory.iterdir() if directory.exists() else ():
        if (match := _NAME.fullmatch(path.name)) and path.is_dir():
            import orbax.checkpoint as ocp

            # On an object store Orbax writes in place, and marks the folder when it has finished.
            if ocp.utils.is_checkpoint_finalized(path):
                found.append(Entry(int(match[1]), int(match[2] or 0)))
    return sorted(found)


def is_checkpoint(path: epath.Path) -> bool:
    """Whether a folder is, or is left of, a checkpoint, and not a user's own of the same name."""
    names = {child.name for child in path.iterdir()}
    return not names or not names.isdisjoint({_METADATA, "_METADATA", "manifest.ocdbt"})


def remove_unfinished(directory: epath.Path) -> None:
    """Removes what killed saves left behind."""
    for path in directory.glob(_UNFINISHED):
        path.rmtree()


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    class Reader(ocp.type_handlers.NumpyHandler):
        """Lets all reads end before it raises: abandoned ones would each print a traceback."""

        async def deserialize(self, infos: Any, args: Any = None) -> list[Any]:
            read_some = super().deserialize
            reads = (read_some([info]) for info in infos)
            results: list[Any] = await asyncio.gather(*reads, return_exceptions=True)
            for result in results:
                if isinstance(result, BaseException):
                    raise result
            return [array for (array,) in results]

    rank = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=rank, active_processes={rank})
    # Orbax warns if it has no handler for JAX arrays, though it gets none.
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, Reader()), (jax.Array, ocp.type_handlers.ArrayHandler())
    )
    handler = ocp.PyTreeCheckpointHandler(
        multiprocessing_options=alone, use_compression=False, type_handler_registry=registry
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def as_bytes(array: np.ndarray) -> np.ndarray:
    """Returns an array's bytes in C order, without a copy where it can."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _describe(name: str, array: np.ndarray) -> dict[str, Any]:
    return {
        "name": name,
        "shape": list(array.shape),
        "dtype": array.dtype.name,
        "sha256": hashlib.sha256(as_bytes(array).data).hexdigest(),
    }


def _digest(contents: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


def write(path: epath.Path, arrays: Mapping[str, np.ndarray], per_replica: Collection[str]) -> None:
    """Writes a checkpoint, which appears at `path` whole or not at all."""
    import orbax.checkpoint as ocp

    contents = {
        "arrays": [_describe(name, array) for name, array in arrays.items()],
        "per_replica": sorted(per_replica),
    }
    # Orbax refuses empty arrays, and reads dots and slashes in a key as structure.
    tree = {str(i): array for i, array in enumerate(arrays.values()) if array.size}
    manifest = {"format": FORMAT, "sha256": _digest(contents), "contents": contents}
    with _checkpointer() as checkpointer:
        args = ocp.args.PyTreeSave(tree)
        checkpointer.save(path, args=args, force=True, custom_metadata=manifest)


def _read_manifest(path: epath.Path) -> list[dict[str, Any]]:
    try:
        manifest = json.loads((path / _METADATA).read_bytes())["custom_metadata"]
        newer = manifest["format"] > FORMAT
        intact = newer or manifest["sha256"] == _digest(manifest["contents"])
    except FileNotFoundError:
        raise DamagedError(f"it has no file {_METADATA}") from None
    except (ValueError, KeyError, TypeError):
        raise DamagedError("its manifest is unreadable") from None
    if newer:
        raise ValueError(
            f"The checkpoint {path} has format {manifest['format']}, and this jaxdist reads "
            f"formats up to {FORMAT}. Upgrade jaxdist."
        )
    if not intact:
        raise DamagedError("its manifest does not match its checksum")
    return manifest["contents"]["arrays"]


def read(path: epath.Path) -> dict[str, np.ndarray]:
    """Returns a checkpoint's arrays by name.

    Raises:
        DamagedError: If any byte of them may differ from what was written.
        ValueError: If a newer jaxdist wrote the checkpoint.
    """
    listed = _read_manifest(path)
    empty = {
        str(i): np.zeros(entry["shape"], jnp.dtype(entry["dtype"]))
        for i, entry in enumerate(listed)
        if 0 in entry["shape"]
    }
    try:
        with _checkpointer() as checkpointer:
            tree = {**checkpointer.restore(path), **empty}
        arrays = {entry["name"]: np.asarray(tree[str(i)]) for i, entry in enumerate(listed)}
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # Orbax raises many kinds, a bare Exception among them.
        raise DamagedError(f"Orbax cannot read its arrays ({type(error).__name__})") from error
    for entry in listed:
        if _describe(entry["name"], arrays[entry["name"]]) != entry:
            raise DamagedError(f"the array {entry['name']!r} does not match its checksum")
    return arrays
