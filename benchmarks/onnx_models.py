"""Published models, written with flax's stock layers and given their real weights."""

import json
import pathlib

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

from examples import gpt2


def download(repository: str, name: str = "model.safetensors") -> str:
    return huggingface_hub.hf_hub_download(repository, name)


def _filled(make, value_of) -> nnx.Module:
    """Builds a model without initialising it. `value_of(module, leaf)` gives each array."""
    graph, state = nnx.split(nnx.eval_shape(make))
    for (*module, leaf), variable in nnx.to_flat_state(state):
        value = value_of(".".join(map(str, module)), leaf)
        variable.set_value(jnp.asarray(value.reshape(variable.get_value().shape)))
    return nnx.merge(graph, state)


class BertLayer(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs, **dtype):
        self.attention = nnx.MultiHeadAttention(
            heads, width, decode=False, keep_rngs=False, rngs=rngs, **dtype
        )
        self.attention_norm = nnx.LayerNorm(width, epsilon=1e-12, rngs=rngs, **dtype)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs, **dtype)
        self.down = nnx.Linear(4 * width, width, rngs=rngs, **dtype)
        self.norm = nnx.LayerNorm(width, epsilon=1e-12, rngs=rngs, **dtype)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x = self.attention_norm(x + self.attention(x, mask=mask))
        return self.norm(x + self.down(nnx.gelu(self.up(x), approximate=False)))


class MiniLm(nnx.Module):
    def __init__(self, **dtype):
        rngs, width = nnx.Rngs(0), 384
        self.word_embeddings = nnx.Embed(30522, width, rngs=rngs, **dtype)
        self.position_embeddings = nnx.Embed(512, width, rngs=rngs, **dtype)
        self.token_type_embeddings = nnx.Embed(2, width, rngs=rngs, **dtype)
        self.norm = nnx.LayerNorm(width, epsilon=1e-12, rngs=rngs, **dtype)
        self.layers = nnx.List(BertLayer(width, 12, rngs, **dtype) for _ in range(6))

    def __call__(self, input_ids, attention_mask, token_type_ids) -> dict[str, jax.Array]:
        x = self.word_embeddings(input_ids) + self.token_type_embeddings(token_type_ids)
        x = self.norm(x + self.position_embeddings(jnp.arange(input_ids.shape[1])))
        for layer in self.layers:
            x = layer(x, attention_mask[:, None, None, :])
        return {"last_hidden_state": x}


_BERT_NAMES = {
    **{f"attention.{name}": f"attention.self.{name}" for name in ("query", "key", "value")},
    "attention.out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "norm": "output.LayerNorm",
}


def minilm(**dtype) -> nnx.Module:
    stored = safetensors.numpy.load_file(download("sentence-transformers/all-MiniLM-L6-v2"))

    def value_of(module: str, leaf: str) -> np.ndarray:
        name = f"embeddings.{module.replace('norm', 'LayerNorm')}"
        if module.startswith("layers."):
            _, index, part = module.split(".", 2)
            name = f"encoder.layer.{index}.{_BERT_NAMES[part]}"
        value = stored[f"{name}.{'bias' if leaf == 'bias' else 'weight'}"]
        return value.T if leaf == "kernel" else value

    return _filled(lambda: MiniLm(**dtype), value_of)


def _conv(inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> nnx.Conv:
    return nnx.Conv(
        inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
    )


class BasicBlock(nnx.Module):
    def __init__(self, inputs: int, width: int, rngs: nnx.Rngs):
        stride = width // inputs
        self.conv1, self.bn1 = (
            _conv(inputs, width, 3, stride, rngs),
            nnx.BatchNorm(width, rngs=rngs),
        )
        self.conv2, self.bn2 = _conv(width, width, 3, 1, rngs), nnx.BatchNorm(width, rngs=rngs)
        shortcut = [_conv(inputs, width, 1, stride, rngs), nnx.BatchNorm(width, rngs=rngs)]
        self.downsample = nnx.List(shortcut if stride > 1 else [])

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + y)


class ResNet18(nnx.Module):
    """It takes its images with the channels last, as flax's layers do."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv1, self.bn1 = _conv(3, 64, 7, 2, rngs), nnx.BatchNorm(64, rngs=rngs)
        widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
        self.blocks = nnx.List(BasicBlock(*widths[i : i + 2], rngs) for i in range(8))
        self.fc = nnx.Linear(512, 1000, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.bn1(self.conv1(images)))
        x = nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in self.blocks:
            x = block(x)
        return self.fc(x.mean((1, 2)))


def resnet_weights() -> dict[str, np.ndarray]:
    return safetensors.numpy.load_file(download("timm/resnet18.a1_in1k"))


def resnet18() -> nnx.Module:
    stored = resnet_weights()
    leaves = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}

    def value_of(module: str, leaf: str) -> np.ndarray:
        if module.startswith("blocks."):
            _, index, part = module.split(".", 2)
            module = f"layer{int(index) // 2 + 1}.{int(index) % 2}.{part}"
        value = stored[f"{module}.{leaves.get(leaf, leaf)}"]
        return value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T

    return _filled(ResNet18, value_of)


def distilgpt2(context: int) -> gpt2.Gpt2:
    config = pathlib.Path(download("distilbert/distilgpt2", "config.json")).read_text()
    return gpt2.pretrained(json.loads(config), download("distilbert/distilgpt2"), context)
