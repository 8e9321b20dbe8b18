"""`save`: writes a model as a bundle."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxdist import _names
from jaxdist._compat import mlir_probe
from jaxdist.export import _folder, _functions, _prune, _state, _static, _weights
from jaxdist.export._variables import Variables
from jaxdist.program import Program, bundles, call_target, mlir, symbols, tracing


@dataclasses.dataclass(frozen=True)
class _Draft:
    """A function as traced whole, and what is to be kept of it."""

    traced: tracing.Traced
    results: list[int]
    prunes_inputs: bool
    input_names: Any
    offered: list[int] | None

    def pruned(self, state: Collection[str]) -> tracing.Traced:
        traced, outputs = self.traced, [*self.results, *self.traced.state_outputs(state)]
        inputs = list(range(len(traced.signature.inputs)))
        if self.prunes_inputs:
            inputs = _prune.kept_inputs(traced, outputs, self.input_names, self.offered)
        return _prune.prune(traced, inputs, self.results, state)


def _for_each(option: Any, names: Collection[str], label: str) -> Mapping[str, Any]:
    """Returns a pruning option by function."""
    if option is None or (len(names) == 1 and not isinstance(option, Mapping)):
        return dict.fromkeys(names, option)
    if not (isinstance(option, Mapping) and option.keys() <= set(names)):
        raise ValueError(f"{label} must be a dict with some of the keys {list(names)}.")
    return {name: option.get(name) for name in names}


def _share_out(
    constraints: Sequence[str], statics: Mapping[str, _static.StaticFunction]
) -> dict[str, _static.StaticFunction]:
    """Gives each function the constraints on sizes that it has."""
    if len(statics) == 1 or isinstance(constraints, str):
        return {name: _static.respecified(s, None, constraints) for name, s in statics.items()}
    sizes = {
        name: set(symbols(size for variable in static._described()[1] for size in variable.dims))
        for name, static in statics.items()
    }
    own = {n: [c for c in constraints if sizes[n].issuperset(symbols([c]))] for n in statics}
    for constraint in constraints:
        if not any(constraint in each for each in own.values()):
            known = {name: sorted(each) for name, each in sizes.items()}
            raise ValueError(
                f"No function has the sizes of the constraint {constraint!r}: theirs are {known}."
            )
    return {name: _static.respecified(s, None, own[name]) for name, s in statics.items()}


def _drafts(
    functions: Mapping[str, tuple[_static.StaticFunction, Any]],
    constraints: Sequence[str],
    output_spec: Any,
    input_names: Any,
) -> dict[str, _Draft]:
    outputs = _for_each(output_spec, functions, "output_spec")
    inputs = _for_each(input_names, functions, "input_names_after_prune")
    statics, offered = {}, dict.fromkeys(functions)
    for name, (static, given) in functions.items():
        spec = _static.checked_spec(given)
        if spec is not None and static.input_spec is not None:
            spec, offered[name] = _prune.reconcile(static.input_spec, spec)
        statics[name] = _static.respecified(static, spec, ())
    drafts = {}
    for name, static in _share_out(constraints, statics).items():
        kept = functools.partial(_prune.output_positions, outputs[name], option="output_spec")
        try:
            traced = static._trace(saving=True, kept=None if outputs[name] is None else kept)
        except Exception as error:
            if name != bundles.CALL:
                error.add_note(f"This came of tracing the function {name!r} for jaxdist.save.")
            raise
        results = kept(traced.signature.outputs[: traced.signature.results])
        prunes = any(choice[name] is not None for choice in (outputs, inputs, offered))
        drafts[name] = _Draft(traced, results, prunes, inputs[name], offered[name])
    return drafts


def _gradient(traced: tracing.Traced, platforms: Sequence[str]) -> tuple[bytes, str]:
    """Returns the gradient's bytecode, or else the reason why there is none."""
    try:
        return tracing.lower_gradient(traced, platforms), ""
    except Exception as error:  # A model's own derivative rules can raise anything.
        reason = str(error).strip().split("\n")[0]  # Later lines may hold source paths.
        return b"", f"This model was saved without a gradient, as JAX could not make one: {reason}"


