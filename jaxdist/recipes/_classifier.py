"""A small network with BatchNorm and dropout, for labelled arrays of any shape."""

import collections
import functools
import hashlib
import os
import pathlib
from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx

import jaxdist
from jaxdist.recipes._labelled_data import read_labelled_data
from jaxdist.recipes._recipe import Batch, Recipe, in_batches

_DIGITS = pathlib.Path(__file__).parent / "data" / "digits.npz"
_WIDTH = 256
_MAX_BATCH_VALUES = 1 << 30


class _DenseLayer(nnx.Module):
    def __init__(self, features: int, rngs: nnx.Rngs) -> None:
        self.linear = nnx.Linear(features, _WIDTH, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(_WIDTH, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.dropout(nnx.relu(self.norm(self.linear(x))))


class Classifier(nnx.Module):
    """Maps raw rows to logits. It holds its input's scaling, so a saved model needs no other."""

    def __init__(self, x: np.ndarray, classes: int, rngs: nnx.Rngs) -> None:
        flat = x.reshape(len(x), -1)
        spread = np.ptp(flat, axis=0)
        self.center = nnx.Variable(flat.mean(axis=0, dtype=np.float64).astype(np.float32))
        self.spread = nnx.Variable(np.where(spread > 0, spread, np.float32(1)))
        self.blocks = nnx.List([_DenseLayer(n, rngs) for n in (flat.shape[1], _WIDTH)])
        self.head = nnx.Linear(_WIDTH, classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = (x.reshape(x.shape[0], -1) - self.center[...]) / self.spread[...]
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def _columns_text(treatment: Sequence[tuple[str, str]]) -> str:
    """Returns a line for each way in which columns were read."""
    names = collections.defaultdict(list)
    for name, what in treatment:
        names[what].append(repr(name[:40]))
    shown = {w: n if len(n) <= 12 else [*n[:10], f"{len(n) - 10:,} more"] for w, n in names.items()}
    return "".join(f"\n  {', '.join(some)}: {what}" for what, some in shown.items())


def classifier(
    data: str | os.PathLike[str] | None = None,
    *,
    label: str | None = None,
    ignore: Sequence[str] = (),
    keep: Sequence[str] = (),
    batch_size: int = 128,
    learning_rate: float = 3e-3,
    seed: int = 0,
) -> Recipe:
    """Returns the classifier and its data.

    Args:
        data: An .npz file with `x_train`, `y_train`, `x_test` and `y_test`, or with `x` and `y`.
            With `label`, a table such as a CSV file. By default, the UCI handwritten digits.
        label: The name of the table's column of labels, which are strings or whole numbers.
        ignore: The names of columns to leave out.
        keep: The names of columns of numbers to take as they are, though they look like
            identifiers or lose digits in float32.
        batch_size: Rows a step, over all replicas.
        learning_rate: The peak rate.
        seed: Decides the first weights and the order of the rows.

    Raises:
        ValueError: If the file is malformed. It names the array or the columns, and the fix.
    """
    rows = read_labelled_data(_DIGITS if data is None else data, label, ignore, keep)
    count, shape = len(rows.x_train), rows.x_train.shape[1:]
    classes = len(rows.classes)
    if batch_size * rows.x_train[0].size > _MAX_BATCH_VALUES:
        raise ValueError(f"A batch of {batch_size:,} rows takes over 4 GiB. Lower --batch_size.")

    @functools.lru_cache(maxsize=2)
    def order(epoch: int) -> np.ndarray:
        return np.random.RandomState([seed, epoch]).permutation(count)

    def train_batch(step: int) -> Batch:
        epoch, offset = divmod(step * batch_size, count)
        runs = [order(epoch)[offset : offset + batch_size]]
        for missing in range(batch_size - len(runs[0]), 0, -count):
            epoch += 1
            runs.append(order(epoch)[:missing])
        chosen = np.concatenate(runs)
        return {"x": rows.x_train[chosen], "y": rows.y_train[chosen]}

    digest = hashlib.sha256()
    for array in (rows.x_train, rows.y_train, rows.x_test, rows.y_test):
        digest.update(str(array.shape).encode())
        digest.update(array.data)
    return Recipe(
        make_model=lambda: Classifier(rows.x_train, classes, nnx.Rngs(seed)),
        batch_size=batch_size,
        learning_rate=learning_rate,
        train_batch=train_batch,
        test_batches=in_batches(rows.x_test, rows.y_test, batch_size),
        input_spec=jaxdist.InputSpec([None, *shape], "float32", name="x"),
        description=(
            f"{'UCI handwritten digits' if data is None else data}: {count:,} training and "
            f"{len(rows.x_test):,} test rows of shape {list(shape)}, {classes} classes"
            + _columns_text(rows.treatment)
        ),
        data_digest=digest.hexdigest(),
        classes=rows.classes,
        columns=rows.columns,
        encoding=rows.encoding,
        treatment=rows.treatment,
    )
