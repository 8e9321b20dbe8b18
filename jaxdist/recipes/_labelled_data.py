"""Reads the classifier's .npz file, and says what is wrong with one that it cannot use."""

import os
import zipfile
import zlib
from typing import NamedTuple

import numpy as np

_SPLIT = ("x_train", "y_train", "x_test", "y_test")
_WHOLE = ("x", "y")
_TEST_SHARE = 0.2
_MAX_CLASSES = 100_000
_HOW = "Save x and y, or x_train, y_train, x_test and y_test, with numpy.savez(path, x=x, y=y)."
_RENUMBER = "Number the classes from 0, as numpy.unique(y, return_inverse=True)[1] does."


class LabelledData(NamedTuple):
    """float32 rows of any one shape, and int32 class numbers."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


def _load(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    with open(path, "rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file)
        except zipfile.BadZipFile:
            raise ValueError(f"it is not an .npz file, or is cut short. {_HOW}") from None
        stored = {name.lower(): name for name in sorted(archive.files)}  # Many write X for x.
        names = next((ns for ns in (_SPLIT, _WHOLE) if stored.keys() >= set(ns)), None)
        if names is None:
            wanted = _WHOLE if stored.keys().isdisjoint(_SPLIT) else _SPLIT
            missing = [name for name in wanted if name not in stored]
            raise ValueError(f"it has the arrays {archive.files} and lacks {missing}. {_HOW}")
        arrays = {}
        for name in names:
            try:
                arrays[name] = np.asarray(archive[stored[name]])
            except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
                raise ValueError(
                    f"{name} is damaged, or holds Python objects ({error}). Save it again, as "
                    "one array of numbers."
                ) from None
        return arrays


def _first_row(flags: np.ndarray) -> int:
    return int(np.argwhere(flags)[0, 0])


def _features(name: str, x: np.ndarray) -> np.ndarray:
    if x.dtype.kind not in "biuf":
        raise ValueError(f"{name} has dtype {x.dtype}. Convert it to real numbers.")
    if x.ndim == 0 or x.size == 0:
        raise ValueError(f"{name} has shape {x.shape}. It needs a row for each example.")
    with np.errstate(over="ignore"):
        x = np.ascontiguousarray(x, np.float32)
    if not np.isfinite(x).all():
        raise ValueError(
            f"row {_first_row(~np.isfinite(x))} of {name} has a NaN, or a value too large for "
            "float32. Replace it or drop the row."
        )
    return x


def _labels(name: str, y: np.ndarray, rows: int) -> np.ndarray:
    if y.dtype.kind not in "biuf":
        raise ValueError(f"{name} has dtype {y.dtype}. {_RENUMBER}")
    if y.shape[:1] != (rows,):
        raise ValueError(
            f"{name} has shape {y.shape}, but x{name[1:]} has {rows} rows. Give each one label."
        )
    if y.size == rows:
        y = y.reshape(rows)
    elif y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        y = y.argmax(axis=1)
    else:
        raise ValueError(f"{name} has shape {y.shape} and is not one-hot. Give each row one label.")
    wide = y.astype(np.float64)
    bad = ~((wide >= 0) & (wide < _MAX_CLASSES) & (wide == np.floor(wide)))
    if bad.any():
        row = _first_row(bad)
        raise ValueError(
            f"row {row} of {name} is {y[row]}, which is no class number from 0 to "
            f"{_MAX_CLASSES - 1:,}. {_RENUMBER}"
        )
    return y.astype(np.int32)


def _read(path: str | os.PathLike[str]) -> LabelledData:
    arrays = _load(path)

    def pair(suffix: str) -> tuple[np.ndarray, np.ndarray]:
        x = _features(f"x{suffix}", arrays[f"x{suffix}"])
        return x, _labels(f"y{suffix}", arrays[f"y{suffix}"], len(x))

    if "x" in arrays:
        x, y = pair("")
        # Files are often sorted by label. The split ignores the seed, so that runs compare.
        order = np.random.RandomState(0).permutation(len(x))
        test, train = np.split(order, [max(1, round(len(x) * _TEST_SHARE))])
        data = LabelledData(x[train], y[train], x[test], y[test])
    else:
        data = LabelledData(*pair("_train"), *pair("_test"))
    if data.x_train.shape[1:] != data.x_test.shape[1:]:
        raise ValueError(
            f"a row of x_train has shape {data.x_train.shape[1:]}, and one of x_test "
            f"{data.x_test.shape[1:]}. Give both one shape."
        )
    if len(np.unique(data.y_train)) < 2:
        raise ValueError("its training rows have fewer than two classes. Add rows of another.")
    return data


def read_labelled_data(path: str | os.PathLike[str]) -> LabelledData:
    """Reads `x_train`, `y_train`, `x_test` and `y_test`, or `x` and `y`, holding out a fifth."""
    try:
        return _read(path)
    except ValueError as error:
        raise ValueError(f"Cannot train on {path}: {error}") from None
