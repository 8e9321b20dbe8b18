"""Saves a pretrained GPT-2 with dynamic batch and length, and runs the bundle in a fresh process.

    pip install huggingface_hub 'tokenizers>=1'
    python examples/gpt2.py --bundle=distilgpt2

It downloads distilbert/distilgpt2 (350 MB, Apache-2.0), checks that the fresh process computes
the same logits as the model here, and prints that process's greedy continuation of the prompt.
"""

import json
import pathlib
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from absl import app, flags, logging
from flax import nnx

import jaxdist

# The fresh process has the bundle and no model code. Under a causal mask, padding on the right
# changes nothing, so generation keeps one length and compiles once.
_SERVE = """
import sys, numpy as np, jaxdist
bundle, folder, steps = sys.argv[1], sys.argv[2], int(sys.argv[3])
model, given = jaxdist.load(bundle), np.load(f"{folder}/given.npz")
logits = {name: model(tokens=tokens)["logits"] for name, tokens in given.items()}
text = np.pad(given["prompt"], ((0, 0), (0, steps)))
for i in range(text.shape[1] - steps, text.shape[1]):
    text[0, i] = np.asarray(model(text)["logits"])[0, i - 1].argmax()
np.savez(f"{folder}/found.npz", text=text, **logits)
"""


class Attention(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs):
        self.heads = heads
        self.c_attn = nnx.Linear(width, 3 * width, rngs=rngs)
        self.c_proj = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        batch, length, width = x.shape
        qkv = self.c_attn(x).reshape(batch, length, 3, self.heads, width // self.heads)
        mixed = jax.nn.dot_product_attention(*jnp.moveaxis(qkv, 2, 0), is_causal=True)
        return self.c_proj(mixed.reshape(x.shape))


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

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Gpt2(nnx.Module):
    """Layers are named as in the published checkpoints. The output layer is the embedding."""

    def __init__(self, vocab: int, context: int, width: int, heads: int, layers: int):
        rngs = nnx.Rngs(0)
        self.wte = nnx.Embed(vocab, width, rngs=rngs)
        self.wpe = nnx.Embed(context, width, rngs=rngs)
        self.h = nnx.List(Block(width, heads, rngs) for _ in range(layers))
        self.ln_f = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> dict[str, jax.Array]:
        x = self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[1]))
        for block in self.h:
            x = block(x)
        return {"logits": self.wte.attend(self.ln_f(x))}


def pretrained(config: dict, weights_file: str) -> Gpt2:
    sizes = [config[key] for key in ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer")]
    graph, state = nnx.split(nnx.eval_shape(lambda: Gpt2(*sizes)))
    stored = safetensors.numpy.load_file(weights_file)
    stored = {name.removeprefix("transformer."): array for name, array in stored.items()}
    for (*module, leaf), variable in nnx.to_flat_state(state):
        name = ".".join([*map(str, module), "bias" if leaf == "bias" else "weight"])
        variable.set_value(jnp.asarray(stored[name]))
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
    model = pretrained(config, weights_file)
    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file).compile()

    tokens = jaxdist.InputSpec([None, "length"], "int32", name="tokens")
    limit = f"length <= {config['n_positions']}"
    jaxdist.save(model, options.bundle, [tokens], constraints=[limit])

    given = {
        "prompt": np.array([tokenizer.encode(options.prompt).ids]),
        "batch": np.random.default_rng(0).integers(config["vocab_size"], size=(3, 17)),
    }
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/given.npz", **given)
        command = [sys.executable, "-c", _SERVE, options.bundle, folder, str(options.steps)]
        subprocess.run(command, check=True)
        found = dict(np.load(f"{folder}/found.npz"))
    for name, ids in given.items():
        expected = nnx.jit(Gpt2.__call__)(model, ids)["logits"]
        np.testing.assert_allclose(found[name], expected, rtol=1e-5, atol=1e-4)
        print(f"Logits for {ids.shape} differ by at most {abs(found[name] - expected).max():.1e}")
    print(tokenizer.decode(found["text"][0].tolist()))


if __name__ == "__main__":
    flags.DEFINE_string("bundle", "distilgpt2", "The folder to save the model in.")
    flags.DEFINE_string("model", "distilbert/distilgpt2", "A GPT-2 on the Hugging Face Hub.")
    flags.DEFINE_string("prompt", "The shop is open on Monday, Tuesday,", "What to continue.")
    flags.DEFINE_integer("steps", 12, "The number of tokens to add.")
    app.run(main)
