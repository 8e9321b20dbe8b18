"""Reads the classifier's .npz file or table, and says what is wrong with one that it cannot use."""

import os
import zipfile
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdist import tables
from jaxdist.recipes._labelled_table import read_labelled_table

_SPLIT = ("x_train", "y_train", "x_test", "y_test")
_WHOLE = ("x", "y")
_TEST_SHARE = 0.2
_MAX_CLASSES = 100_000
_HOW = "Save x and y, or x_train, y_train, x_test and y_test, with numpy.savez(path, x=x, y=y)."
_NO_CLASS = "which is no class. Labels are whole numbers or strings."
_FEW_CLASSES = 20


class LabelledData(NamedTuple):
    """float32 rows of any one shape, int32 class numbers, and the label of each class."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    classes: tuple[str | int, ...]
    encoding: tuple[tables.Column, ...] = ()
    treatment: tuple[tuple[str, str], ...] = ()

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.encoding)


def _load(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    with open(path, "rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file)  # type: ignore[arg-type]
        except zipfile.BadZipFile:
            raise ValueError(f"it is an .npz file that is damaged or cut short. {_HOW}") from None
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
    if y.dtype.kind not in "biufUS":
        raise ValueError(f"{name} has dtype {y.dtype}. Give whole numbers or strings.")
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
    if y.dtype.kind == "f" and (row := _first_fraction(y)) is not None:
        raise ValueError(f"row {row} of {name} is {y[row]}, {_NO_CLASS}")
    return np.strings.decode(y.astype(bytes)) if y.dtype.kind == "S" else y


def _first_fraction(y: np.ndarray) -> int | None:
    bad = ~((y == np.floor(y)) & (np.abs(y) < np.float64(2**63)))
    return _first_row(bad) if bad.any() else None


def _number_classes(
    labels: np.ndarray, *, keep_numbers: bool
) -> tuple[np.ndarray, tuple[str | int, ...]]:
    """Returns each row's class, from 0, and the label of each class, in sorted order."""
    is_numeric = labels.dtype.kind in "biuf"
    distinct, y = np.unique(labels, return_inverse=True)
    if labels.dtype.kind == "T" and all(map(str.isdecimal, distinct)):  # Codes, such as 010 and 9.
        order = np.argsort(distinct.astype(float), kind="stable")
        distinct, y = distinct[order], np.argsort(order)[y]
    classes = [int(label) if is_numeric else label for label in distinct.tolist()]
    # Class numbers may skip a few, but the years 2020 to 2022 are three classes.
    limit = max(_FEW_CLASSES, 2 * len(classes))
    if keep_numbers and is_numeric and classes[0] >= 0 and classes[-1] < limit:
        y, classes = labels, list(range(classes[-1] + 1))
    elif len(classes) > max(_FEW_CLASSES, len(labels) // 2):
        raise ValueError(
            f"its {len(labels):,} rows have {len(classes):,} different labels, such as "
            f"{classes[0]!r}. Those are ids or measurements: give each row a class instead."
        )
    if len(classes) > _MAX_CLASSES:
        raise ValueError(f"it has {len(classes):,} classes. Merge them into {_MAX_CLASSES:,}.")
    return y.astype(np.int32), tuple(classes)


def _held_out(
    x: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    # Files are often sorted by label. The split ignores the seed, so that runs compare.
    order = np.random.RandomState(0).permutation(len(x))
    test, train = np.split(order, [max(1, round(len(x) * _TEST_SHARE))])
    return x[train], y[train], x[test], y[test]


def _from_npz(path: str | os.PathLike[str]) -> LabelledData:
    arrays = _load(path)
    suffixes = [""] if "x" in arrays else ["_train", "_test"]
    xs = [_features(f"x{suffix}", arrays[f"x{suffix}"]) for suffix in suffixes]
    labels = [_labels(f"y{s}", arrays[f"y{s}"], len(x)) for s, x in zip(suffixes, xs, strict=True)]
    if len({part.dtype.kind == "U" for part in labels}) > 1:
        raise ValueError("one of y_train and y_test holds strings, and one numbers. Use one kind.")
    y, classes = _number_classes(np.concatenate(labels), keep_numbers=True)
    if len(xs) == 1:
        return LabelledData(*_held_out(xs[0], y), classes)
    if xs[0].shape[1:] != xs[1].shape[1:]:
        raise ValueError(
            f"a row of x_train has shape {xs[0].shape[1:]}, and one of x_test {xs[1].shape[1:]}. "
            "Give both one shape."
        )
    return LabelledData(xs[0], y[: len(xs[0])], xs[1], y[len(xs[0]) :], classes)


def read_labelled_data(
    path: str | os.PathLike[str],
    label: str | None = None,
    ignore: Sequence[str] = (),
    keep: Sequence[str] = (),
) -> LabelledData:
    """Reads an .npz file or a table. Unless it has test rows of its own, a fifth is held out."""
    try:
        if label is None and not ignore and not keep and _is_zip(path):
            data = _from_npz(path)
        else:
            x, labels, encoding, treatment = read_labelled_table(path, label, ignore, keep)
            if labels.dtype.kind == "f" and (row := _first_fraction(labels)) is not None:
                raise ValueError(f"the column {label!r} holds {labels[row]}, {_NO_CLASS}")
            y, classes = _number_classes(labels, keep_numbers=False)
            data = LabelledData(*_held_out(x, y), classes, encoding, treatment)
        if len(np.unique(data.y_train)) < 2:
            raise ValueError("its training rows have fewer than two classes. Add rows of another.")
    except ValueError as error:
        raise ValueError(f"Cannot train on {path}: {error}") from None
    return data


def _is_zip(path: str | os.PathLike[str]) -> bool:
    with open(path, "rb") as file:
        return file.read(4) == b"PK\x03\x04"
