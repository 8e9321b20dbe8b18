"""Reads the values of a program's inputs from files, and writes its outputs to one."""

import contextlib
import io
import os
import pathlib
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from jaxdist import _files, tables
from jaxdist.inspection._feed_tables import FeedHints, read_table
from jaxdist.program import InputSpec, Variable, check_shapes, conform, input_variables, mlir

Path = str | os.PathLike[str]
Feeds = Mapping[str, Any] | Sequence[Any] | Path


def read_feed(
    path: Path,
    spec: InputSpec | Variable,
    *,
    header: bool | None = None,
    columns: Sequence[str] = (),
) -> Any:
    """Reads the value of one input from a file.

    A sample is one row of the input's leading axis. Under a header, each line of a table is one
    sample. Without one a line may hold several, unless a sample has a dynamic size.

    Args:
        path: A `.npy` file, an `.npz` file with an array of the input's name, or a table as text.
            It may be compressed with gzip, bzip2, xz or Zstandard, and may hold up to 4 GiB.
        spec: What to read: an `InputSpec`, or one of a program's inputs.
        header: Whether a table's first row is a header. By default a row of names is one, and a
            row of exactly 0, 1, 2 and so on is refused, since it could be either.
        columns: The names of the input's columns. A table with a header must have them, in any
            order and among others. By default, all columns are taken in order.

    Raises:
        ValueError: The file does not fit `spec`. The message names the file and the line.
    """
    if isinstance(spec, InputSpec):
        (spec,) = input_variables([spec], [spec.name or "input"])
    with _about(path):
        return _value(tables.read_bytes(path), spec, FeedHints(header, columns=columns))


def read_feeds(
    feeds: Feeds,
    inputs: Sequence[Variable],
    header: bool | None = None,
    columns: Mapping[str, Sequence[str | tables.Column]] | None = None,
) -> list[Any]:
    """Returns each input's value, from arrays or paths by name or position, or from one `.npz`."""
    names = [variable.name for variable in inputs]
    hints = {
        name: FeedHints(header, set(names) - {name}, (columns or {}).get(name, ()))
        for name in names
    }
    if _is_path(feeds):
        feeds = [feeds]
    if isinstance(feeds, list | tuple) and len(feeds) == 1 < len(names) and _is_path(feeds[0]):
        with _about(feeds[0]):
            if _is_npz(content := tables.read_bytes(feeds[0])):
                return [_value(content, v, hints[v.name], names) for v in inputs]
    named, values = _by_name(names, feeds), []
    for variable in inputs:
        if _is_path(feed := named[variable.name]):
            with _about(feed):
                values.append(_value(tables.read_bytes(feed), variable, hints[variable.name]))
        else:
            values.append(conform(variable, feed))
    return values


def write_outputs(path: Path, outputs: Mapping[str, np.ndarray]) -> None:
    """Writes arrays to an `.npz` file under their names, and replaces any older file whole.

    Types that NumPy lacks, such as bfloat16 and int4, are widened to float32 or int32.
    """
    path = pathlib.Path(path).expanduser()
    # `numpy.savez` would take an output called "file" for its own argument.
    with _files.replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in outputs.items():
            if array.dtype.isbuiltin == 2:
                is_float = jnp.issubdtype(array.dtype, jnp.floating)
                array = array.astype(np.float32 if is_float else np.int32)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)


def _is_path(feed: Any) -> bool:
    return isinstance(feed, str | os.PathLike)


def _by_name(names: Sequence[str], feeds: Any) -> Mapping[str, Any]:
    if not isinstance(feeds, Mapping | list | tuple):
        raise TypeError("feeds must be a dict by input name, or a list with one for each input.")
    if not isinstance(feeds, Mapping):
        if len(feeds) != len(names):
            raise ValueError(f"Give one feed for each of the inputs {names}, not {len(feeds)}.")
        return dict(zip(names, feeds, strict=True))
    if unknown := [name for name in feeds if name not in names]:
        raise ValueError(f"The program has no input {unknown[0]!r}. Its inputs are {names}.")
    if missing := [name for name in names if name not in feeds]:
        raise ValueError(f"The inputs {missing} have no feed. Give all, or none for random ones.")
    return feeds


@contextlib.contextmanager
def _about(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        joint = ", " if str(error).startswith("line ") else ": "
        raise ValueError(f"{path}{joint}{error}") from None


def _value(content: bytes, given: Variable, hints: FeedHints, order: Sequence[str] = ()) -> Any:
    variable = mlir.physical(given)
    if content.startswith(np.lib.format.MAGIC_PREFIX):
        array = _converted(_npy(io.BytesIO(content)), variable)
    elif _is_npz(content):
        array = _converted(_from_npz(content, variable.name, hints.others, order), variable)
    else:
        array = read_table(content, variable, hints)
    check_shapes([variable], [array.shape])
    return mlir.from_physical(given.dtype, array)


def _is_npz(content: bytes) -> bool:
    name_length = int.from_bytes(content[26:28], "little")
    return content.startswith(b"PK\x03\x04") and content[30 : 30 + name_length].endswith(b".npy")


def _npy(file: IO[bytes]) -> np.ndarray:
    try:
        return np.lib.format.read_array(file, allow_pickle=False)
    except (MemoryError, OverflowError, RecursionError, SyntaxError, tokenize.TokenError):
        raise ValueError(
            "its array's header is damaged, or claims more than memory holds."
        ) from None


def _from_npz(content: bytes, name: str, others: Collection[str], order: Sequence[str]) -> Any:
    """Returns the array `name`. In `order`, names stand for the positional arrays of `savez`."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
            if name not in members and order:
                if list(members) == [f"arr_{i}" for i in range(len(order))]:
                    name = f"arr_{order.index(name)}"
            elif name not in members and len(members) == 1 and members.keys().isdisjoint(others):
                (name,) = members
            if name not in members:
                raise ValueError(
                    f"it has the arrays {list(members)[:12]}, but none for the input {name!r}. "
                    "Save each under its input's name, as in numpy.savez(path, x=rows)."
                )
            if members[name].file_size > tables.MAX_BYTES:
                raise ValueError(f"{name!r} holds more than {tables.MAX_BYTES >> 30} GiB.")
            with archive.open(members[name]) as file:
                return _npy(file)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"it is an .npz file, but damaged or cut short ({error}).") from None


def _converted(array: np.ndarray, variable: Variable) -> np.ndarray:
    """Returns a stored array in the input's type and, if it lacks an axis of size 1, its shape."""
    dtype, shape = np.dtype(variable.dtype), variable.dims
    if array.dtype == np.dtype((np.void, dtype.itemsize)) and dtype.isbuiltin == 2:
        array = array.view(dtype)  # So `numpy.save` stores bfloat16.
    elif array.dtype.kind in "biuf":
        if (bad := tables.unfit(array, dtype)).any():
            raise ValueError(
                f"it holds {array[bad][0]}, which does not fit in {dtype}, the type of input "
                f"{variable.name!r}."
            )
        array = array.astype(dtype, copy=False)
    if array.ndim == len(shape) - 1:
        if array.ndim == 1 and shape[1] == 1:
            array = array[:, None]
        elif all(
            not isinstance(n, int) or n == m for n, m in zip(shape, (1, *array.shape), strict=True)
        ):
            array = array[None]
    return conform(variable, array)
