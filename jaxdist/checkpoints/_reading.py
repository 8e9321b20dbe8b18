"""Reads one checkpoint on all processes: each its own part, or else process 0 for all."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from jaxdist import cluster, placement, states
from jaxdist.checkpoints import _chunks, _format_1, _manifest
from jaxdist.checkpoints._chunks import DamagedError
from jaxdist.checkpoints._manifest import CheckpointManifest
from jaxdist.checkpoints._spares import Spares
from jaxdist.checkpoints._writing import on_first

_T = TypeVar("_T")
_GROUP_BYTES = 2**24


class StoredArrays(NamedTuple):
    """A checkpoint's arrays.

    Attributes:
        arrays: For each name, something with the array's `shape` and `dtype`.
        read: Fills the requests, or raises DamagedError.
        facts: The rest of the manifest.
        format: The checkpoint's format. Under format 1, `arrays` holds the NumPy arrays themselves.
    """

    arrays: Mapping[str, Any]
    read: Callable[[Sequence[states.Request]], None]
    facts: Mapping[str, Any]
    format: int

    @property
    def per_replica(self) -> Sequence[str]:
        """The arrays whose first axis is the replica."""
        return self.facts["per_replica"]

    def whole(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        found = {name: np.empty(self.arrays[name].shape, self.arrays[name].dtype) for name in names}
        self.read([states.Request(n, states.whole_box(a.shape), a) for n, a in found.items()])
        return found


def _on_disk(folder: epath.Path, manifest: CheckpointManifest) -> StoredArrays:
    def read(requests: Sequence[states.Request]) -> None:
        _chunks.in_threads(
            functools.partial(manifest.arrays[name].read_chunk, folder, file, corner, box, out)
            for name, box, out, _ in requests
            for file, corner in manifest.arrays[name].chunks(box)
        )

    return StoredArrays(manifest.arrays, read, _facts(folder, manifest), manifest.format)


def in_memory(
    arrays: Mapping[str, np.ndarray], facts: Mapping[str, Any], version: int
) -> StoredArrays:
    def read(requests: Sequence[states.Request]) -> None:
        for name, box, out, _ in requests:
            out[...] = arrays[name][box]

    return StoredArrays(arrays, read, facts, version)


def _facts(folder: epath.Path, manifest: CheckpointManifest) -> dict[str, Any]:
    facts = {
        name: x for name, x in manifest.contents.items() if name not in ("arrays", "positions")
    }
    place = next(iter(manifest.contents.get("positions", ())), None)
    place = place.get("fit") if isinstance(place, dict) and "sizes" not in facts else None
    return {**facts, "frozen": manifest.frozen(folder), "first_position": place}


def _with_spares(source: StoredArrays, spares: Spares) -> StoredArrays:
    lent = {name: values for name, values in spares.items() if values is not None}

    def read(requests: Sequence[states.Request]) -> None:
        source.read([request for request in requests if request.name not in lent])
        in_memory(lent, {}, source.format).read([r for r in requests if r.name in lent])

    arrays = {name: x for name, x in source.arrays.items() if name in lent or name not in spares}
    return source._replace(arrays=arrays, read=read)


def find_damage(folder: epath.Path, array: str | None) -> str | None:
    """Reads a checkpoint again, with the values of one array, and says what is wrong with it."""
    try:
        manifest = _manifest.opened(folder)
        if manifest.format == 1:
            _format_1.read(folder, manifest)
        elif stored := manifest.arrays.get(array or ""):
            for file in stored.files:
                stored.read(folder, file)
    except DamagedError as error:
        return str(error)
    return None


def load(folder: epath.Path, build: Callable[[StoredArrays], _T], spares: Spares) -> _T:
    """Returns `build(source)`. Every process calls it.

    Args:
        folder: The checkpoint, as this process would find it.
        build: Makes the result from the checkpoint's arrays. It reads equally often everywhere.
        spares: What stands in for damaged arrays.

    Raises:
        DamagedError: On every process, if process 0 finds the damage on two readings.
    """
    manifest: Any = None

    def open_own() -> str | None:
        nonlocal manifest
        if jax.process_index() == 0:
            manifest = _manifest.opened(folder, unchecked=spares)
        else:
            with contextlib.suppress(DamagedError, OSError, ValueError):
                manifest = _manifest.read(folder)
        return manifest.digest if manifest and manifest.format > 1 else None

    digests = _checked(folder, open_own)
    if not digests[0]:
        return build(_of_format_1(folder, manifest))
    if len(set(digests)) > 1:
        return build(_with_spares(_relayed(folder, manifest), spares))
    results = []
    _checked(
        folder, lambda: results.append(build(_with_spares(_on_disk(folder, manifest), spares)))
    )
    return results[0]


def _of_format_1(folder: epath.Path, manifest: Any) -> StoredArrays:
    arrays: dict[str, np.ndarray] = {}
    _checked_on_first(folder, lambda: arrays.update(_format_1.read(folder, manifest)))
    facts = on_first("the manifest", lambda: _facts(folder, manifest))
    return in_memory(placement.broadcast(arrays), facts, version=1)


def _relayed(folder: epath.Path, manifest: Any) -> StoredArrays:
    """Process 0 reads for all. It sends a few arrays at a time, and each keeps its own part."""

    def describe() -> tuple[Any, Any]:
        shapes = {name: (a.shape, a.dtype.name) for name, a in manifest.arrays.items()}
        return shapes, _facts(folder, manifest)

    shapes, facts = on_first("the manifest", describe)
    specs = {
        n: jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for n, (shape, dtype) in shapes.items()
    }

    def send(names: Sequence[str]) -> StoredArrays:
        arrays: dict[str, np.ndarray] = {}
        _checked_on_first(folder, lambda: arrays.update(_on_disk(folder, manifest).whole(names)))
        return in_memory(placement.broadcast(arrays), facts, _manifest.FORMAT)

    def read(requests: Sequence[states.Request]) -> None:
        own = sorted({request.name for request in requests})
        wanted = sorted(set().union(*cluster.gather("the arrays to read", own)))
        for names in _in_groups(wanted, specs):
            send(names).read([request for request in requests if request.name in names])

    return StoredArrays(specs, read, facts, _manifest.FORMAT)


def _in_groups(names: Sequence[str], specs: Mapping[str, Any]) -> Iterator[list[str]]:
    """Yields the names in groups of at most `_GROUP_BYTES`. A larger array is a group by itself."""
    group: list[str] = []
    room = _GROUP_BYTES
    for name in names:
        size = math.prod(specs[name].shape) * specs[name].dtype.itemsize
        if group and size > room:
            yield group
            group, room = [], _GROUP_BYTES
        group.append(name)
        room -= size
    if group:
        yield group


def _checked_on_first(folder: epath.Path, fn: Callable[[], None]) -> None:
    _checked(folder, fn if jax.process_index() == 0 else lambda: None)


def _checked(folder: epath.Path, fn: Callable[[], Any]) -> list[Any]:
    """Like `cluster.everywhere`, but tells damage from one bad reading."""

    def attempt() -> tuple[Any, Any]:
        try:
            return fn(), None
        except DamagedError as error:
            return None, (str(error), error.array)

    outcomes = cluster.everywhere("reading a checkpoint", attempt)
    for process, (_, damage) in enumerate(outcomes):
        if damage:
            problem, array = damage
            if on_first("checking a checkpoint", functools.partial(find_damage, folder, array)):
                raise DamagedError(problem, array)
            raise OSError(
                f"Process {process} could not read {folder}: {problem}. A second reading found it "
                "intact, so check the file system and try again."
            )
    return [result for result, _ in outcomes]
