"""Recognizes the files that are mistaken for a program or a bundle, to say what they are."""

import os
import pathlib
import re

_ONNX = rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]"
_FROM_JAX = "Export the model from JAX with jaxdist.save"
_TO_STABLEHLO = "Give its StableHLO, as jax.jit(f).lower(...).as_text() prints it by default"

# What a file starts with, what it then is, and what to do.
_STARTS = (
    (_ONNX, "an ONNX model", "Only `run` and `compare --run` take one. Give its bundle"),
    (rb"(\xef\xbb\xbf)?\s*HloModule\b", "HLO text", _TO_STABLEHLO),
    (rb"\x0a[^\x00].{1,127}?\x12.{1,128}?\x1a", "a serialized HLO module", _TO_STABLEHLO),
    (rb"GGUF", "a GGUF file of weights, often quantized", _FROM_JAX),
    (rb".{4}TFL3", "a TensorFlow Lite model", _FROM_JAX),
    (rb".{4}\x00{4}\{[\s\"]", "a safetensors file of weights", "Give the bundle's folder"),
    (rb"\x93NUMPY", "a NumPy array", _FROM_JAX),
    (rb"PK\x03\x04", "a zip archive, such as .npz, .pt or .keras", _FROM_JAX),
    (rb"\x89HDF", "an HDF5 file", _FROM_JAX),
)

QUANTIZED = (
    "it is quantized StableHLO, whose !quant types JAX cannot run. Give the program from before "
    "it was quantized"
)


def is_onnx(source: object) -> bool:
    """Whether this is the path of a file that starts as an ONNX model does."""
    if not (isinstance(source, str | os.PathLike) and os.path.isfile(source)):
        return False
    with open(source, "rb") as file:
        return re.match(_ONNX, file.read(3)) is not None


def foreign(path: pathlib.Path) -> str | None:
    """Says what format a file has and what to do, if it is one that jaxdist does not read."""
    with path.open("rb") as file:
        start = file.read(512)
    for pattern, kind, fix in _STARTS:
        if re.match(pattern, start, re.DOTALL):
            return f"it is {kind}. {fix}"
    return None
