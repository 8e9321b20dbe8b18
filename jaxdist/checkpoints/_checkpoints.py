"""`Checkpoints`: which checkpoint to read, and who waits for the disk."""

import collections
import concurrent.futures
import contextlib
import functools
import logging
import math
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self, TypeVar

import jax

from jaxdist import cluster, states
from jaxdist.checkpoints import (
    _directory,
    _keeping,
    _loading,
    _lock,
    _manifest,
    _model,
    _reading,
    _restoring,
    _settings,
    _writing,
)
from jaxdist.checkpoints._chunks import DamagedError
from jaxdist.checkpoints._directory import Draft, Saved
from jaxdist.checkpoints._manifest import Score
from jaxdist.checkpoints._spares import Lender
from jaxdist.checkpoints._stores import resolve, store_of
from jaxdist.checkpoints._writing import on_first
from jaxdist.states import HostState, TrainState

_T = TypeVar("_T")
Step = int | Literal["best"] | None
_logger = logging.getLogger("jaxdist")

# The states that `restore` returned, by directory and step, whichever object was asked.
_restored: dict[tuple[str, int], weakref.ref[TrainState]] = {}
_pruning = threading.Lock()  # Two objects of one process may save in one directory.


class Checkpoints:
    """Saves and restores training states, whole or not at all, and checked against checksums.

    Inside a `with` block, `save` returns once the state is in host memory, and the files are
    written while training goes on. Outside one, it also waits for the files.

    Every process calls every method. If all see `directory`, each writes and reads its own shards;
    otherwise rank 0 does it for all. A checkpoint restores on any number of devices and processes.

    Args:
        directory: A local path, or a `gs://`, `s3://` or `az://` URL. The first save creates it.
        keep: How many of the newest checkpoints to keep. None keeps all.
        best: The name of a metric, such as `"eval/loss"`. The checkpoint with its best value is
            kept too, and `step="best"` reads it.
        best_mode: Whether the best value is the `"min"` or the `"max"`.
        partial: Whether to restore what fits, after the model or the optimizer has changed:
            weights by name and shape, and their optimizer state wherever it now lies in a chain.
            The rest comes from the state that is passed in, and a warning lists it.

    Examples:
        >>> import jaxdist, numpy as np, optax, tempfile
        >>> trainer = jaxdist.DataParallel(lambda w, x, key: (x - w) ** 2, optax.sgd(0.1))
        >>> with tempfile.TemporaryDirectory() as folder, Checkpoints(folder) as checkpoints:
        ...     state, _ = trainer.step(trainer.init(0.0), np.ones(8))
        ...     checkpoints.save(state)
        ...     checkpoints.resume(trainer.init(0.0)).step
        1
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        keep: int | None = 3,
        *,
        best: str | None = None,
        best_mode: Literal["min", "max"] = "min",
        partial: bool = False,
    ) -> None:
        if keep is not None and keep < 1:
            raise ValueError(f"keep is {keep}. Keep at least 1 checkpoint, or pass None for all.")
        if not isinstance(best, str | None):
            raise TypeError(f"best is {best!r}. Pass the name of a metric, such as 'eval/loss'.")
        if best_mode not in ("min", "max"):
            raise ValueError(f"best_mode is {best_mode!r}. Pass 'min' or 'max'.")
        self.directory = resolve(directory)
        self.keep, self.best, self.best_mode, self.partial = keep, best, best_mode, partial
        self._blocks: list[contextlib.ExitStack] = []  # What each open `with` block holds.
        self._is_held = False
        self._pending: concurrent.futures.Future[None] | None = None
        self._damaged: dict[Saved, str | None] = {}  # With the array at fault.
        self._seen: set[Saved] | None = None  # What process 0 last found in the directory.

    def __repr__(self) -> str:
        best = f", best={self.best!r}, best_mode={self.best_mode!r}" if self.best else ""
        partial = ", partial=True" * self.partial
        return f"Checkpoints({str(self.directory)!r}, keep={self.keep}{best}{partial})"

    def __enter__(self) -> Self:
        self._blocks.append(contextlib.ExitStack())
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._blocks.pop():
            if kind is None:
                self.wait()
            elif kind is not cluster.SecondKeyboardInterrupt:
                try:
                    self.wait()
                except OSError as error:
                    _logger.error("%s", error)

    def wait(self) -> None:
        """Waits until the last `save` is on disk. Raises OSError if it could not be written."""
        if self._pending is not None:
            self._pending.exception()  # If this wait is interrupted, the write is still pending.
            pending, self._pending = self._pending, None
            pending.result()

    def steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, in order. It does not check their bytes."""
        self.wait()
        return on_first("listing checkpoints", self._steps)

    def scores(self) -> dict[int, float]:
        """Returns the value of the metric `best` for each kept step that has one, best first."""
        self.wait()
        pairs = on_first("listing scores", lambda: [(e.step, s.value) for e, s in self._ranking()])
        return {step: dict(reversed(pairs))[step] for step, _ in pairs}

    def save(
        self, state: TrainState, metrics: Mapping[str, Any] | None = None, *, position: Any = None
    ) -> None:
        """Saves `state` as `state.step`, and then removes all but `keep` checkpoints up to it.

        Args:
            state: It may be donated as soon as this returns.
            metrics: If these hold the metric `best`, the checkpoint competes with its value.
            position: This process's place in its data, as a JSON value. `positions` returns it.

        Raises:
            FloatingPointError: If an array that was finite at `init` no longer is.
            BlockingIOError: If another job is saving in the directory.
            ValueError: If the processes have taken their steps on different global batches.
            OSError: If an earlier save, or outside a `with` block this one, could not be written.
        """
        states.live_buffers(state)
        cluster.require_same("the checkpoint to save", states.history(state))
        self.wait()
        states.require_finite(state, f"It is not saved, and {self.directory} is unchanged.")
        score = self._score(metrics)
        facts = {
            "step": state.step,
            "per_replica": sorted(states.per_replica_names(state)),
            "frozen": sorted(states.frozen_names(state)),
            "sizes": states.padded_sizes(state),
            "optimizer": _settings.arithmetic(state._layout),
            "score": score._asdict() if score else None,
        }
        with contextlib.ExitStack() as held:
            draft, earlier = self._begin(state.step, held)
            only_first = not _writing.is_shared(draft)
            parts = states.to_parts(state, only_first=only_first)
            snapshot = _writing.Snapshot(
                parts, states.frozen_names(state), earlier, facts, position
            )
            if only_first:
                _writing.write_gathered(draft, snapshot, state)
            self._pending = done = concurrent.futures.Future[None]()
            job = functools.partial(self._write, draft, [snapshot], held.pop_all(), done)
            threading.Thread(target=job, name="jaxdist_checkpoint", daemon=True).start()
        del parts, snapshot
        if not self._blocks:
            self.wait()

    def restore(self, state: TrainState, step: Step = None, *, donate: bool = False) -> TrainState:
        """Returns the newest intact checkpoint, warning of each damaged one that it skips.

        Args:
            state: A state of the same model, optimizer and strategy, such as `trainer.init` gives.
                It says where the arrays go, and gives the constants of `optax.inject_hyperparams`.
                A warning says if its seed, frozen weights or optimizer are not the checkpoint's.
            step: Restore this step and no other, or the `"best"`.
            donate: Whether to free `state` once the checkpoint has been read, so that the devices
                never hold both. Otherwise it stays usable.

        Raises:
            FileNotFoundError: If there is no checkpoint, or no intact one.
            OSError: If the system fails to read one. That checkpoint is not skipped.
            ValueError: If the checkpoint does not fit `state`. It names the arrays that differ.
        """
        if step is None:
            self.wait()
            _directory.require_newest_on_first(self.directory)
        restored = self._read(state, step).place(replacing=state if donate else None)
        _restored[self._identity(), restored.step] = weakref.ref(restored)
        return restored

    def resume(self, state: TrainState, *, donate: bool = False) -> TrainState:
        """Like `restore`, but returns `state` itself if nothing has been saved yet.

        If there are checkpoints but none is intact, it raises and never starts afresh.
        """
        return self.restore(state, donate=donate) if self._has_any() else state

    def model(self, like: Any = None, step: Step = None) -> Any:
        """Returns the weights alone. It needs no trainer, and leaves the optimizer's state unread.

        Under a local strategy they are the mean of the replicas.

        Args:
            like: The kind of model to return. It may be abstract, as `nnx.eval_shape` gives it.
                Its arrays' shardings are kept, and each process reads only its own shards. It
                may leave out frozen weights.
                Without it, the result is a dict of NumPy arrays under their dotted names.
            step: As for `restore`.
        """
        if like is not None:
            return self._load(
                step, functools.partial(_model.shaped, like, self.partial), _model.lender(like)
            )
        return self._load(step, _model.by_name, Lender(lambda _: True), Lender(lambda _: False))

    def positions(self, step: int) -> list[Any]:
        """Returns the `position` that each process passed to `save`, by `jax.process_index()`."""

        def read() -> list[Any]:
            for entry in self._candidates(step):
                with contextlib.suppress(DamagedError):
                    manifest = _manifest.read(self.directory / entry.name)
                    if entry not in self._damaged:
                        return manifest.contents.get("positions", [])
            return []

        self.wait()
        return on_first("reading the data's position", read)

    def rollback(self, step: int | Literal["best"]) -> None:
        """Sets the checkpoints after `step` aside, so that the next run resumes from that step.

        Nothing is deleted: a folder `30` becomes `30.rolled-back`. Rename it to undo that.

        Raises:
            FileNotFoundError: If `step` has no checkpoint.
            BlockingIOError: If another job is saving in the directory.
        """

        def set_aside() -> None:
            target = self._candidates(step)[0]
            with self._locked():
                for entry in reversed(_directory.entries(self.directory)):
                    if entry > target:
                        _directory.set_aside(self.directory, entry, "rolled-back")

        self.wait()
        on_first("rolling back", set_aside)

    def _identity(self) -> str:
        return store_of(self.directory).identity(self.directory)

    def _was_restored(self, state: TrainState) -> bool:
        """The step is proof enough, and outlives a change of the weights. Any state has step 0."""
        found = _restored.get((self._identity(), state.step))
        return found is not None and (state.step > 0 or found() is state)

    def _steps(self) -> list[int]:
        return sorted({entry.step for entry in _directory.entries(self.directory)})

    def _has_any(self) -> bool:
        self.wait()
        _directory.require_newest_on_first(self.directory)
        if self.steps():
            return True
        if jax.process_index() == 0 and _directory.entries(self.directory, owner="orbax"):
            _logger.warning(
                "%s holds checkpoints of another program. They are neither resumed nor removed.",
                self.directory,
            )
        return False

    def _score(self, metrics: Mapping[str, Any] | None) -> Score | None:
        if self.best is None or self.best not in (metrics := metrics or {}):
            return None
        value = float(metrics[self.best])
        return Score(self.best, self.best_mode, value) if math.isfinite(value) else None

    def _ranking(self) -> list[tuple[Saved, Score]]:
        """Without `best`, it ranks by the metric of the newest checkpoint that has one."""
        if not (scored := _keeping.scores(self.directory)):
            return []
        criterion = (self.best, self.best_mode) if self.best else scored[max(scored)][:2]
        return [(entry, scored[entry]) for entry in _keeping.ranking(scored, *criterion)]

    def _candidates(self, step: Step) -> list[Saved]:
        """Returns the checkpoints that can serve as `step`, in the order to try them."""
        entries = _directory.entries(self.directory)
        self._seen = set(entries)
        if not entries:
            raise FileNotFoundError(f"{self.directory} has no checkpoint.")
        if step == "best":
            found = [entry for entry, _ in self._ranking()]
            lack = "with a score. Pass best= to Checkpoints, and that metric to `save`"
        else:
            found = [entry for entry in reversed(entries) if step in (None, entry.step)]
            lack = f"of step {step!r}. It has steps {self._steps()}"
        if not found:
            raise FileNotFoundError(f"{self.directory} has no checkpoint {lack}.")
        return found

    def _read(self, state: TrainState, step: Step) -> HostState:
        if not isinstance(state, TrainState):
            raise TypeError(
                f"Expected a TrainState, not a {type(state).__name__}. Pass `trainer.init(model)`, "
                "or call `model` for the weights alone."
            )
        build = functools.partial(_restoring.state_like, state, self.partial)
        restored = self._load(step, build, _restoring.lender(state))
        everyone = cluster.gather("what differs from the checkpoint", restored.differences)
        for note in restored.notes + _settings.of_values(dict(collections.ChainMap(*everyone))):
            _loading.warn(note)
        return restored.state

    def _load(
        self, step: Step, build: Callable[[_reading.StoredArrays], _T], *lenders: Lender
    ) -> _T:
        self.wait()
        candidates = functools.partial(self._candidates, step)
        advice = "To start afresh, move them away." if step is None else "Restore another step."
        return _loading.first_intact(
            self.directory, candidates, build, lenders, self._damaged, advice
        )

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        return _lock.held(
            self.directory, self, lambda: _directory.remove_unfinished(self.directory)
        )

    def _begin(self, step: int, held: contextlib.ExitStack) -> tuple[Draft, Saved | None]:
        """Takes the directory, until `held` and any `with` block end, and starts a checkpoint.

        Returns:
            The draft, and the newest checkpoint so far.
        """

        def begin() -> tuple[Any, ...]:
            self._refuse_new_strangers()
            held.enter_context(self._locked())
            if self._blocks and not self._is_held:
                self._blocks[-1].enter_context(self._locked())
                self._blocks[-1].callback(setattr, self, "_is_held", False)
                self._is_held = True
            for entry, array in self._damaged.items():
                folder = self.directory / entry.name
                if folder.exists() and (problem := _reading.find_damage(folder, array)):
                    _keeping.set_aside_damaged(self.directory, entry, problem)
            self._seen = set(_directory.entries(self.directory))
            return *Draft.begin(self.directory, step)[1:], max(self._seen, default=None)

        entry, *place, earlier = on_first("preparing a checkpoint", begin)
        self._damaged.clear()
        return Draft(self.directory, Saved(*entry), *place), Saved(*earlier) if earlier else None

    def _refuse_new_strangers(self) -> None:
        """Finds a second job where no lock did: between saves, or on a store without locks."""
        if self._seen is not None:
            for entry in set(_directory.entries(self.directory)) - self._seen:
                with contextlib.suppress(DamagedError):
                    manifest = _manifest.read(self.directory / entry.name)
                    if manifest.contents.get("job") != _writing.this_job():
                        raise _lock.in_use(self.directory)

    def _write(
        self,
        draft: Draft,
        snapshot: list[_writing.Snapshot],  # Taken out, to be freed before `done` is.
        held: contextlib.ExitStack,
        done: concurrent.futures.Future[None],
    ) -> None:
        def prune() -> None:
            with _pruning:
                _keeping.prune(self.directory, draft.entry, self.keep)

        try:
            with held:
                _writing.write(draft, snapshot.pop(), then=prune)
        except Exception as error:
            done.set_exception(error)
        else:
            done.set_result(None)
