"""Saves a pretrained GPT-2 as one bundle that prefills and decodes, and generates text from it.

    pip install huggingface_hub 'tokenizers>=1'
    python examples/gpt2.py --bundle=distilgpt2

It downloads distilbert/distilgpt2 (350 MB, Apache-2.0). A fresh process, which has the bundle and
no model code, continues the prompt. Its logits are then checked against the model here, which
reads the whole text at once and has no cache.
"""

import json
import pathlib
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging
from flax import nnx

import jaxdist
from jaxdist import InputSpec

# The cache has a fixed size, so `decode` compiles once. It is donated, so no step copies it.
_SERVE = """
import sys, numpy as np, jaxdist
bundle, folder, steps = sys.argv[1], sys.argv[2], int(sys.argv[3])
model = jaxdist.load(bundle, donate=["cache"])
text = np.load(f"{folder}/prompt.npy")
out, logits = model.prefill(text), []
for _ in range(steps):
    logits.append(np.asarray(out["logits"]))
    token = logits[-1].argmax(-1).astype(np.int32)
    out = model.decode(token, np.int32(text.shape[1]), out["cache"])
    text = np.column_stack([text, token])
np.savez(f"{folder}/found.npz", text=text, logits=np.stack(logits, 1))
"""

# One layer's "key" and "value" of each position: [batch, heads, context, head width].
Cache = dict[str, jax.Array]


class Attention(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs):
        self.heads = heads
        self.c_attn = nnx.Linear(width, 3 * width, rngs=rngs)
        self.c_proj = nnx.Linear(width, width, rngs=rngs)

    def __call__(
        self, x: jax.Array, start: jax.Array | int, cache: Cache | None
    ) -> tuple[jax.Array, Cache]:
        """Attends from the positions that begin at `start`, to them and to those in `cache`."""
        batch, length, width = x.shape
        qkv = self.c_attn(x).reshape(batch, length, 3, self.heads, width // self.heads)
        query, key, value = qkv.transpose(2, 0, 3, 1, 4)
        if cache is not None:
            key = jax.lax.dynamic_update_slice_in_dim(cache["key"], key, start, axis=2)
            value = jax.lax.dynamic_update_slice_in_dim(cache["value"], value, start, axis=2)
        scores = jnp.einsum("bhqd,bhkd->bhqk", query, key) / np.sqrt(width // self.heads).item()
        visible = jnp.arange(key.shape[2]) <= start + jnp.arange(length)[:, None]
        shares = jax.nn.softmax(jnp.where(visible, scores, -1e30))
        mixed = jnp.einsum("bhqk,bhkd->bqhd", shares, value)
        return self.c_proj(mixed.reshape(x.shape)), {"key": key, "value": value}


class Mlp(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs):
        self.c_fc = nnx.Linear(width, 4 * width, rngs=rngs)
        self.c_proj = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.c_proj(jax.nn.gelu(self.c_fc(x)))


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs):
        self.ln_1 = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.attn = Attention(width, heads, rngs)
        self.ln_2 = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.mlp = Mlp(width, rngs)

    def __call__(
        self, x: jax.Array, start: jax.Array | int, cache: Cache | None
    ) -> tuple[jax.Array, Cache]:
        attended, cache = self.attn(self.ln_1(x), start, cache)
        x = x + attended
        return x + self.mlp(self.ln_2(x)), cache


class Gpt2(nnx.Module):
    """Layers are named as in the published checkpoints. The output layer is the embedding."""

    def __init__(self, vocab: int, context: int, width: int, heads: int, layers: int):
        rngs = nnx.Rngs(0)
        self.context, self.heads, self.width = context, heads, width
        self.wte = nnx.Embed(vocab, width, rngs=rngs)
        self.wpe = nnx.Embed(context, width, rngs=rngs)
        self.h = nnx.List(Block(width, heads, rngs) for _ in range(layers))
        self.ln_f = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)

    def _hidden(
        self, tokens: jax.Array, start: jax.Array | int = 0, cache: list[Cache] | None = None
    ) -> tuple[jax.Array, list[Cache]]:
        x = self.wte(tokens) + self.wpe(start + jnp.arange(tokens.shape[1]))
        filled = []
        for i, block in enumerate(self.h):
            x, layer = block(x, start, None if cache is None else cache[i])
            filled.append(layer)
        return self.ln_f(x), filled

    def __call__(self, tokens: jax.Array) -> dict[str, jax.Array]:
        """Returns the logits at every position."""
        return {"logits": self.wte.attend(self._hidden(tokens)[0])}

    def prefill(self, tokens: jax.Array) -> dict:
        """Reads the prompts. Returns the logits of the next token, and a cache of the full size."""
        hidden, cache = self._hidden(tokens)
        room = ((0, 0), (0, 0), (0, self.context - tokens.shape[1]), (0, 0))
        cache = jax.tree.map(lambda array: jnp.pad(array, room), cache)
        return {"logits": self.wte.attend(hidden[:, -1]), "cache": cache}

    def decode(self, token: jax.Array, position: jax.Array, cache: list[Cache]) -> dict:
        """Reads one more token of each text, which stands at `position`."""
        hidden, cache = self._hidden(token[:, None], position, cache)
        return {"logits": self.wte.attend(hidden[:, 0]), "cache": cache}


