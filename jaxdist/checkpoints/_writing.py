"""Writes one checkpoint: each process its own shards, and then process 0 the manifest."""

import contextlib
import dataclasses
import functools
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from etils import epath

from jaxdist import cluster, steps
from jaxdist.checkpoints import _chunks, _manifest
from jaxdist.checkpoints._chunks import HEADER, StoredArray
from jaxdist.checkpoints._directory import Draft, Entry


@functools.cache
def this_job() -> str:
    """Returns what tells this job's checkpoints from another's."""
    return uuid.uuid4().hex


def on_first(what: str, fn: Callable[[], Any]) -> Any:
    """Returns process 0's `fn()`, a JSON value, on every process. All raise if it does."""
    return cluster.everywhere(what, fn if jax.process_index() == 0 else lambda: None)[0]


def is_shared(draft: Draft) -> bool:
    """Whether every process can write into the draft. Raises OSError if process 0 cannot."""

    def attempt() -> bool:
        try:
            draft.try_writing(jax.process_index())
        except OSError:
            if jax.process_index() == 0:
                raise
            return False
        return True

    return all(cluster.everywhere("trying the checkpoint directory", attempt))


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """All that this process will write. It needs the devices no more.

    Attributes:
        frozen: The arrays that may be linked to their files in the checkpoint `earlier`.
        facts: What the manifest records beside the arrays.
        position: This process's place in its data.
    """

    parts: Mapping[str, steps.Parts]
    frozen: frozenset[str]
    earlier: Entry | None
    facts: dict[str, Any]
    position: Any

    @functools.cached_property
    def arrays(self) -> list[StoredArray]:
        keys = _manifest.keys_for(list(self.parts))
        return [
            StoredArray(
                name, key, p.shape, p.dtype, _chunks.chunk_shape(p.shard_shape, p.dtype), {}
            )
            for key, (name, p) in zip(keys, self.parts.items(), strict=True)
        ]


def write(draft: Draft, snapshot: Snapshot, then: Callable[[], None]) -> None:
    """Writes and commits the draft. Every process calls it, and all raise if one fails.

    Args:
        draft: It is discarded on failure.
        snapshot: What to write.
        then: Process 0 calls it once it has seen the new checkpoint open.
    """

    def write_own() -> tuple[list[tuple[int, str, int]], Any]:
        return _chunks.in_threads(_writes(draft, snapshot), threads=8), snapshot.position

    def finish() -> None:
        for files, _ in reports:
            for index, file, checksum in files:
                snapshot.arrays[index].files[file] = checksum
        facts = {**snapshot.facts, "job": this_job(), "positions": [at for _, at in reports]}
        _manifest.write(draft.folder, snapshot.arrays, facts)
        _manifest.opened(draft.folder)
        draft.commit()
        _manifest.read(draft.directory / draft.entry.name)
        then()

    try:
        reports = cluster.everywhere("writing a checkpoint", write_own)
        on_first("finishing a checkpoint", finish)
    except Exception:
        if jax.process_index() == 0:
            with contextlib.suppress(OSError):  # The next job removes what is left.
                draft.discard()
        raise


def _writes(draft: Draft, snapshot: Snapshot) -> Iterator[Callable[[], tuple[int, str, int]]]:
    """Yields a task for each file. It returns the array's index, the file and its checksum."""
    folder = draft.folder
    earlier = draft.directory / snapshot.earlier.name if snapshot.earlier else None

    def header(index: int) -> tuple[int, str, int]:
        return index, HEADER, snapshot.arrays[index].write_header(folder)

    def chunk(index: int, file: str, values: Any, like: epath.Path | None) -> tuple[int, str, int]:
        return index, file, snapshot.arrays[index].write_chunk(folder, file, values, like)

    for index, array in enumerate(snapshot.arrays):
        if jax.process_index() == 0:
            yield functools.partial(header, index)
        like = earlier if array.name in snapshot.frozen else None
        for start, shard in snapshot.parts[array.name].shards.items():
            box = [slice(at, at + size) for at, size in zip(start, shard.shape, strict=True)]
            for file, corner in array.chunks(box):
                inside = zip(corner, start, array.chunk, strict=True)
                values = shard[tuple(slice(c - s, c - s + n) for c, s, n in inside)]
                yield functools.partial(chunk, index, file, values, like)
