"""Stores the weights of matrix products as int8, through ONNX Runtime's own quantizer."""

import logging
import pathlib

import onnx

from jaxdist.export.onnx._files import companions


def _count(graph: onnx.GraphProto) -> int:
    inner = (a.g for node in graph.node for a in node.attribute if a.HasField("g"))
    return sum(node.op_type == "MatMulInteger" for node in graph.node) + sum(map(_count, inner))


def _is_no_advice(record: logging.LogRecord) -> bool:
    """The quantizer advises optimizing the graph first, which has been done."""
    return "pre-processing" not in record.getMessage()


def quantize(source: pathlib.Path, path: pathlib.Path) -> int:
    """Writes the quantized model to `path`, and returns how many products are in int8.

    Activations are quantized in each call, so no data is needed. Convolutions stay as they are,
    since ONNX Runtime runs them more slowly when they are quantized in this way.
    """
    from onnxruntime import quantization  # It is slow to import.

    logging.root.addFilter(_is_no_advice)
    try:
        quantization.quantize_dynamic(
            source,
            path,
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            reduce_range=True,  # With all 8 bits, sums saturate on x86 processors without VNNI.
            use_external_data_format=companions(source)[0].exists(),
            extra_options={"EnableSubgraph": True, "DefaultTensorType": onnx.TensorProto.FLOAT},
        )
    finally:
        logging.root.removeFilter(_is_no_advice)
    if (state := companions(source)[1]).exists():
        state.replace(companions(path)[1])
    return _count(onnx.load(path, format="protobuf", load_external_data=False).graph)