def save(model: Gpt2, path: str) -> None:
    """Writes `prefill` and `decode`, for any batch size, over one copy of the weights."""
    layer = InputSpec([None, model.heads, model.context, model.width // model.heads])
    cache = [{"key": layer, "value": layer} for _ in model.h]
    functions = {
        "prefill": [InputSpec([None, "length"], "int32")],
        "decode": [InputSpec([None], "int32"), InputSpec([], "int32"), cache],
    }
    jaxdist.save(model, path, functions=functions, constraints=[f"length <= {model.context}"])


def memory_mapped(path: str) -> dict[str, np.ndarray]:
    """Returns the float32 arrays of a safetensors file. They take no memory until they are read."""
    data = np.memmap(path, mode="r")
    start = 8 + int(data[:8].view("<u8")[0])
    return {
        name: data[start:][slice(*entry["data_offsets"])].view("<f4").reshape(entry["shape"])
        for name, entry in json.loads(data[8:start].tobytes()).items()
        if entry.get("dtype") == "F32"
    }


def pretrained(config: dict, weights_file: str, context: int) -> Gpt2:
    """Returns the published model, cut to its first `context` positions."""
    sizes = config["vocab_size"], context, config["n_embd"], config["n_head"], config["n_layer"]
    graph, state = nnx.split(nnx.eval_shape(lambda: Gpt2(*sizes)))
    stored = memory_mapped(weights_file)
    stored = {name.removeprefix("transformer."): array for name, array in stored.items()}
    stored["wpe.weight"] = stored["wpe.weight"][:context]
    for (*module, leaf), variable in nnx.to_flat_state(state):
        name = ".".join([*map(str, module), "bias" if leaf == "bias" else "weight"])
        variable.set_value(stored[name])
    return nnx.merge(graph, state)


def main(_: list[str]) -> None:
    import huggingface_hub
    import tokenizers

    logging.set_verbosity(logging.WARNING)
    options = flags.FLAGS
    config_file, weights_file, tokenizer_file = (
        huggingface_hub.hf_hub_download(options.model, name)
        for name in ("config.json", "model.safetensors", "tokenizer.json")
    )
    config = json.loads(pathlib.Path(config_file).read_text(encoding="utf-8"))
    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file).compile()
    prompt = np.array([tokenizer.encode(options.prompt).ids], np.int32)
    if not 0 < prompt.shape[1] <= options.context - options.steps:
        raise app.UsageError("The prompt must have a token, and with --steps fit in --context.")
    if options.context > config["n_positions"]:
        raise app.UsageError(f"--context can be at most {config['n_positions']}.")

    model = pretrained(config, weights_file, options.context)
    save(model, options.bundle)

    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/prompt.npy", prompt)
        command = [sys.executable, "-c", _SERVE, options.bundle, folder, str(options.steps)]
        subprocess.run(command, check=True)
        found = dict(np.load(f"{folder}/found.npz"))
    expected = nnx.jit(Gpt2.__call__)(model, found["text"])["logits"][:, prompt.shape[1] - 1 : -1]
    np.testing.assert_allclose(found["logits"], expected, rtol=1e-4, atol=1e-3)
    print(f"The logits differ by at most {abs(found['logits'] - expected).max():.1e}")
    print(tokenizer.decode(found["text"][0].tolist()))


if __name__ == "__main__":
    flags.DEFINE_string("bundle", "distilgpt2", "The folder to save the model in.")
    flags.DEFINE_string("model", "distilbert/distilgpt2", "A GPT-2 on the Hugging Face Hub.")
    flags.DEFINE_string("prompt", "The history of the Roman Empire began", "What to continue.")
    flags.DEFINE_integer("steps", 50, "The number of tokens to add.", lower_bound=1)
    flags.DEFINE_integer("context", 256, "The positions that the cache holds.", lower_bound=2)
    app.run(main)
