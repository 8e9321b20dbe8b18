"""A byte-level transformer, for any text file."""

import functools
import hashlib
import os
import pathlib
import sysconfig
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

import jaxdist
from jaxdist import tables
from jaxdist.recipes._recipe import Batch, Recipe, in_batches
from jaxdist.recipes._transformer import BYTES, LanguageModel, has_fast_bfloat16

_MAX_TEST_BYTES = 1 << 15
_PROMPT_BYTES, _SAMPLE_BYTES = 64, 300
_TEMPERATURE = 0.8


class _RecipeWithCudnn(Recipe):
    """Only its loss uses cuDNN's attention. The model, and `Recipe.loss_fn`, can be stored."""

    @staticmethod
    def loss_fn(model: Callable[..., jax.Array], batch: Batch, key: jax.Array) -> jaxdist.Loss:
        return Recipe.loss_fn(functools.partial(model, cudnn=True), batch, key)


def _standard_library() -> bytes:
    paths = sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return b"".join(path.read_bytes() for path in paths)


def _read(path: str | os.PathLike[str]) -> bytes:
    try:
        return tables.as_utf8(tables.read_bytes(path, any_size=True))
    except ValueError as error:
        raise ValueError(f"Cannot train on {path}: {error}") from None


def _windows(text: np.ndarray, starts: np.ndarray, context: int) -> tuple[np.ndarray, np.ndarray]:
    windows = text[starts[:, None] + np.arange(context + 1)].astype(np.int32)
    return windows[:, :-1], windows[:, 1:]


def _continue(model: Callable[..., Any], prompt: np.ndarray, seed: int) -> str:
    random = np.random.RandomState(seed)
    tokens = prompt.tolist()
    for _ in range(_SAMPLE_BYTES):
        logits = np.asarray(model(np.array([tokens[-len(prompt) :]], np.int32)))[0, -1]
        tokens.append(int(np.argmax(logits / _TEMPERATURE + random.gumbel(size=BYTES))))
    text = bytes(tokens[len(prompt) :]).decode(errors="replace").replace("\r\n", "\n")
    # A control character could command the terminal.
    return "".join(
        c if c.isprintable() or c in "\n\t" else "\N{REPLACEMENT CHARACTER}" for c in text
    )


def language_model(
    data: str | os.PathLike[str] | None = None,
    *,
    batch_size: int = 16,
    learning_rate: float = 2e-3,
    seed: int = 0,
    depth: int = 4,
    width: int = 192,
    heads: int = 4,
    context: int = 64,
    device: jax.Device | None = None,
) -> Recipe:
    """Returns the language model and its data. Its loss is in nats a byte.

    Args:
        data: A text file, read as bytes, which may be compressed with gzip, bzip2 or xz. Its last
            tenth, at most 32 KiB, is held out. By default, the source of Python's standard library.
        batch_size: Windows of text a step, over all replicas.
        learning_rate: The peak rate.
        seed: Decides the first weights, the windows and the sample.
        depth: The number of blocks.
        width: The size of a byte's vector, which `heads` must divide.
        heads: The number of attention heads.
        context: The bytes in a window.
        device: One of those that will train it, which decides the type and the attention to use.
            By default JAX's first.

    Raises:
        ValueError: If the file is not text, or is too short for one training and one test window.
    """
    if width % heads:
        raise ValueError(f"The width, {width}, must be a multiple of the {heads} heads.")
    name = "Python's standard library" if data is None else os.fspath(data)
    content = _standard_library() if data is None else _read(data)
    if len(content) < 2 * (context + 1):
        raise ValueError(
            f"Cannot train on {name}: it has {len(content)} bytes. Give a text of at least "
            f"{2 * (context + 1)}."
        )
    held_out = max(context, min(len(content) // 10, _MAX_TEST_BYTES)) // context * context + 1
    train, test = np.split(np.frombuffer(content, np.uint8), [-held_out])

    def train_batch(step: int) -> Batch:
        random = np.random.RandomState([seed, step])
        x, y = _windows(train, random.randint(len(train) - context, size=batch_size), context)
        return {"x": x, "y": y}

    x_test, y_test = _windows(test, np.arange(0, len(test) - 1, context), context)
    device = device or jax.devices()[0]
    has_cudnn = device.platform == "gpu" and has_fast_bfloat16(device)
    return (_RecipeWithCudnn if has_cudnn else Recipe)(
        make_model=lambda: LanguageModel(depth, width, heads, nnx.Rngs(seed)),
        batch_size=batch_size,
        learning_rate=learning_rate,
        train_batch=train_batch,
        test_batches=in_batches(x_test, y_test, batch_size),
        input_spec=jaxdist.InputSpec([None, "length"], "int32", name="tokens"),
        constraints=(f"length <= {context}",),
        description=f"{name}: {len(train):,} training and {len(test):,} test bytes",
        data_digest=hashlib.sha256(content).hexdigest(),
        sample=lambda model: _continue(model, x_test[0, -_PROMPT_BYTES:], seed),
        tokens_per_row=context,
        compute_dtype="bfloat16" if has_fast_bfloat16(device) else None,
    )
