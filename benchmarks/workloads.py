"""The models that the step-time benchmarks train, as NumPy weights and a JAX loss."""

import dataclasses
from collections.abc import Callable

import numpy as np

HEADS = 4
LEARNING_RATE = 1e-3


@dataclasses.dataclass(frozen=True)
class Workload:
    rows: int  # For each replica.
    weights: Callable[[], dict[str, np.ndarray]]
    batch: Callable[[int], np.ndarray]
    loss: str = "residual"  # Names the function, in JAX and in PyTorch.


def _normal(rng, *shape, scale):
    return (scale * rng.standard_normal(shape)).astype(np.float32)


def residual(blocks, width, rows):
    def weights():
        rng = np.random.default_rng(0)
        result = {}
        for i in range(blocks):
            result[f"w{i:03}"] = _normal(rng, width, width, scale=0.3 / width**0.5)
            result[f"b{i:03}"] = np.zeros(width, np.float32)
        return result

    return Workload(rows, weights, lambda n: _normal(np.random.default_rng(1), n, width, scale=1))


def transformer(blocks=4, width=192, context=64, rows=8):
    def weights():
        rng = np.random.default_rng(0)
        result = {
            "embed": _normal(rng, 256, width, scale=0.02),
            "position": _normal(rng, context, width, scale=0.02),
            "head": _normal(rng, width, 256, scale=0.02),
        }
        layers = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        for i in range(blocks):
            for name, (m, n) in layers.items():
                result[f"{name}{i}_w"] = _normal(rng, m * width, n * width, scale=0.02)
                result[f"{name}{i}_b"] = np.zeros(n * width, np.float32)
            for name in ("first", "second"):
                result[f"{name}{i}_w"] = np.ones(width, np.float32)
                result[f"{name}{i}_b"] = np.zeros(width, np.float32)
        return result

    def batch(n):
        return np.random.default_rng(1).integers(256, size=(n, context + 1), dtype=np.int32)

    return Workload(rows, weights, batch, "transformer")


def convnet(blocks=4, channels=32, side=16, rows=32):
    def weights():
        rng = np.random.default_rng(0)
        result = {}
        for i in range(blocks):
            result[f"kernel{i}"] = _normal(rng, 3, 3, channels, channels, scale=0.05)
            result[f"scale{i}"] = np.ones(channels, np.float32)
            result[f"bias{i}"] = np.zeros(channels, np.float32)
        return result

    def batch(n):
        return _normal(np.random.default_rng(1), n, side, side, channels, scale=1)

    return Workload(rows, weights, batch, "convnet")


WORKLOADS = {
    "deep": residual(blocks=60, width=64, rows=32),
    "wide": residual(blocks=8, width=1024, rows=64),
    "transformer": transformer(),
    "convnet": convnet(),
    "contrastive": dataclasses.replace(residual(blocks=8, width=256, rows=128), loss="contrastive"),
    "sharded": transformer(width=512, rows=4),
}
