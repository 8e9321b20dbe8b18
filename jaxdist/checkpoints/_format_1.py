"""Reads checkpoints of format 1: whole arrays in Orbax's OCDBT files, keyed by their position."""

import asyncio
import hashlib
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from jaxdist.checkpoints._chunks import DamagedError
from jaxdist.checkpoints._manifest import CheckpointManifest

# TensorStore reports every failure as a ValueError. Code 2 is a missing file.
_OF_THE_SYSTEM = re.compile(
    r"os_error_code='(?!2')|RESOURCE_EXHAUSTED|UNAVAILABLE|PERMISSION_DENIED|UNAUTHENTICATED"
    r"|DEADLINE_EXCEEDED|ABORTED"
)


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
        multiprocessing_options=alone, type_handler_registry=registry
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _is_of_the_system(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, OSError | MemoryError) and not isinstance(error, FileNotFoundError):
            return True
        if _OF_THE_SYSTEM.search(str(error)):
            return True
        error = error.__cause__ or error.__context__
    return False


def read(folder: epath.Path, manifest: CheckpointManifest) -> dict[str, np.ndarray]:
    """Returns the arrays by name. One process calls it.

    Raises:
        DamagedError: If any byte of them may differ from what was written.
        OSError: If the system kept it from reading them.
    """
    listed = manifest.contents["arrays"]
    empty = {
        str(i): np.zeros(entry["shape"], jnp.dtype(entry["dtype"]))
        for i, entry in enumerate(listed)
        if 0 in entry["shape"]
    }
    checkpointer = _checkpointer()
    try:
        with checkpointer:
            tree = {**checkpointer.restore(folder), **empty}
        arrays = {entry["name"]: np.asarray(tree[str(i)]) for i, entry in enumerate(listed)}
    except Exception as error:  # Orbax raises many kinds, a bare Exception among them.
        if _is_of_the_system(error):
            raise OSError(f"Could not read {folder}: {error}") from error
        raise DamagedError(f"Orbax cannot read its arrays ({type(error).__name__})") from error
    for entry in listed:
        array = arrays[entry["name"]]
        digest = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        found = list(array.shape), array.dtype.name, digest.hexdigest()
        if found != (entry["shape"], entry["dtype"], entry["sha256"]):
            raise DamagedError(f"the array {entry['name']!r} does not match its checksum")
    return arrays
