"""A byte-level transformer, for any text file."""

import hashlib
import os
import pathlib
import sysconfig
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxdist
from jaxdist import tables
from jaxdist.recipes._recipe import Batch, Recipe, in_batches

_BYTES = 256
_CONTEXT = 64
_WIDTH = 192
_HEADS = 4
_BLOCKS = 4
_MAX_TEST_BYTES = 1 << 15
_SAMPLE_BYTES = 300
_TEMPERATURE = 0.8


class _Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int) -> nnx.Linear:
            init = nnx.initializers.normal(0.02)
            return nnx.Linear(inputs, outputs, use_bias=False, kernel_init=init, rngs=rngs)

        self.attention_norm = nnx.LayerNorm(_WIDTH, rngs=rngs)
        self.qkv = linear(_WIDTH, 3 * _WIDTH)
        self.out = linear(_WIDTH, _WIDTH)
        self.mlp_norm = nnx.LayerNorm(_WIDTH, rngs=rngs)
        self.up = linear(_WIDTH, 4 * _WIDTH)
        self.down = linear(4 * _WIDTH, _WIDTH)

    def __call__(self, x: jax.Array) -> jax.Array:
        rows, length, _ = x.shape
        qkv = self.qkv(self.attention_norm(x)).reshape(rows, length, 3, _HEADS, _WIDTH // _HEADS)
        q, k, v = jnp.unstack(qkv, axis=2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
        # Each head favours recent bytes at its own rate (ALiBi), which need not be learnt first.
        distance = jnp.arange(length)[:, None] - jnp.arange(length)
        slopes = 4.0 ** -np.arange(_HEADS, dtype=np.float32)[:, None, None]
        scores = jnp.where(distance >= 0, scores - slopes * distance.astype(x.dtype), -jnp.inf)
        attended = jnp.einsum("bhqk,bkhd->bqhd", nnx.softmax(scores), v)
        x = x + self.out(attended.reshape(x.shape))
        return x + self.down(nnx.relu(self.up(self.mlp_norm(x))))


class LanguageModel(nnx.Module):
    """Maps bytes `[rows, length]` to the logits of each one's successor, `[rows, length, 256]`."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(_BYTES, _WIDTH, rngs=rngs)
        self.blocks = nnx.List([_Block(rngs) for _ in range(_BLOCKS)])
        self.norm = nnx.LayerNorm(_WIDTH, rngs=rngs)
        self.head = nnx.Linear(_WIDTH, _BYTES, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def _standard_library() -> bytes:
    paths = sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return b"".join(path.read_bytes() for path in paths)


def _read(path: str | os.PathLike[str]) -> bytes:
    try:
        return tables.as_utf8(tables.read_bytes(path, any_size=True))
    except ValueError as error:
        raise ValueError(f"Cannot train on {path}: {error}") from None


def _windows(text: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    windows = text[starts[:, None] + np.arange(_CONTEXT + 1)].astype(np.int32)
    return windows[:, :-1], windows[:, 1:]


def _continue(model: Callable[..., Any], prompt: np.ndarray, seed: int) -> str:
    random = np.random.RandomState(seed)
    tokens = prompt.tolist()
    for _ in range(_SAMPLE_BYTES):
        logits = np.asarray(model(np.array([tokens[-_CONTEXT:]], np.int32)))[0, -1]
        tokens.append(int(np.argmax(logits / _TEMPERATURE + random.gumbel(size=_BYTES))))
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
) -> Recipe:
    """Returns the language model and its data. Its loss is in nats a byte.

    Args:
        data: A text file, read as bytes, which may be compressed with gzip, bzip2 or xz. Its last
            tenth, at most 32 KiB, is held out. By default, the source of Python's standard library.
        batch_size: Windows of 64 bytes a step, over all replicas.
        learning_rate: The peak rate.
        seed: Decides the first weights, the windows and the sample.

    Raises:
        ValueError: If the file is not text, or is too short for one training and one test window.
    """
    name = "Python's standard library" if data is None else os.fspath(data)
    content = _standard_library() if data is None else _read(data)
    if len(content) < 2 * (_CONTEXT + 1):
        raise ValueError(
            f"Cannot train on {name}: it has {len(content)} bytes. Give a text of at least "
            f"{2 * (_CONTEXT + 1)}."
        )
    held_out = max(_CONTEXT, min(len(content) // 10, _MAX_TEST_BYTES)) // _CONTEXT * _CONTEXT + 1
    train, test = np.split(np.frombuffer(content, np.uint8), [-held_out])

    def train_batch(step: int) -> Batch:
        random = np.random.RandomState([seed, step])
        x, y = _windows(train, random.randint(len(train) - _CONTEXT, size=batch_size))
        return {"x": x, "y": y}

    x_test, y_test = _windows(test, np.arange(0, len(test) - 1, _CONTEXT))
    return Recipe(
        model=LanguageModel(nnx.Rngs(seed)),
        batch_size=batch_size,
        learning_rate=learning_rate,
        train_batch=train_batch,
        test_batches=in_batches(x_test, y_test, batch_size),
        input_spec=jaxdist.InputSpec([None, "length"], "int32", name="tokens"),
        constraints=(f"length <= {_CONTEXT}",),
        description=f"{name}: {len(train):,} training and {len(test):,} test bytes",
        data_digest=hashlib.sha256(content).hexdigest(),
        sample=lambda model: _continue(model, x_test[0], seed),
    )
