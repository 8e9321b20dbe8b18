"""Writes one checkpoint: each process its own shards, and then process 0 the manifest."""

import contextlib
import dataclasses
import functools
import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
from etils import epath

from jaxdist import cluster, states
from jaxdist.checkpoints import _chunks, _manifest
from jaxdist.checkpoints._chunks import HEADER, StoredArray
from jaxdist.checkpoints._directory import Draft, Saved

_Written = tuple[int, str, int]  # An array's index, one of its files, and that file's checksum.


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
                with contextlib.suppress(OSError):
                    draft.discard()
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

    parts: Mapping[str, states.Parts]
    frozen: frozenset[str]
    earlier: Saved | None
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

    def note(self, files: Iterable[_Written]) -> None:
        for index, file, checksum in files:
            self.arrays[index].files[file] = checksum


def write_gathered(draft: Draft, snapshot: Snapshot, state: states.TrainState) -> None:
    """Has process 0 write the shards of the others, an array at a time. Every process calls it."""

    def write_some(parts: Mapping[str, states.Parts]) -> None:
        snapshot.note(_chunks.in_threads(_chunk_writes(draft, snapshot, parts)))

    with _discarded_on_failure(draft):
        for parts in states.gathered_parts(state):
            on_first("writing a gathered array", functools.partial(write_some, parts))


def write(draft: Draft, snapshot: Snapshot, then: Callable[[], None]) -> None:
    """Writes and commits the draft. Every process calls it, and all raise if one fails.

    Args:
        draft: It is discarded on failure.
        snapshot: What to write.
        then: Process 0 calls it once it has seen the new checkpoint open.
    """

    def write_own() -> tuple[list[_Written], Any]:
        chunks = _chunk_writes(draft, snapshot, snapshot.parts)
        tasks = itertools.chain(_header_writes(draft, snapshot), chunks)
        return _chunks.in_threads(tasks, threads=8), snapshot.position

    def finish() -> None:
        for files, _ in reports:
            snapshot.note(files)
        facts = {**snapshot.facts, "job": this_job(), "positions": [at for _, at in reports]}
        _manifest.write(draft.folder, snapshot.arrays, facts)
        _manifest.opened(draft.folder)
        draft.commit()
        _manifest.read(draft.directory / draft.entry.name)
        then()

    with _discarded_on_failure(draft):
        reports = cluster.everywhere("writing a checkpoint", write_own)
        on_first("finishing a checkpoint", finish)


@contextlib.contextmanager
def _discarded_on_failure(draft: Draft) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if jax.process_index() == 0:
            with contextlib.suppress(OSError):  # The next job removes what is left.
                draft.discard()
        failure = OSError(f"Could not save step {draft.entry.step} in {draft.directory}: {error}")
        failure.errno = getattr(error, "errno", None)
        raise failure from error


def _header_writes(draft: Draft, snapshot: Snapshot) -> Iterator[Callable[[], _Written]]:
    def header(index: int) -> _Written:
        return index, HEADER, snapshot.arrays[index].write_header(draft.folder)

    if jax.process_index() == 0:
        yield from (functools.partial(header, index) for index in range(len(snapshot.arrays)))


def _chunk_writes(
    draft: Draft, snapshot: Snapshot, parts: Mapping[str, states.Parts]
) -> Iterator[Callable[[], _Written]]:
    folder = draft.folder
    earlier = draft.directory / snapshot.earlier.name if snapshot.earlier else None

    def chunk(index: int, file: str, values: Any, like: epath.Path | None) -> _Written:
        return index, file, snapshot.arrays[index].write_chunk(folder, file, values, like)

    for index, array in enumerate(snapshot.arrays):
        like = earlier if array.name in snapshot.frozen else None
        for start, shard in parts[array.name].shards.items() if array.name in parts else ():
            box = [slice(at, at + size) for at, size in zip(start, shard.shape, strict=True)]
            for file, corner in array.chunks(box):
                inside = zip(corner, start, array.chunk, strict=True)
                values = shard[tuple(slice(c - s, c - s + n) for c, s, n in inside)]
                yield functools.partial(chunk, index, file, values, like)
