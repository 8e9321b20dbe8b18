"""Opens an ONNX file from any tool, and runs it with ONNX Runtime on the CPU."""

import functools
import json
import pathlib
import re
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from jaxdist.export.onnx._files import NOTES, NOTES_VERSION, companions
from jaxdist.program import InputSpec, Variable, input_variables

_FATAL_ONLY = 4  # ONNX Runtime logs each error that it then raises.


def _read(path: pathlib.Path) -> Any:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = None
    if model is None or not model.graph.output:
        raise ValueError(f"{path} is not an ONNX model, or is truncated. Convert or copy it again.")
    return model


def _notes(path: pathlib.Path, model: Any) -> dict[str, Any]:
    """Returns what jaxdist noted in the file, or the same for a file from another tool."""
    text = next((item.value for item in model.metadata_props if item.key == NOTES), "{}")
    defaults: dict[str, Any] = {
        "version": NOTES_VERSION,
        "constraints": [],
        "weights": {tensor.name: tensor.name for tensor in model.graph.initializer},
        "outputs": {value.name: value.name for value in model.graph.output},
        "state": {},
        "new_state": {},
        "function": None,
    }
    notes = defaults | json.loads(text)
    if notes["version"] > NOTES_VERSION:
        raise ValueError(f"{path} was written by a newer jaxdist. Upgrade jaxdist to read it.")
    # A tool that optimises or quantizes the file keeps the notes, but not all of the weights.
    notes["weights"] = {k: v for k, v in notes["weights"].items() if v in defaults["weights"]}
    return notes


def _spec(path: pathlib.Path, value: Any) -> InputSpec:
    tensor = value.type.tensor_type
    if tensor.elem_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
        raise ValueError(f"Input {value.name!r} of {path} is not an array of numbers.")
    shape = [
        size.dim_value if size.HasField("dim_value") else _dynamic_size(size.dim_param)
        for size in tensor.shape.dim
    ]
    return InputSpec(shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), value.name)


def _dynamic_size(text: str) -> int | str:
    try:
        return InputSpec([text]).shape[0]
    except ValueError:  # Another tool may give it no name, or any.
        return re.sub(r"\W", "_", f"size_{text}", flags=re.ASCII) if text else -1


class Session:
    """An ONNX file, under the names of the bundle that it was converted from, if any.

    Attributes:
        inputs: What a call is given, besides the state.
        constraints: The bounds on the dynamic sizes.
        new_state: For each weight that a call changes, the output that is its new value.
        function: Which of its bundle's functions it is, if that is known.
    """

    def __init__(self, path: pathlib.Path) -> None:
        self._path, self._model = path, _read(path)
        self._notes = _notes(path, self._model)
        stored = {tensor.name for tensor in self._model.graph.initializer}
        stored.update(self._notes["state"].values())
        given = [value for value in self._model.graph.input if value.name not in stored]
        specs = [_spec(path, value) for value in given]
        self.inputs: list[Variable] = input_variables(specs, [value.name for value in given])
        self.constraints: list[str] = self._notes["constraints"]
        self.new_state: dict[str, str] = self._notes["new_state"]
        self.function: str | None = self._notes["function"]

    @property
    def dtypes(self) -> set[np.dtype]:
        """Those of the inputs, the weights and the constants."""
        codes = {tensor.data_type for tensor in self._model.graph.initializer}
        return {*map(onnx.helper.tensor_dtype_to_np_dtype, codes), *(v.dtype for v in self.inputs)}

    @property
    def weight_names(self) -> list[str]:
        return [*self._notes["weights"], *self._notes["state"]]

    def weight(self, name: str) -> np.ndarray:
        """Reads one weight, or the first value of an array of the state."""
        if name in self._notes["state"]:
            return self._first_state[name]
        tensor = onnx.TensorProto()
        tensor.CopyFrom(self._initializers[self._notes["weights"][name]])  # Reading fills it.
        try:
            return onnx.numpy_helper.to_array(tensor, str(self._path.parent))
        except onnx.checker.ValidationError as error:
            raise ValueError(f"Cannot read {name!r} of {self._path}: {error}") from None

    def run(self, feeds: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Returns the outputs by name. An array that `state` lacks has its first value."""
        given = {
            in_graph: state[name] if name in state else self._first_state[name]
            for name, in_graph in self._notes["state"].items()
        }
        outputs = self._notes["outputs"]
        try:
            results = self._runtime.run(list(outputs.values()), {**feeds, **given})
        except Exception as error:  # ONNX Runtime's errors have no other base class in common.
            raise ValueError(f"ONNX Runtime cannot run {self._path.name}: {error}") from None
        return {name: np.asarray(result) for name, result in zip(outputs, results, strict=True)}

    @functools.cached_property
    def _initializers(self) -> dict[str, Any]:
        return {tensor.name: tensor for tensor in self._model.graph.initializer}

    @functools.cached_property
    def _first_state(self) -> dict[str, np.ndarray]:
        path = companions(self._path)[1]
        try:
            with np.load(path) as file:
                return {name: file[in_graph] for name, in_graph in self._notes["state"].items()}
        except (FileNotFoundError, KeyError, EOFError, zipfile.BadZipFile):
            raise ValueError(
                f"{path} should hold the first state of {self._path.name}, but is missing or "
                "damaged. Copy it along with the model, or convert the bundle again."
            ) from None

    @functools.cached_property
    def _runtime(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return onnxruntime.InferenceSession(self._path, options, ["CPUExecutionProvider"])
