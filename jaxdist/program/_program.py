"""`Program`: a StableHLO module with named weights, inputs and outputs."""

import functools
import os
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jaxdist._compat import export as compat
from jaxdist._compat import mlir_probe
from jaxdist._compat.export import ir
from jaxdist.program import _drawing, _files, branches, bundles, mlir, tracing, trials
from jaxdist.program._graph import Collective, Graph, Op, build_graph
from jaxdist.program._paths import local_path, write_whole
from jaxdist.program._runner import Runner
from jaxdist.program._signature import Signature
from jaxdist.program._spec import Variable
from jaxdist.program._text import counted
from jaxdist.program.bundles import BundleManifest

_NO_GRADIENT = (
    "This program has no gradient. Only a bundle's own program keeps one, since a program file "
    "may have been edited."
)


class Program:
    """A StableHLO program with named weights, inputs and outputs. It holds no weight's value.

    Make one with `Program.trace`, `Program.from_jaxpr` or `load_program`.

    Examples:
        >>> from jaxdist import InputSpec
        >>> weights = {"w": jax.numpy.ones((3, 2))}
        >>> program = Program.trace(lambda v, x: x @ v["w"], InputSpec([4, 3]), variables=weights)
        >>> [(op.type, op.inputs, op.outputs) for op in program.ops]
        [('dot_general', ('x', 'w'), ('output',))]
        >>> program.apply(weights, jax.numpy.ones((4, 3))).shape
        (4, 2)
    """

    def __init__(
        self,
        code: bytes,
        signature: Signature,
        *,
        jaxpr: Any = None,
        manifest: BundleManifest | None = None,
        function: str = bundles.CALL,
    ) -> None:
        self._code, self._signature = code, signature
        self._jaxpr, self._manifest, self._function = jaxpr, manifest, function

    @classmethod
    def trace(
        cls,
        fn: Callable[..., Any],
        *specs: Any,
        variables: Mapping[str, Any] | None = None,
        constraints: Sequence[str] = (),
        platforms: Sequence[str] | None = None,
    ) -> "Program":
        """Traces `fn(*inputs)`, or with `variables`, `fn(variables, *inputs)`.

        Args:
            fn: A function. For an NNX module, use `jaxdist.to_static(model, specs).program`.
            *specs: One for each argument: an `InputSpec`, a `jax.ShapeDtypeStruct`, an example
                array, a pytree of these, or a constant.
            variables: A flat dict from dotted names to arrays or `jax.ShapeDtypeStruct`s. They
                become the program's weights, under these names.
            constraints: Bounds on dynamic sizes, such as `"t <= 64"`.
            platforms: Where the program can run. By default, JAX's default platform.
        """
        parameters = tracing.positional_names(fn)[variables is not None :]
        call = fn if variables is not None else lambda _, *args: fn(*args)
        traced = branches.trace(call, specs, variables or {}, parameters, constraints)
        return cls(*tracing.lower(traced, platforms), jaxpr=traced.jaxpr)

    @classmethod
    def from_jaxpr(cls, jaxpr: Any, *, platforms: Sequence[str] | None = None) -> "Program":
        """Lowers what `jax.make_jaxpr` returned. Its inputs are `input0`, `input1` and so on."""
        specs = tracing.structs_of(jaxpr.in_avals)

        def call(_: Any, *args: Any) -> Any:
            results = jaxpr_as_fun(jaxpr)(*args)
            return results[0] if len(results) == 1 else tuple(results)

        traced = tracing.trace(call, specs, {}, (), scope=tracing.scope_of(specs))
        return cls(*tracing.lower(traced, platforms), jaxpr=jaxpr)

    @property
    def jaxpr(self) -> Any:
        """The jaxpr that was traced, or None for a program that was read from a file."""
        return self._jaxpr

    @property
    def inputs(self) -> tuple[Variable, ...]:
        """What a call gives, in order."""
        return self._signature.inputs

    @property
    def outputs(self) -> tuple[Variable, ...]:
        """What a call returns, in the order of `jax.tree.leaves`, and then the new `state`."""
        return self._signature.outputs

    @property
    def weights(self) -> tuple[Variable, ...]:
        """The persistable variables."""
        return self._signature.weights

    @property
    def state(self) -> dict[str, str]:
        """For each weight that a call changes, the name of the output that is its new value."""
        outputs = self.outputs[self._signature.results :]
        return {name: v.name for name, v in zip(self._signature.state, outputs, strict=True)}

    @property
    def constraints(self) -> tuple[str, ...]:
        """The bounds on the dynamic sizes."""
        return self._signature.constraints

    @property
    def platforms(self) -> tuple[str, ...]:
        """Where it runs. Empty for StableHLO from another tool, which does not say."""
        return self._signature.platforms

    @property
    def num_devices(self) -> int:
        """The number of devices that it runs on."""
        return self._signature.devices

    @property
    def ops(self) -> tuple[Op, ...]:
        """Every operation in order, with calls expanded, as lowered for the first platform."""
        return self._graph.ops

    @property
    def variables(self) -> tuple[Variable, ...]:
        """Every variable: the weights, the inputs, the intermediate values and the outputs."""
        return self._graph.variables

    @property
    def collectives(self) -> tuple[Collective, ...]:
        """One entry for each operand of a collective as lowered, before XLA merges or adds any."""
        return self._graph.collectives

    def apply(self, variables: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the program with these weights, which may be `{}`, on inputs by position or name.

        A program that has `state` returns a pair: its result, and the new state by name.
        """
        runner = self._runner
        outputs = runner.flat(runner.weights(variables), self._signature.bind(args, kwargs))
        if not self._signature.state:
            return runner.nest(outputs)
        state = zip(self._signature.state, outputs[self._signature.results :], strict=True)
        return runner.nest(outputs), dict(state)

    def to_text(self) -> str:
        """Returns the StableHLO text, with the names and signature as a module attribute."""
        return self._signed().operation.get_asm(enable_debug_info=True)

    def to_bytes(self) -> bytes:
        """Returns portable StableHLO bytecode, with the names and signature."""
        return mlir_probe.serialize(self._signed())

    def save(self, path: str | os.PathLike[str], *, text: bool | None = None) -> None:
        """Writes text for `.mlir` and bytecode for `.mlirbc`; `text` decides for other names."""
        path = local_path(path)
        if text is None and path.suffix not in (".mlir", ".mlirbc"):
            raise ValueError(f"Name {path} with .mlir for text or .mlirbc for binary.")
        if path.name in bundles.own_files(path.parent):
            raise ValueError(
                f"{path} belongs to a bundle, whose checksum would no longer hold. Use another "
                "name, and run it with load(bundle, program=FILE) or --program=FILE."
            )
        as_text = path.suffix == ".mlir" if text is None else text
        write_whole(path, self.to_text().encode() if as_text else self.to_bytes())

    def to_dot(self, depth: int | None = None, *, marks: Mapping[str, str] | None = None) -> str:
        """Returns a drawing as Graphviz source.

        Args:
            depth: How many levels of modules to open; `blocks.3` is one level. Beyond the deepest
                module, each operation has a box. By default, the most that stays readable.
            marks: A remark for each weight to show in red.
        """
        if depth is not None and depth < 1:
            raise ValueError(f"depth must be at least 1, not {depth}.")
        return _drawing.to_dot(self._graph, self._signature, depth, marks or {})

    def _repr_svg_(self) -> str | None:
        return _drawing.render(self.to_dot(), "svg").decode() if _drawing.has_graphviz() else None

    def __repr__(self) -> str:
        def names(variables: Sequence[Variable]) -> str:
            shown = [f"{variable.name}: {variable.type}" for variable in variables[:4]]
            return ", ".join(shown + ["..."] * (len(variables) > 4))

        signature = f"({names(self.inputs)}) -> ({names(self.outputs)})"
        return f"<Program {signature}, {counted(len(self.weights), 'weight')}>"

    def _parse(self) -> Any:
        try:
            return compat.parse(self._code)
        except jax.errors.JaxRuntimeError as error:
            source = self._manifest
            if source is None:
                raise
            path = source.directory / bundles.program_file(self._function)
            raise ValueError(
                f"JAX {jax.__version__} cannot read or run {path}, "
                f"which JAX {source.jax_version} wrote ({error}). Install that version, or save "
                "the model again. The bundle's weights and specs can still be read."
            ) from None

    def _signed(self, gradient: bytes = b"") -> Any:
        module = self._parse()
        attributes = module.operation.attributes
        with module.context:
            attributes[mlir.SIGNATURE] = mlir.to_attribute(self._signature.to_json())
            if gradient:
                attributes[mlir.GRADIENT] = ir.StringAttr.get(gradient)
            elif mlir.GRADIENT in attributes:
                del attributes[mlir.GRADIENT]
        return module

    def _specialized(self, shapes: Sequence[Sequence[int]]) -> Any:
        """Returns the module for parameters of these shapes, on this platform or else its first."""
        platforms, here = self.platforms, jax.export.default_export_platform()
        index = platforms.index(here) if here in platforms else 0
        return mlir.specialize(self._code, shapes, index if len(platforms) > 1 else None)

    @functools.cached_property
    def _domain(self) -> trials.Domain:
        return trials.domain(self._graph, self.inputs)

    @functools.cached_property
    def _graph(self) -> Graph:
        return build_graph(self._parse(), self._signature)

    @functools.cached_property
    def _runner(self) -> Runner:
        module = self._parse()
        gradient: bytes | str = _NO_GRADIENT
        if self._manifest is not None:  # Its checksum shows that nobody has edited the program.
            gradient = (
                self._manifest.functions[self._function].no_gradient
                or module.operation.attributes[mlir.GRADIENT].value_bytes
            )
        return Runner(self._code, module, self._signature, gradient)


def bundle_program(manifest: BundleManifest, function: str | None = None) -> Program:
    name = manifest.choose(function)
    code = manifest.verified(bundles.program_file(name)).read_bytes()
    return Program(code, manifest.functions[name].signature, manifest=manifest, function=name)


def is_bundle_path(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is to be opened as a bundle, and not as a program file."""
    path = local_path(path)
    return path.is_dir() or (not path.exists() and bundles.set_aside(path).is_dir())


def load_program(path: str | os.PathLike[str], *, function: str | None = None) -> Program:
    """Opens a bundle, StableHLO text or bytecode, or the bytes of a `jax.export.Exported`.

    The content decides the format, not the suffix. A file is refused if it is damaged, larger
    than 2 GiB, nested more than 100 deep, or more than 2,000,000 operations long.

    Args:
        path: A bundle's folder, or a program file.
        function: Which function to open, of a bundle that has several.

    Raises:
        FileNotFoundError: There is nothing at `path`.
        ValueError: It is not a program that this JAX can read. The message says why.
    """
    if is_bundle_path(path):
        return bundles.opened(path, lambda manifest: bundle_program(manifest, function))
    program = Program(*_files.read(pathlib.Path(path)))
    return as_program(program, function)


Source = Program | str | os.PathLike[str]


def as_program(source: Source, function: str | None = None) -> Program:
    if not isinstance(source, Program):
        return load_program(source, function=function)
    if function not in (None, source._function):
        raise ValueError(
            f"The function {function!r} cannot be chosen from a single program. Give a bundle, "
            "or leave the function out."
        )
    return source
