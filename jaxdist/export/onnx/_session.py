"""Opens an ONNX file from any tool, and runs it with ONNX Runtime on the CPU."""

import functools
import json
import pathlib
import re
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from jaxdist.export.onnx._files import NOTES, NOTES_VERSION, companions
from jaxdist.program import InputSpec, Variable, input_variables
from jaxdist.program.boundaries import Boundary, Crossing
from jaxdist.program.trials import Domain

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
        "modules": [],
        "domain": None,
    }
    notes = defaults | json.loads(text)
    if notes["version"] > NOTES_VERSION:
        raise ValueError(f"{path} was written by a newer jaxdist. Upgrade jaxdist to read it.")
    # A tool that optimises or quantizes the file keeps the notes, but not all of the weights.
    notes["weights"] = {k: v for k, v in notes["weights"].items() if v in defaults["weights"]}
    return notes


def _tables(graph: Any) -> dict[str, int]:
    """Returns the length of the table that each value indexes, in a file from another tool."""
    shapes, lengths = {tensor.name: tensor.dims for tensor in graph.initializer}, {}
    for node in reversed(graph.node):
        if node.op_type == "Gather" and node.input[0] in shapes:
            axis = next((item.i for item in node.attribute if item.name == "axis"), 0)
            lengths[node.input[1]] = shapes[node.input[0]][axis]
        elif node.op_type in ("Cast", "Reshape", "Unsqueeze") and node.output[0] in lengths:
            lengths[node.input[0]] = lengths[node.output[0]]
    return lengths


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
        domain: The inputs that suit it.
        is_foreign: Whether that is a guess, and it may fail on integers other than 0 and 1.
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
        self.is_foreign = self._notes["domain"] is None
        self.domain = Domain(**self._notes["domain"] or {"tables": _tables(self._model.graph)})

    @property
    def dtypes(self) -> set[np.dtype]:
        """Those of the inputs, the weights, the constants and the casts."""
        codes = {tensor.data_type for tensor in self._model.graph.initializer}
        casts = (node for node in self._model.graph.node if node.op_type == "Cast")
        codes |= {item.i for node in casts for item in node.attribute if item.name == "to"}
        return {*map(onnx.helper.tensor_dtype_to_np_dtype, codes), *(v.dtype for v in self.inputs)}

    @property
    def output_names(self) -> list[str]:
        return list(self._notes["outputs"])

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
        outputs = self._notes["outputs"]
        results = self._run(lambda: self._runtime, list(outputs.values()), feeds, state)
        return dict(zip(outputs, results, strict=True))

    def boundaries(
        self, feeds: Mapping[str, Any], state: Mapping[str, Any]
    ) -> dict[Crossing, Boundary]:
        """Returns what goes into and out of each module, where the graph still computes that."""
        made = {name for node in self._model.graph.node for name in node.output}
        rows = [row for row in self._notes["modules"] if all(name in made for name, _ in row[-1])]
        names = list({name: None for row in rows for name, _ in row[-1]})
        if not names:
            return {}
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        for name in sorted(set(names) - {value.name for value in model.graph.output}):
            model.graph.output.add(name=name)
        results = self._run(lambda: self._start(model.SerializeToString()), names, feeds, state)
        found = dict(zip(names, results, strict=True))
        return {
            Crossing(*key): Boundary(
                [found[n].transpose(o) if o else found[n] for n, o in views], maker
            )
            for *key, maker, views in rows
        }

    def _run(
        self,
        runtime: Callable[[], Any],
        names: list[str],
        feeds: Mapping[str, Any],
        state: Mapping[str, Any],
    ) -> list[np.ndarray]:
        given = {
            in_graph: state[name] if name in state else self._first_state[name]
            for name, in_graph in self._notes["state"].items()
        }
        try:
            return list(map(np.asarray, runtime().run(names, {**feeds, **given})))
        except Exception as error:  # ONNX Runtime's errors have no other base class in common.
            raise ValueError(f"ONNX Runtime cannot run {self._path.name}: {error}") from None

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
        return self._start(self._path)

    def _start(self, model: pathlib.Path | bytes) -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if isinstance(model, bytes):
            folder = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(folder, str(self._path.parent))
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
