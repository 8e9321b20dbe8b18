"""GPT-2, ResNet-50 and `deep`, written once over the few operations that each library supplies."""

import dataclasses
from collections.abc import Callable

import numpy as np

_RESNET_STRIDES = (1, 2, 2, 2)


@dataclasses.dataclass(frozen=True)
class Workload:
    shapes: dict[str, tuple[int, ...]]
    losses: Callable  # (operations, weights, batch) -> a loss for each row.
    batch: Callable  # (generator, rows) -> a dict of arrays.
    rows: int  # For each device.
    flops: float  # To train on one row: three times the products of the forward pass.
    dtype: str = "bfloat16"

    def weights(self):
        rng = np.random.default_rng(0)
        return {
            name: np.float32(name.endswith("scale")) + 0.02 * rng.standard_normal(shape, np.float32)
            for name, shape in self.shapes.items()
        }


def gpt2(depth=12, width=768, heads=12, context=1024, tokens=50304, rows=16):
    matrices = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    shapes = {"embed": (tokens, width), "position": (context, width), "scale": (width,)}
    for i in range(depth):
        shapes |= {f"{name}{i}": (a * width, b * width) for name, (a, b) in matrices.items()}
        shapes |= {f"first{i}_scale": (width,), f"second{i}_scale": (width,)}

    def losses(ops, p, batch):
        h = ops.embed(p["embed"], batch["x"]) + p["position"]
        for i in range(depth):
            qkv = ops.layer_norm(h, p[f"first{i}_scale"]) @ p[f"qkv{i}"]
            mixed = ops.attend(qkv.reshape(*h.shape[:2], 3, heads, -1))
            h = h + mixed.reshape(h.shape) @ p[f"out{i}"]
            h = h + ops.gelu(ops.layer_norm(h, p[f"second{i}_scale"]) @ p[f"up{i}"]) @ p[f"down{i}"]
        return ops.entropy(ops.layer_norm(h, p["scale"]) @ p["embed"].T, batch["y"])

    def batch(rng, rows):
        ids = rng.integers(tokens, size=(rows, context + 1), dtype=np.int32)
        return {"x": ids[:, :-1].copy(), "y": ids[:, 1:].copy()}

    a_token = depth * (12 * width**2 + 2 * context * width) + tokens * width
    return Workload(shapes, losses, batch, rows, 6 * context * a_token)


def resnet(blocks=(3, 4, 6, 3), width=64, pixels=224, classes=1000, rows=256):
    shapes, plan, products = {}, [], 0

    def convolution(name, size, inputs, outputs, side):
        nonlocal products
        shapes[name] = (outputs, inputs, size, size)
        shapes[f"{name}_scale"] = shapes[f"{name}_bias"] = (outputs,)
        products += side**2 * size**2 * inputs * outputs

    convolution("stem", 7, 3, width, pixels // 2)
    channels, side = width, pixels // 4
    for stage, count in enumerate(blocks):
        for i in range(count):
            name, inner = f"block{stage}_{i}", width << stage
            stride = 1 if i else _RESNET_STRIDES[stage]
            convolution(f"{name}a", 1, channels, inner, side)
            side //= stride
            convolution(f"{name}b", 3, inner, inner, side)
            convolution(f"{name}c", 1, inner, 4 * inner, side)
            if not i:
                convolution(f"{name}skip", 1, channels, 4 * inner, side)
            plan.append((name, stride))
            channels = 4 * inner
    shapes["head"] = (channels, classes)

    def losses(ops, p, batch):
        def layer(name, x, stride=1):
            y = ops.convolve(x, p[name], stride)
            return ops.batch_norm(y, p[f"{name}_scale"], p[f"{name}_bias"])

        h = ops.pool(ops.relu(layer("stem", ops.images(batch["x"], p["stem"].dtype), 2)))
        for name, stride in plan:
            y = ops.relu(layer(f"{name}b", ops.relu(layer(f"{name}a", h)), stride))
            h = layer(f"{name}skip", h, stride) if f"{name}skip" in p else h
            h = ops.relu(h + layer(f"{name}c", y))
        return ops.entropy(ops.average(h) @ p["head"], batch["y"])

    def batch(rng, rows):
        images = rng.integers(256, size=(rows, pixels, pixels, 3), dtype=np.uint8)
        return {"x": images, "y": rng.integers(classes, size=rows, dtype=np.int32)}

    return Workload(shapes, losses, batch, rows, 6 * (products + channels * classes))


def deep(depth=60, width=64, rows=32):
    def losses(ops, p, batch):
        h = batch["x"]
        for i in range(depth):
            h = h + ops.tanh(h @ p[f"w{i}"] + p[f"b{i}"])
        return h**2

    def batch(rng, rows):
        return {"x": rng.standard_normal((rows, width), np.float32)}

    shapes = {f"w{i}": (width, width) for i in range(depth)}
    shapes |= {f"b{i}": (width,) for i in range(depth)}
    return Workload(shapes, losses, batch, rows, 6 * depth * width**2, "float32")


def make(name, tiny):
    small = {
        "gpt2": {"depth": 2, "width": 32, "heads": 2, "context": 16, "tokens": 64, "rows": 4},
        "resnet": {"blocks": (1, 1), "width": 4, "pixels": 32, "classes": 10, "rows": 8},
        "deep": {"depth": 4},
    }
    return {"gpt2": gpt2, "resnet": resnet, "deep": deep}[name](**small[name] if tiny else {})
