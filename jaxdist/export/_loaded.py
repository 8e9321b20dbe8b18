"""A bundle's functions as things to call, over one copy of the weights and the state."""

import functools
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax

from jaxdist._compat import export as compat
from jaxdist.export._variables import Variables
from jaxdist.program import InputSpec, Program, bundles, mlir, precision, trees


class _Store:
    """The arrays as they were saved, and the state as calls have left it."""

    def __init__(self, saved: Variables, programs: Collection[Program]) -> None:
        self.saved, self.lock = saved, threading.Lock()
        self._stateful = {v.name: v for p in programs for v in p.weights if v.name in p.state}
        self.state = self.copies(saved)

    def copies(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the state in `arrays` in new memory, since a call overwrites what it is given."""
        with precision(list(self._stateful.values()))(), jax.ensure_compile_time_eval():
            return {name: arrays[name].copy() for name in self._stateful}


class LoadedFunction:
    """One function of a loaded model, such as `loaded.decode`.

    A call takes the inputs by position or by name, and compiles once for each set of shapes.
    Unless it uses state, it works inside `jax.jit`, and can be differentiated once.
    """

    def __init__(self, program: Program, store: _Store, donate: Collection[str]) -> None:
        self._program, self._signature, self._store = program, program._signature, store
        self._donated = donated_inputs(program, donate)
        names = [weight.name for weight in program.weights]
        self._weights = [
            None if name in store.state else mlir.to_physical(store.saved[name]) for name in names
        ]
        # State that only the model's other functions change.
        self._read = {i: n for i, n in enumerate(names) if n in store.state.keys() - program.state}

    @property
    def program(self) -> Program:
        """The program that a call runs."""
        return self._program

    @property
    def input_spec(self) -> list[Any]:
        """An entry for each argument of a call: an `InputSpec`, or a list or dict of them."""
        specs = [InputSpec.from_tensor(variable) for variable in self._program.inputs]
        return [trees.builder(layout)(specs) for _, layout in self._signature.arguments]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs)

    @functools.cached_property
    def _call(self) -> Callable[..., Any]:
        """Made at the first call, so that a program that this JAX cannot run still loads."""
        runner = self._program._runner
        if self._signature.state or self._read:
            return functools.partial(self._with_state, runner.in_place(self._donated))
        return runner.bound(self._weights, self._donated)

    def _with_state(self, in_place: Callable[..., list[Any]], args: Any, kwargs: Any) -> Any:
        store, names = self._store, self._signature.state
        inputs = self._signature.bind(args, kwargs)
        if not compat.runs_eagerly():
            raise TypeError(
                "This function uses state, which a call inside jit, grad or vmap would leave "
                "behind. Pass the state along yourself, with .apply(variables, ...)."
            )
        with store.lock:
            weights = self._weights.copy()
            for i, name in self._read.items():
                weights[i] = store.state[name]
            outputs = in_place((weights, [store.state[name] for name in names]), inputs)
            store.state.update(zip(names, outputs[self._signature.results :], strict=True))
        return self._program._runner.nest(outputs)

    def apply(self, variables: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs the function with other weights. To fine-tune, differentiate this in `variables`.

        Only parameters get a gradient. Nothing is changed or donated, so a function that changes
        state returns a pair: its result, and the variables for the next call.
        """
        names = [weight.name for weight in self._program.weights]
        weights = dict(zip(names, self._program._runner.weights(variables), strict=True))
        known = variables if isinstance(variables, Variables) else self._store.saved
        for name in weights.keys() - known._parameter_names:
            if isinstance(weights[name], jax.core.Tracer):
                weights[name] = jax.lax.stop_gradient(weights[name])
        result = self._program.apply(weights, *args, **kwargs)
        if not self._signature.state:
            return result
        given = {name: variables[name] for name in known if name in variables}
        return result[0], known | given | result[1]

    def __repr__(self) -> str:
        return repr(self._program).replace("Program", "LoadedFunction", 1)


def donated_inputs(program: Program, names: Collection[str]) -> list[int]:
    """Returns the positions of the inputs that have one of the names, or whose argument has."""
    inputs = {i for i, variable in enumerate(program.inputs) if variable.name in names}
    positions = range(len(program.inputs))
    for name, layout in program._signature.arguments:
        if name in names:
            inputs.update(jax.tree.leaves(trees.builder(layout)(positions)))
    return sorted(inputs)


class LoadedModel:
    """A bundle's functions and weights. `load` makes one.

    Each function that was saved with `functions=` is an attribute: a `LoadedFunction`. A call,
    `apply`, `program` and `input_spec` are those of the only function, or else of `__call__`.
    """

    def __init__(
        self, programs: Mapping[str, Program], variables: Variables, donate: Collection[str] = ()
    ) -> None:
        self._store = _Store(variables, programs.values())
        self._functions = {
            name: LoadedFunction(program, self._store, donate) for name, program in programs.items()
        }
        vars(self).update((n, f) for n, f in self._functions.items() if not n.startswith("_"))
        only = next(iter(programs)) if len(programs) == 1 else bundles.CALL
        self._default = self._functions.get(only)

    @property
    def functions(self) -> dict[str, LoadedFunction]:
        """The functions by name. A model that was saved without `functions=` has `__call__`."""
        return dict(self._functions)

    def function(self, name: str | None = None) -> LoadedFunction:
        """Returns the function of this name, or the one that a plain call runs."""
        found = self._default if name is None else self._functions.get(name)
        if found is None:
            problem = "has several functions" if name is None else f"has no function {name!r}"
            first = next(iter(self._functions))
            raise ValueError(
                f"The model {problem}. Choose one of {list(self._functions)}, as in loaded.{first}."
            )
        return found

    def __getattr__(self, name: str) -> LoadedFunction:
        functions = vars(self).get("_functions", {})
        raise AttributeError(f"The model has no {name!r}. Its functions are {list(functions)}.")

    @property
    def program(self) -> Program:
        """The program that a call runs."""
        return self.function().program

    @property
    def variables(self) -> Variables:
        """A new dict from each weight's name to its array, with the state as it is now."""
        with self._store.lock:
            return self._store.saved | self._store.copies(self._store.state)

    @property
    def input_spec(self) -> list[Any]:
        """An entry for each argument of a call: an `InputSpec`, or a list or dict of them."""
        return self.function().input_spec

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._default or self.function())(*args, **kwargs)

    def apply(self, variables: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs the model with other weights, as `LoadedFunction.apply` does."""
        return self.function().apply(variables, *args, **kwargs)

    def reset(self) -> None:
        """Sets the state back to what was saved."""
        with self._store.lock:
            self._store.state = self._store.copies(self._store.saved)

    def eval(self) -> "LoadedModel":
        """Returns this model, which was saved in eval mode."""
        return self

    def __repr__(self) -> str:
        if list(self._functions) == [bundles.CALL]:
            return repr(self.program).replace("Program", "LoadedModel", 1)
        return f"<LoadedModel with the functions {', '.join(self._functions)}>"
