"""`save`: writes a model as a bundle."""

import os
from collections.abc import Sequence
from typing import Any

from jaxdist._compat import mlir_probe
from jaxdist.export import _folder, _prune, _static, _weights
from jaxdist.program import Program, bundles, call_target, mlir, tracing


def _gradient(traced: tracing.Traced, platforms: Sequence[str]) -> tuple[bytes, str]:
    """Returns the gradient's bytecode, or else the reason why there is none."""
    try:
        return tracing.lower_gradient(traced, platforms), ""
    except Exception as error:  # A model's own derivative rules can raise anything.
        reason = str(error).strip().split("\n")[0]  # Later lines may hold source paths.
        return b"", f"This model was saved without a gradient, as JAX could not make one: {reason}"


def save(
    model: Any,
    path: str | os.PathLike[str],
    input_spec: Sequence[Any] | None = None,
    *,
    output_spec: Sequence[int | str] | None = None,
    input_names_after_prune: Sequence[str] | None = None,
    variables: Any = None,
    constraints: Sequence[str] = (),
    platforms: Sequence[str] = ("cpu", "cuda", "tpu"),
) -> None:
    """Writes a model as a bundle: a folder that `load` runs without the model's source.

    An NNX module is traced in eval mode, and is not changed. An older bundle is replaced in one
    step. In a job of several processes, one of them calls this.

    Args:
        model: An NNX module or one of its methods, a function, the result of `to_static` or
            `load`, or with `variables`, a linen module or any `fn(variables, *inputs)`. Arrays
            that a function only closes over become constants of the program, not weights.
        path: The folder to write. Its parents are made.
        input_spec: As for `to_static`. If the model has a spec already, this must be the same, or
            the same with entries left out, which drops those inputs.
        output_spec: The outputs to keep, by name or by position among the flat outputs. What only
            the others need is removed: operations, weights and inputs. One output is returned bare.
        input_names_after_prune: The inputs to keep. By default, those that the outputs need.
        variables: The weights that `model` takes as its first argument.
        constraints: Bounds on dynamic sizes, such as `"t <= 64"`. Each call checks them.
        platforms: Where the bundle can run, from "cpu", "cuda", "rocm" and "tpu".

    Raises:
        FileExistsError: `path` holds something other than a bundle.
        ValueError: The spec is missing or does not fit, or a dropped input is needed.

    Examples:
        >>> import tempfile
        >>> import numpy as np
        >>> from jaxdist import InputSpec, load
        >>> def scale(weights, x):
        ...     return weights["w"] * x
        >>> with tempfile.TemporaryDirectory() as path:
        ...     save(scale, path, [InputSpec([None])], variables={"w": np.float32(2)})
        ...     load(path)([1, 2, 3]).tolist()
        [2.0, 4.0, 6.0]
    """
    folder = _folder.destination(path)
    static = _static.as_static(model, variables)
    spec, offered = _static.checked_spec(input_spec), None
    if spec is not None and static.input_spec is not None:
        spec, offered = _prune.reconcile(static.input_spec, spec)
    traced, arrays = _static.respecified(static, spec, constraints)._trace(eval_mode=True)
    if any(choice is not None for choice in (output_spec, input_names_after_prune, offered)):
        traced = _prune.prune(traced, output_spec, input_names_after_prune, offered)

    code, signature = tracing.lower(traced, platforms, one_device=True)
    gradient, no_gradient = _gradient(traced, platforms)
    module = Program(code, signature)._signed(gradient)
    custom_calls = sorted(set(map(call_target, mlir.walk(module.operation))) - {""})
    with _folder.replacing(folder) as staging:
        (staging / bundles.PROGRAM).write_bytes(mlir_probe.serialize(module))
        _weights.write(staging / bundles.WEIGHTS, signature.weights, arrays)
        bundles.write(staging, signature, no_gradient, custom_calls)
