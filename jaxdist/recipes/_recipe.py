"""What a recipe hands to the training command, and the parts that recipes share."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxdist
from jaxdist import tables

Batch = dict[str, np.ndarray]  # The model's input "x" and the labels "y".

_WARMUP_STEPS = 50
_DECAY_FROM = 200
_MAX_ROWS, _MAX_TOKENS = 1 << 19, 1 << 24  # In one step.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """A model with its data, ready for `DataParallel` and `fit`.

    Attributes:
        make_model: Builds the untrained model, which maps `batch["x"]` to logits.
        batch_size: Rows a step, over all replicas.
        learning_rate: The peak of `schedule`.
        train_batch: The batch of a step, which depends on the seed and that step alone.
        test_batches: The held-out data.
        input_spec: The model's input, for `jaxdist.save`.
        constraints: Limits on that input's named sizes.
        description: The data in a line, and what was done with a table's columns in more.
        data_digest: A SHA-256 of the data, to tell whether a run continues on the same.
        classes: For a classifier, the label that each logit stands for.
        columns: For a table, the names of the columns that the model takes, in order.
        encoding: How each of those columns becomes a part of the model's input.
        treatment: The name of each column of the table, and what was done with it.
        tokens_per_row: For a language model, its context.
        compute_dtype: The type to compute in on this machine, if not that of the weights.
        sample: If the model writes text, a function from the trained model to some.
    """

    make_model: Callable[[], nnx.Module]
    batch_size: int
    learning_rate: float
    train_batch: Callable[[int], Batch]
    test_batches: Sequence[Batch]
    input_spec: jaxdist.InputSpec
    constraints: tuple[str, ...] = ()
    description: str
    data_digest: str
    classes: tuple[str | int, ...] = ()
    columns: tuple[str, ...] = ()
    encoding: tuple[tables.Column, ...] = ()
    treatment: tuple[tuple[str, str], ...] = ()
    tokens_per_row: int | None = None
    compute_dtype: str | None = None
    sample: Callable[[Callable[..., Any]], str] | None = None

    def __post_init__(self) -> None:
        if self.batch_size > (limit := min(_MAX_ROWS, _MAX_TOKENS // (self.tokens_per_row or 1))):
            raise ValueError(
                f"A step of this recipe takes at most {limit:,} rows, not {self.batch_size:,}. "
                "Lower --batch_size."
            )

    @functools.cached_property
    def model(self) -> nnx.Module:
        """The untrained model, whole on the default device."""
        return self.make_model()

    @staticmethod
    def loss_fn(model: Callable[..., jax.Array], batch: Batch, key: jax.Array) -> jaxdist.Loss:
        """Returns the cross-entropy, with the metric "accuracy"."""
        del key  # Dropout draws from the module's own stream.
        logits = model(batch["x"]).astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
        correct = (logits.argmax(-1) == batch["y"]).astype(jnp.float32)
        return jaxdist.Loss(losses, metrics={"accuracy": correct})

    def schedule(self, count: Any) -> jax.Array:
        """Warms up, and later decays as 1/sqrt(step), so that a finished run can be made longer."""
        step = jnp.asarray(count + 1, jnp.float32)
        warmup, decay = step / _WARMUP_STEPS, jnp.sqrt(_DECAY_FROM / step)
        return self.learning_rate * jnp.minimum(1.0, jnp.minimum(warmup, decay))

    @property
    def optimizer(self) -> optax.GradientTransformation:
        """AdamW on `schedule`, with clipping."""
        adamw = optax.adamw(self.schedule, weight_decay=0.01)
        return optax.chain(optax.clip_by_global_norm(1.0), adamw)


def in_batches(x: np.ndarray, y: np.ndarray, size: int) -> list[Batch]:
    return [{"x": x[i : i + size], "y": y[i : i + size]} for i in range(0, len(x), size)]
