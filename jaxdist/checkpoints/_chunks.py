"""One array on disk: a folder in the Zarr 2 format, without compression, as Orbax reads it.

A chunk is a box of the array, and its file holds its bytes in C order. Chunks never cross shards,
so each file has one writer.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import itertools
import json
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from etils import epath

_T = TypeVar("_T")
HEADER = ".zarray"
_CHUNK_BYTES = 2**23
_LEAST_LINKED_BYTES = 4096  # Linking less saves no block of the disk.


class DamagedError(Exception):
    """A checkpoint's files are not the ones that were written. Never a failure to read them.

    Attributes:
        array: The name of the array at fault, if it is one.
    """

    def __init__(self, problem: str, array: str | None = None) -> None:
        super().__init__(problem)
        self.array = array


def is_remote(path: epath.Path) -> bool:
    return not os.fspath(path).startswith(os.sep)


def file_size(path: epath.Path) -> int:
    # epath also looks up the owner's name, which a container's user often lacks.
    return path.stat().length if is_remote(path) else os.stat(path).st_size


def in_threads(tasks: Iterable[Callable[[], _T]], threads: int = 4) -> list[_T]:
    """Returns the tasks' results. Few are queued at a time, so an error or an exit ends it soon."""
    results, running = [], collections.deque[concurrent.futures.Future[_T]]()
    with concurrent.futures.ThreadPoolExecutor(threads, "jaxdist_files") as pool:
        for task in tasks:
            running.append(pool.submit(task))
            if len(running) > 2 * threads:
                results.append(running.popleft().result())
        return results + [future.result() for future in running]


def write_file(path: epath.Path, data: Any) -> int:
    """Writes bytes through to the disk, and returns their checksum."""
    with path.open("wb") as file:
        file.write(data)
        if not is_remote(path):
            file.flush()
            os.fsync(file.fileno())
    return zlib.crc32(data)


def read_file(path: epath.Path, checksum: int, label: str, array: str | None = None) -> bytes:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise DamagedError(f"{label} lacks the file {path.name}", array) from None
    if zlib.crc32(data) != checksum:
        raise DamagedError(f"{label} does not match its checksum", array)
    return data


def chunk_shape(shard_shape: Sequence[int], dtype: np.dtype) -> tuple[int, ...]:
    """Returns a shape that divides a shard evenly, into files of a few MiB."""
    chunk = [max(size, 1) for size in shard_shape]
    for axis, factor in itertools.product(range(len(chunk)), range(2, 128)):
        if math.prod(chunk) * dtype.itemsize <= _CHUNK_BYTES:
            break
        while chunk[axis] % factor == 0 and math.prod(chunk) * dtype.itemsize > _CHUNK_BYTES:
            chunk[axis] //= factor
    return tuple(chunk)


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """What the manifest says of one array.

    Attributes:
        key: Its key in Orbax's tree, which is also its folder.
        files: The CRC-32 of each file in that folder.
    """

    name: str
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype
    chunk: tuple[int, ...]
    files: dict[str, int]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "StoredArray":
        shapes = {name: tuple(fields[name]) for name in ("shape", "chunk")}
        return cls(**{**fields, **shapes, "dtype": jnp.dtype(fields["dtype"])})

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "dtype": self.dtype.name}

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk) * self.dtype.itemsize

    def chunks(self, box: Sequence[slice] | None = None) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yields the file name and the first index of each chunk that has elements in `box`."""
        ranges = []
        for axis, (size, step) in enumerate(zip(self.shape, self.chunk, strict=True)):
            start, stop, _ = (box[axis] if box else slice(None)).indices(size)
            ranges.append(range(start // step, -(-stop // step) if start < stop else 0))
        for index in itertools.product(*ranges):
            corner = tuple(i * step for i, step in zip(index, self.chunk, strict=True))
            yield ".".join(map(str, index)) or "0", corner

    def write_header(self, folder: epath.Path) -> int:
        is_numpys = self.dtype.type.__module__ == "numpy"
        header = {
            "chunks": self.chunk,
            "compressor": None,
            "dimension_separator": ".",
            "dtype": self.dtype.str if is_numpys else self.dtype.name,
            "fill_value": None,
            "filters": None,
            "order": "C",
            "shape": self.shape,
            "zarr_format": 2,
        }
        return write_file(self._created(folder) / HEADER, json.dumps(header).encode())

    def write_chunk(
        self, folder: epath.Path, file: str, values: np.ndarray, earlier: epath.Path | None
    ) -> int:
        """Writes a chunk, or links that of the checkpoint `earlier` if it has the same bytes."""
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        path = self._created(folder) / file
        if earlier and data.size >= _LEAST_LINKED_BYTES and not is_remote(folder):
            source = earlier / self.key / file
            with contextlib.suppress(OSError):  # No such chunk, or a file system without links.
                if np.array_equal(np.frombuffer(source.read_bytes(), np.uint8), data):
                    os.link(source, path)
                    return zlib.crc32(data.data)
        return write_file(path, data.data)

    def read_chunk(
        self,
        folder: epath.Path,
        file: str,
        corner: tuple[int, ...],
        box: Sequence[slice],
        out: np.ndarray,
    ) -> None:
        """Copies what a chunk has of `box` to its place in `out`, which has the box's shape."""
        values = np.frombuffer(self.read(folder, file), self.dtype).reshape(self.chunk)
        source, target = [], []
        for at, size, wanted in zip(corner, self.chunk, box, strict=True):
            start, stop = max(at, wanted.start), min(at + size, wanted.stop)
            source.append(slice(start - at, stop - at))
            target.append(slice(start - wanted.start, stop - wanted.start))
        out[tuple(target)] = values[tuple(source)]

    def read(self, folder: epath.Path, file: str) -> bytes:
        label = f"the array {self.name!r}"
        return read_file(folder / self.key / file, self.files[file], label, self.name)

    def check_files(self, folder: epath.Path) -> None:
        """Raises DamagedError unless the header is right and every chunk has its full size."""
        self.read(folder, HEADER)
        for file, _ in self.chunks():
            with contextlib.suppress(FileNotFoundError):
                size = file_size(folder / self.key / file)
                if file in self.files and size == self.chunk_bytes:
                    continue
            problem = f"the array {self.name!r} has lost all or part of the file {file}"
            raise DamagedError(problem, self.name)

    def _created(self, folder: epath.Path) -> epath.Path:
        if not is_remote(folder):
            (folder / self.key).mkdir(parents=True, exist_ok=True)
        return folder / self.key
