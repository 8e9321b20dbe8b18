"""Times converted models against published ONNX files and `torch.onnx`'s, on one thread.

pip install huggingface_hub scikit-image torch onnxscript
python -m benchmarks.onnx_speed minilm resnet gpt2

The two files take turns, and a figure is the median of the ratios of their CPU times. It downloads
sentence-transformers/all-MiniLM-L6-v2, Xenova/all-MiniLM-L6-v2, timm/resnet18.a1_in1k and
distilbert/distilgpt2, which are all under Apache-2.0.
"""

import collections
import logging
import pathlib
import tempfile
import time

import jax
import numpy as np
import onnx
import onnxruntime
from absl import app
from onnxruntime import quantization

import jaxdist
from benchmarks import onnx_models
from examples import gpt2
from jaxdist import InputSpec, inspection

_TURNS = 80
_CONTEXT = 256
_PHOTOS = "astronaut chelsea coffee rocket hubble_deep_field immunohistochemistry retina"


def _runner(path, feeds):
    """Returns a call on these feeds, which go to the file's inputs in order."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    named = {
        each.name: np.asarray(feed, np.int64 if "int64" in each.type else None)
        for each, feed in zip(session.get_inputs(), feeds, strict=True)
    }
    return lambda: session.run(None, named)[-1]


def _race(title, ours, theirs):
    gap = abs(ours() - theirs()).max()
    times = np.zeros((_TURNS, 2))
    for turn in range(_TURNS):
        for i in (0, 1) if turn % 2 else (1, 0):
            start = time.process_time()
            (ours, theirs)[i]()
            times[turn, i] = 1e3 * (time.process_time() - start)
    low, ratio, high = np.percentile(times[:, 0] / times[:, 1], [25, 50, 75])
    print(
        f"{title}: {np.median(times[:, 0]):.1f} ms against {np.median(times[:, 1]):.1f} ms, "
        f"{ratio:.2f}x (quartiles {low:.2f} and {high:.2f}). Outputs differ by {gap:.1e}."
    )


def _operators(path):
    return collections.Counter(node.op_type for node in onnx.load(path).graph.node)


def minilm(folder):
    specs = [InputSpec([None, "t"], "int32")] * 3
    jaxdist.save(onnx_models.minilm(), folder / "bundle", specs, constraints=["t <= 512"])
    published = onnx_models.download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    plain, small, other = (folder / f"{name}.onnx" for name in ("plain", "small", "other"))
    inspection.to_onnx(folder / "bundle", plain)
    print(inspection.to_onnx(folder / "bundle", small, quantize="int8"))
    settings = {"op_types_to_quantize": ["MatMul"], "per_channel": True, "reduce_range": True}
    quantization.quantize_dynamic(published, other, **settings)
    pairs = {"float32": (plain, published), "--quantize=int8": (small, other)}
    pairs["the quantizer's defaults"] = folder / "ours.onnx", folder / "theirs.onnx"
    for source, path in zip(pairs["float32"], pairs["the quantizer's defaults"], strict=True):
        quantization.quantize_dynamic(source, path)
    for name, paths in pairs.items():
        print(f"{name}: products in int8:", *(_operators(p)["MatMulInteger"] for p in paths))
        for length in (128, 512):
            tokens = np.random.default_rng(0).integers(1000, 20000, (1, length), np.int32)
            feeds = tokens, np.int32([np.arange(length) < length - 9]), 0 * tokens
            _race(f"MiniLM, {name}, {length} tokens", *(_runner(path, feeds) for path in paths))


def _crops(count, seed):
    """Returns parts of scikit-image's photographs, normalised as for ImageNet."""
    from skimage import data

    rng, found = np.random.default_rng(seed), []
    photos = [getattr(data, name)() for name in _PHOTOS.split()]
    for photo in photos * (count // len(photos)):
        size = int(min(photo.shape[:2]) * rng.choice([0.6, 0.9]))
        top, left = (rng.integers(side - size) for side in photo.shape[:2])
        part = photo[top : top + size, left : left + size] / 255
        found.append(jax.image.resize(part, (224, 224, 3), "bilinear"))
    return np.float32((np.array(found) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])


class _Images(quantization.CalibrationDataReader):
    def __init__(self, images):
        self._feeds = ({"images": image[None]} for image in images)

    def get_next(self):
        return next(self._feeds, None)


def resnet(folder):
    from benchmarks import onnx_torch

    paths = folder / "ours.onnx", folder / "torch.onnx"
    jaxdist.save(onnx_models.resnet18(), folder / "bundle", [InputSpec([None, 224, 224, 3])])
    inspection.to_onnx(folder / "bundle", paths[0])
    onnx_torch.export_resnet(paths[1])
    known, unseen = ((x, x.transpose(0, 3, 1, 2).copy()) for x in (_crops(28, 0), _crops(140, 1)))
    _race("ResNet-18", *(_runner(p, [x[:1]]) for p, x in zip(paths, unseen, strict=True)))
    for path, calibration, images in zip(paths, known, unseen, strict=True):
        ready, small = (path.with_suffix(f".{step}.onnx") for step in ("ready", "int8"))
        quantization.quant_pre_process(path, ready)
        quantization.quantize_static(ready, small, _Images(calibration))
        exact, found = (_runner(file, [images])() for file in (path, small))
        error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
        kept = (found.argmax(1) == exact.argmax(1)).sum()
        print(
            f"{path.name} under the static quantizer: its logits are off by {error:.2%}, and "
            f"{kept} of {len(images)} images keep their class."
        )


def decode(folder):
    from benchmarks import onnx_torch

    paths = folder / "ours.onnx", folder / "torch.onnx"
    gpt2.save(onnx_models.distilgpt2(_CONTEXT), folder / "bundle")
    inspection.to_onnx(folder / "bundle", paths[0], function="decode")
    onnx_torch.export_decode(paths[1], _CONTEXT)
    cache = np.random.default_rng(0).standard_normal((12, 1, 12, _CONTEXT, 64), np.float32)
    feeds = [np.int32([464]), np.int32(100), *cache]
    _race("DistilGPT2's decode step", *(_runner(path, feeds) for path in paths))


def main(argv):
    benchmarks = {"minilm": minilm, "resnet": resnet, "gpt2": decode}
    logging.disable(logging.WARNING)
    print(f"JAX {jax.__version__}, ONNX Runtime {onnxruntime.__version__}")
    for name in argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as folder:
            benchmarks[name](pathlib.Path(folder))


if __name__ == "__main__":
    app.run(main)
