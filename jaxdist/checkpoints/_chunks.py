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
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from etils import epath

from jaxdist.checkpoints._stores import store_of

_T = TypeVar("_T")
HEADER = ".zarray"
_CHUNK_BYTES = 2**23


class DamagedError(Exception):
    """A checkpoint's files are not the ones that were written. Never a failure to read them.

    Attributes:
        array: The name of the array at fault, if it is one.
    """

    def __init__(self, problem: str, array: str | None = None) -> None:
        super().__init__(problem)
        self.array = array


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
    """Writes bytes, and returns their checksum."""
    store_of(path).write(path, data)
    return zlib.crc32(data)


def read_file(path: epath.Path, checksum: int, label: str, array: str | None = None) -> bytes:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise DamagedError(f"{label} lacks the file {path}", array) from None
    if zlib.crc32(data) != checksum:
        raise DamagedError(f"{label} does not match its checksum in {path}", array)
    return data


def _as_bytes(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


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
        data, path = _as_bytes(values), self._created(folder) / file
        if earlier and store_of(path).link_if_equal(earlier / self.key / file, path, data):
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
                size = store_of(folder).size(folder / self.key / file)
                if file in self.files and size == self.chunk_bytes:
                    continue
            problem = f"the array {self.name!r} has lost all or part of {folder / self.key / file}"
            raise DamagedError(problem, self.name)

    def has_values(self, whole: np.ndarray) -> bool:
        """Whether `whole` is the array that was written, by the checksums of its chunks."""
        if (whole.shape, whole.dtype) != (self.shape, self.dtype):
            return False
        for file, corner in self.chunks():
            box: Any = [slice(at, at + size) for at, size in zip(corner, self.chunk, strict=True)]
            values = np.asarray(whole[tuple(box)])
            if values.shape != self.chunk:  # The last shard was padded with zeros.
                ends = zip(self.chunk, values.shape, strict=True)
                values = np.pad(values, [(0, size - real) for size, real in ends])
            if zlib.crc32(_as_bytes(values).data) != self.files.get(file):
                return False
        return True

    def _created(self, folder: epath.Path) -> epath.Path:
        store_of(folder).make_folder(folder / self.key)
        return folder / self.key
