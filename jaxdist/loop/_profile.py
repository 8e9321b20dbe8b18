"""Records a trace of some steps, for XProf, TensorBoard or Perfetto."""

import contextlib
import pathlib
from collections.abc import Callable
from typing import Any, Self

import jax

from jaxdist import cluster
from jaxdist.states import TrainState


class Profiler:
    """Traces the steps that begin at a `state.step` in `steps`, and marks each with that number."""

    def __init__(self, steps: range | None, folder: pathlib.Path | None) -> None:
        self._steps = steps if steps and jax.process_index() == 0 else range(0)
        self._folder = folder
        self._trace = contextlib.ExitStack()
        self._is_tracing = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with cluster.busy("writing a profile"):
            self._trace.close()

    def step(self, take: Callable[..., Any], state: TrainState, batch: Any) -> Any:
        """Returns `take(state, batch)`."""
        number = state.step
        if number not in self._steps:
            return take(state, batch)
        if not self._is_tracing:
            jax.block_until_ready(state)  # Earlier steps stay out of the trace.
            self._trace.enter_context(jax.profiler.trace(str(self._folder)))
            self._is_tracing = True
        with jax.profiler.StepTraceAnnotation("train", step_num=number):
            result = take(state, batch)
        if number == self._steps[-1]:
            jax.block_until_ready(result[0])
            self.__exit__()
        return result
