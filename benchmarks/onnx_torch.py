"""The same ResNet-18 and DistilGPT2 decode step in PyTorch, written out by `torch.onnx`."""

import pathlib

import torch
from torch.nn import functional

from benchmarks import onnx_models
from examples import gpt2


class _Weights(torch.nn.Module):
    def __init__(self, arrays: dict):
        super().__init__()
        for name, array in arrays.items():
            self.register_buffer(name.replace(".", "_"), torch.tensor(array))

    def of(self, module: str, *leaves: str) -> list[torch.Tensor]:
        names = (f"{module}.{leaf}".replace(".", "_") for leaf in leaves or ("weight", "bias"))
        return [getattr(self, name) for name in names]


class ResNet18(_Weights):
    def _conv(self, x: torch.Tensor, conv: str, norm: str, stride: int = 1) -> torch.Tensor:
        (kernel,) = self.of(conv, "weight")
        x = functional.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
        return functional.batch_norm(
            x, *self.of(norm, "running_mean", "running_var", "weight", "bias")
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = functional.max_pool2d(self._conv(images, "conv1", "bn1", 2).relu(), 3, 2, 1)
        for i in range(8):
            block, stride = f"layer{i // 2 + 1}.{i % 2}", 2 if i in (2, 4, 6) else 1
            y = self._conv(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
            y = self._conv(y, f"{block}.conv2", f"{block}.bn2")
            if stride == 2:
                x = self._conv(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
            x = (x + y).relu()
        return functional.linear(functional.adaptive_avg_pool2d(x, 1).flatten(1), *self.of("fc"))


class Decode(_Weights):
    """It has the cache of fixed length that examples/gpt2.py has."""

    def _linear(self, x: torch.Tensor, name: str) -> torch.Tensor:
        kernel, bias = self.of(name)
        return x @ kernel + bias

    def _norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.layer_norm(x, [768], *self.of(name))

    def forward(self, token: torch.Tensor, position: torch.Tensor, cache: list[torch.Tensor]):
        (words,), (places,) = self.of("wte", "weight"), self.of("wpe", "weight")
        at, filled = position.long()[None], []
        x = functional.embedding(token, words) + functional.embedding(at, places)
        visible = torch.arange(cache[0].shape[2])[None] <= at
        for i in range(6):
            qkv = self._linear(self._norm(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn")
            query, *new = qkv.reshape(-1, 3, 12, 1, 64).unbind(1)
            filled += [cache[2 * i + j].index_copy(2, at, new[j]) for j in (0, 1)]
            mixed = functional.scaled_dot_product_attention(query, *filled[-2:], visible)
            x = x + self._linear(mixed.reshape(-1, 768), f"h.{i}.attn.c_proj")
            wide = self._linear(self._norm(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc")
            x = x + self._linear(functional.gelu(wide, approximate="tanh"), f"h.{i}.mlp.c_proj")
        return *filled, functional.linear(self._norm(x, "ln_f"), words)


def export_resnet(path: pathlib.Path) -> None:
    model, batch = ResNet18(onnx_models.resnet_weights()).eval(), {0: torch.export.Dim("batch")}
    images = torch.zeros(2, 3, 224, 224)
    torch.onnx.export(model, (images,), path, dynamic_shapes=[batch], verbose=False)


def export_decode(path: pathlib.Path, context: int) -> None:
    stored = gpt2.memory_mapped(onnx_models.download("distilbert/distilgpt2"))
    model = Decode({name.removeprefix("transformer."): a for name, a in stored.items()}).eval()
    cache, batch = [torch.zeros(2, 12, context, 64) for _ in range(12)], {0: torch.export.Dim("b")}
    inputs = torch.zeros(2, dtype=torch.int32), torch.tensor(3, dtype=torch.int32), cache
    torch.onnx.export(
        model, inputs, path, dynamic_shapes=[batch, None, [batch] * 12], verbose=False
    )
