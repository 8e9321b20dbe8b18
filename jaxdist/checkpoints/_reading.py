"""Reads one checkpoint on all processes: each its own part, or else process 0 for all."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import Mesh, NamedSharding

from jaxdist import _names, cluster, placement, steps
from jaxdist.checkpoints import _chunks, _format_1, _manifest
from jaxdist.checkpoints._chunks import DamagedError
from jaxdist.checkpoints._manifest import Manifest
from jaxdist.checkpoints._writing import on_first

_T = TypeVar("_T")


class Source(NamedTuple):
    """A checkpoint's arrays.

    Attributes:
        arrays: For each name, something with the array's `shape` and `dtype`.
        read: Fills the requests, or raises DamagedError.
        per_replica: The arrays whose first axis is the replica.
        format: The checkpoint's format. Under format 1, `arrays` holds the NumPy arrays themselves.
    """

    arrays: Mapping[str, Any]
    read: Callable[[Sequence[steps.Request]], None]
    per_replica: Sequence[str]
    format: int

    def whole(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        found = {name: np.empty(self.arrays[name].shape, self.arrays[name].dtype) for name in names}
        self.read([steps.Request(n, steps.whole_box(a.shape), a) for n, a in found.items()])
        return found


def _on_disk(folder: epath.Path, manifest: Manifest) -> Source:
    def read(requests: Sequence[steps.Request]) -> None:
        _chunks.in_threads(
            functools.partial(manifest.arrays[name].read_chunk, folder, file, corner, box, out)
            for name, box, out in requests
            for file, corner in manifest.arrays[name].chunks(box)
        )

    return Source(manifest.arrays, read, manifest.contents["per_replica"], manifest.format)


def _in_memory(
    arrays: Mapping[str, np.ndarray], per_replica: Sequence[str], version: int
) -> Source:
    def read(requests: Sequence[steps.Request]) -> None:
        for name, box, out in requests:
            out[...] = arrays[name][box]

    return Source(arrays, read, per_replica, version)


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


def load(folder: epath.Path, prefix: str, build: Callable[[Source], _T]) -> _T:
    """Returns `build(source)`, which must not communicate. Every process calls it.

    Args:
        folder: The checkpoint, as this process would find it.
        prefix: The start of the names that `build` reads.
        build: Makes the result from the checkpoint's arrays.

    Raises:
        DamagedError: On every process, if process 0 finds the damage on two readings.
    """
    is_first = jax.process_index() == 0
    manifest: Any = None
    arrays: dict[str, np.ndarray] = {}
    results = []

    def open_own() -> str | None:
        nonlocal manifest
        if is_first:
            manifest = _manifest.opened(folder)
        else:
            with contextlib.suppress(DamagedError, OSError, ValueError):
                manifest = _manifest.read(folder)
        return manifest.digest if manifest and manifest.format > 1 else None

    def read_for_all() -> None:
        if is_first and manifest.format == 1:
            arrays.update(_format_1.read(folder, manifest))
        elif is_first:
            names = [name for name in manifest.arrays if name.startswith(prefix)]
            arrays.update(_on_disk(folder, manifest).whole(names))

    digests = _checked(folder, open_own)
    if digests[0] and len(set(digests)) == 1:
        source = _on_disk(folder, manifest)
    else:
        _checked(folder, read_for_all)
        facts = on_first(
            "the manifest", lambda: (manifest.contents["per_replica"], manifest.format)
        )
        source = _in_memory(placement.broadcast(arrays), *facts)
    _checked(folder, lambda: results.append(build(source)))
    return results[0]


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


def state_like(template: steps.TrainState, source: Source) -> steps.TrainState:
    if source.format == 1:
        arrays = steps.upgraded(template, source.arrays)
        source = _in_memory(arrays, source.per_replica, source.format)
    return steps.from_parts(template, source.arrays, source.read)


def weights(source: Source) -> dict[str, np.ndarray]:
    """Returns the model's arrays by name. Where replicas have their own, it is their mean."""
    stacked = set(source.per_replica)
    names = [name for name in source.arrays if name.startswith(steps.MODEL)]
    arrays = source.whole([name for name in names if name not in stacked])
    for name in stacked.intersection(names):
        arrays[name] = np.asarray(steps.mean_of_replicas(source.whole([name])[name]))
    return {name.removeprefix(steps.MODEL): arrays[name] for name in names}


def model_like(like: Any, source: Source) -> Any:
    skeleton, leaves = _names.split(like)
    stored = weights(source)
    problems = [f"{name!r} is not in this model" for name in stored if name not in leaves]
    for name, leaf in leaves.items():
        raw = jax.eval_shape(jax.random.key_data, leaf) if placement.is_key(leaf) else leaf
        wanted = f"{jax.dtypes.canonicalize_dtype(raw.dtype)}{list(raw.shape)}"
        if name not in stored:
            problems.append(f"{name!r} is missing")
        elif (found := f"{stored[name].dtype}{list(stored[name].shape)}") != wanted:
            problems.append(f"{name!r} is {found}, not {wanted}")
    if problems:
        more = f" (and {len(problems) - 5} more)" if len(problems) > 5 else ""
        raise ValueError(
            f"The stored weights do not fit this model: {'; '.join(problems[:5])}{more}. Pass the "
            "model that was trained, or no model to get the weights by name."
        )
    return skeleton.merge({name: _placed(stored.pop(name), leaf) for name, leaf in leaves.items()})


def _placed(array: np.ndarray, like: Any) -> jax.Array:
    sharding = getattr(like, "sharding", None)
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
        data = placement.place(array, sharding)
    else:
        data = jnp.asarray(array)
    return jax.random.wrap_key_data(data, dtype=like.dtype) if placement.is_key(like) else data
