"""Writes a graph as an ONNX file, and the files that go beside it."""

import dataclasses
import json
import pathlib
import zipfile
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from jaxdist import __version__
from jaxdist.export.onnx._graph import OPSET, Body, Node, Value
from jaxdist.export.onnx._translate import translate
from jaxdist.program import Program, Variable

NOTES = "jaxdist"  # The key of the model's metadata that holds what ONNX has no field for.
NOTES_VERSION = 1

_IR_VERSION = 9
_MAX_INLINE_BYTES = 2_000_000_000  # A protocol buffer ends at 2 GiB, nodes included.
_MIN_EXTERNAL_BYTES = 1024  # A runtime infers shapes only from constants in the file itself.
_PAGE = 4096  # Arrays that start on a page can be mapped into memory.


def companions(path: pathlib.Path) -> tuple[pathlib.Path, pathlib.Path]:
    """Returns the files for a model's weights, if they are large, and for its first state."""
    return path.with_name(f"{path.name}.data"), path.with_name(f"{path.name}.state.npz")


def _typed(name: str, dtype: np.dtype, shape: Sequence[int | str | None] | None) -> Any:
    sizes = None if shape is None else [None if size == -1 else size for size in shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), sizes)


def _node(node: Node) -> Any:
    attributes = {
        key: _subgraph(key, value) if isinstance(value, Body) else value
        for key, value in node.attributes.items()
    }
    name = f"{node.label} ({node.outputs[0]})"
    return helper.make_node(node.kind, node.inputs, node.outputs, name, **attributes)


def _subgraph(name: str, body: Body) -> Any:
    def typed(values: Sequence[Value]) -> list[Any]:
        return [_typed(value.name, value.dtype, value.shape) for value in values]

    nodes = [_node(node) for node in body.nodes]
    return helper.make_graph(nodes, name, typed(body.inputs), typed(body.outputs))


def _declared(variables: Sequence[Variable]) -> list[Any]:
    return [_typed(variable.name, variable.dtype, variable.dims) for variable in variables]


def _store(graph: Any, arrays: Mapping[str, np.ndarray], data: pathlib.Path) -> None:
    """Adds the arrays to the graph. If they do not fit in it, the larger ones go to `data`."""
    fits = sum(array.nbytes for array in arrays.values()) <= _MAX_INLINE_BYTES
    data.unlink(missing_ok=True)
    for name, array in arrays.items():
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = graph.initializer.add(name=name, data_type=code, dims=array.shape)
        if fits or array.nbytes < _MIN_EXTERNAL_BYTES:
            tensor.raw_data = array.tobytes()
            continue
        with data.open("ab") as file:
            file.write(bytes(-file.tell() % _PAGE))
            place = {"location": data.name, "offset": file.tell(), "length": array.nbytes}
            file.write(np.ascontiguousarray(array).view(np.uint8).data)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))


def _write_state(path: pathlib.Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes an .npz file. `np.savez` would take an array called `file` for its own argument."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)


def write(
    program: Program,
    variables: Mapping[str, Any],
    path: pathlib.Path,
    *,
    state: Collection[str] = (),
    function: str | None = None,
    widen: bool = False,
) -> None:
    """Writes a program with these weights to `path`, and to the `companions` that it needs.

    Args:
        program: The weights that it changes become inputs, and their new values outputs.
        variables: The value of each weight.
        path: The model's file.
        state: More weights to make inputs, since other programs change them.
        function: The program's name in its bundle.
        widen: Whether to store 16-bit weights as float32, which a quantizer needs.

    Raises:
        ValueError: An operation or a dtype has no rule. Then nothing is written.
    """
    found = translate(program, variables, {*state, *program.state}, widen=widen)
    nodes = [_node(node) for node in found.body.nodes]
    model = helper.make_model(
        helper.make_graph(nodes, "main", _declared(found.inputs), _declared(found.outputs)),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="jaxdist",
        producer_version=__version__,
    )
    model.graph.value_info.extend(_declared(found.checked))
    notes = {"version": NOTES_VERSION, "constraints": program.constraints, **found.names}
    notes |= {"new_state": program.state, "function": function, "modules": found.modules}
    notes |= {"domain": dataclasses.asdict(program._domain)}
    helper.set_model_props(model, {NOTES: json.dumps(notes)})
    data, first_state = companions(path)
    _store(model.graph, found.arrays, data)
    if found.state:
        _write_state(first_state, found.state)
    path.write_bytes(model.SerializeToString())