def _lower(
    traced: tracing.Traced, platforms: Sequence[str] | None
) -> tuple[bytes, bundles.Function]:
    """Returns a function's program file, and its entry in the manifest."""
    if platforms is None:
        with contextlib.suppress(ValueError):  # Fewer of ROCm's kernels are stable than of CUDA's.
            return _lower(traced, tracing.PLATFORMS)
        platforms = [platform for platform in tracing.PLATFORMS if platform != "rocm"]
    code, signature = tracing.lower(traced, platforms, one_device=True)
    gradient, no_gradient = _gradient(traced, platforms)
    module = Program(code, signature)._signed(gradient)
    custom_calls = tuple(sorted(set(map(call_target, mlir.walk(module.operation))) - {""}))
    return mlir_probe.serialize(module), bundles.Function(signature, no_gradient, custom_calls)


def save(
    model: Any,
    path: str | os.PathLike[str],
    input_spec: Sequence[Any] | None = None,
    *,
    functions: Mapping[str, Any] | None = None,
    state: Any = None,
    output_spec: Sequence[int | str] | Mapping[str, Any] | None = None,
    input_names_after_prune: Sequence[str] | Mapping[str, Any] | None = None,
    variables: Any = None,
    constraints: Sequence[str] = (),
    platforms: Sequence[str] | None = None,
) -> None:
    """Writes a model as a bundle: a folder that `load` runs without the model's source.

    An NNX module is traced in eval mode, and is not changed. Only the arrays that a call reads
    are stored, and they pass through the host's memory one at a time. An older bundle is replaced
    in one step. In a job of several processes, one of them calls this.

    Args:
        model: An NNX module, a Keras model or one of their methods, a function, the result of
            `to_static` or `load`, or with `variables`, a linen module or any
            `fn(variables, *inputs)`. Arrays that a function only closes over become constants of
            the program, not weights.
        path: The local folder to write. Its parents are made.
        input_spec: As for `to_static`. If the model has a spec already, this must be the same, or
            the same with entries left out, which drops those inputs.
        functions: Several functions over one copy of the weights: the spec of each method by its
            name, or `name: (fn, spec)`, where `fn` takes the model, or `variables`, first.
        state: The arrays that a call changes and the next one reads: an NNX filter such as
            `nnx.Cache`, a linen collection, a dotted name, or a list of these.
        output_spec: The outputs to keep, by name or by position among the flat outputs. What only
            the others need is removed: operations, weights and inputs. One output is returned bare.
        input_names_after_prune: The inputs to keep. By default, those that the outputs need.
            For several `functions`, this and `output_spec` are dicts by function.
        variables: The weights that `model` takes as its first argument.
        constraints: Bounds on dynamic sizes, such as `"t <= 64"`. Each call checks them.
        platforms: Where the bundle can run, from "cpu", "cuda", "rocm" and "tpu". By default
            all, but for "rocm" if JAX cannot store one of the model's operations for it.

    Raises:
        FileExistsError: `path` holds something other than a bundle.
        ValueError: The spec is missing or does not fit, a dropped input is needed, a call
            changes an array that later calls read and `state` does not carry, a weight is split
            over several processes, or one of the `platforms` lacks an operation.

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
    resolved, inherited = _functions.resolve(model, input_spec, functions, variables, state)
    holder = next(iter(resolved.values()))[0]._parts()[1]
    skeleton, arrays = _names.split(holder)
    _weights.require_local(arrays)
    chosen = _state.selected(holder, state) | inherited

    drafts = _drafts(resolved, constraints, output_spec, input_names_after_prune)
    traces = [(draft.traced, draft.results) for draft in drafts.values()]
    carried = _state.carried(traces, chosen, skeleton.streams)
    lowered = {name: _lower(draft.pruned(carried), platforms) for name, draft in drafts.items()}

    entries = {name: entry for name, (_, entry) in lowered.items()}
    weights = {v.name: v for entry in entries.values() for v in entry.signature.weights}
    parameters = holder.parameter_names if isinstance(holder, Variables) else skeleton.params
    with _folder.new_bundle(folder) as staging:
        for name, (code, _) in lowered.items():
            (staging / bundles.program_file(name)).write_bytes(code)
        _weights.write(staging / bundles.WEIGHTS, list(weights.values()), arrays)
        bundles.write(staging, entries, (parameters & weights.keys()) - carried)
