"""Writes a program and its weights as an ONNX file, and runs such files. Needs the extra [onnx]."""

import importlib.util

if not (importlib.util.find_spec("onnx") and importlib.util.find_spec("onnxruntime")):
    raise ModuleNotFoundError(
        "ONNX files need the packages onnx and onnxruntime. Run: pip install 'jaxdist[onnx]'"
    )

from jaxdist.export.onnx._files import write
from jaxdist.export.onnx._quantizing import quantize
from jaxdist.export.onnx._session import Session

__all__ = ["Session", "quantize", "write"]
