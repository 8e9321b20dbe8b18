"""A data loader's state as JSON. Unlike a pickle, reading it from a checkpoint runs no code."""

import base64
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np


def encode(value: Any) -> Any:
    """Returns a JSON value that shares nothing with `value`. Raises TypeError if there is none."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: [value.dtype.str, value.shape, encode(value.tobytes())]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    if type(value) is tuple:
        return {"tuple": [encode(item) for item in value]}
    if isinstance(value, Mapping):
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return {"tensor": encode(value.numpy())}
    raise TypeError(f"it holds a {type(value).__name__}")


def decode(stored: Any) -> Any:
    """Undoes `encode`."""
    match stored:
        case list():
            return [decode(item) for item in stored]
        case {"tuple": items}:
            return tuple(decode(items))
        case {"dict": pairs}:
            return dict(decode(pairs))
        case {"bytes": text}:
            return base64.b64decode(text)
        case {"array": [dtype, shape, data]}:
            return np.frombuffer(decode(data), dtype).reshape(shape).copy()
        case {"scalar": fields}:
            return decode({"array": fields})[()]
        case {"tensor": array}:
            import torch

            return torch.from_numpy(decode(array))
    return stored
