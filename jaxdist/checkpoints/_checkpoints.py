"""A folder of checkpoints: which to keep, which to restore, and who waits for the disk."""

import concurrent.futures
import importlib
import logging
import os
from collections.abc import Collection, Mapping
from typing import Self

import jax
import numpy as np
from etils import epath

from jaxdist import cluster, placement
from jaxdist.checkpoints import _files as files
from jaxdist.steps import TrainState, from_named, per_replica_names, to_named

_logger = logging.getLogger("jaxdist")


class Checkpoints:
    """Saves and restores training states, whole or not at all, and checked against checksums.

    Inside a `with` block, `save` returns once the state is in host memory, and the files are
    written while training goes on. Outside one, it also waits for the files.

    Every process calls every method, but only rank 0 touches `directory`. A checkpoint restores
    on any number of devices and processes.

    Args:
        directory: A local path, or any other that Orbax takes. The first save creates it.
        keep: How many of the newest checkpoints to keep. None keeps all.

    Examples:
        >>> import jaxdist, optax, tempfile
        >>> trainer = jaxdist.DataParallel(lambda w, x, key: (x - w) ** 2, optax.sgd(0.1))
        >>> with tempfile.TemporaryDirectory() as folder, Checkpoints(folder) as checkpoints:
        ...     state, _ = trainer.step(trainer.init(0.0), np.ones(8))
        ...     checkpoints.save(state)
        ...     checkpoints.resume(trainer.init(0.0)).step
        1
    """

    def __init__(self, directory: str | os.PathLike[str], keep: int | None = 3) -> None:
        if keep is not None and keep < 1:
            raise ValueError(f"keep is {keep}. Keep at least 1 checkpoint, or pass None for all.")
        path = os.fspath(directory)
        self.directory = epath.Path(path if "://" in path else os.path.abspath(path))
        self.keep = keep
        self._depth = 0  # Of `with` blocks.
        self._pending: concurrent.futures.Future[None] | None = None
        self._damaged: set[files.Entry] = set()

    def __repr__(self) -> str:
        return f"Checkpoints({str(self.directory)!r}, keep={self.keep})"

    def __enter__(self) -> Self:
        self._depth += 1
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._depth -= 1
        if kind is None:
            self.wait()
            return
        try:
            self._finish_write()  # Without the other ranks, which may never get here.
        except OSError as error:
            _logger.error("%s", error)

    def wait(self) -> None:
        """Waits until the last `save` is on disk. Raises OSError if it could not be written."""
        placement.on_rank_zero("writing a checkpoint", self._finish_write)

    def steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, in order. It does not check their bytes."""
        self.wait()
        return placement.on_rank_zero(
            "listing checkpoints",
            lambda: sorted({entry.step for entry in files.entries(self.directory)}),
        )

    def save(self, state: TrainState) -> None:
        """Saves `state` as `state.step`, and then removes all but `keep` checkpoints up to it.

        Raises:
            OSError: If an earlier save, or outside a `with` block this one, could not be written.
        """
        cluster.require_same("the checkpoint to save", {"step": str(state.step)})
        self.wait()
        placement.on_rank_zero("preparing a checkpoint", self._prepare)
        arrays = placement.collect(to_named(state))
        if jax.process_index() == 0:
            executor = concurrent.futures.ThreadPoolExecutor(1, "jaxdist-checkpoint")
            per_replica = per_replica_names(state)
            self._pending = executor.submit(self._write, state.step, arrays, per_replica)
            executor.shutdown(wait=False)
        if not self._depth:
            self.wait()

    def restore(self, state: TrainState, step: int | None = None) -> TrainState:
        """Returns the newest intact checkpoint, warning of each damaged one that it skips.

        Args:
            state: A state of the same model, optimizer and strategy, such as `trainer.init` gives.
                It says where the arrays go, and stays usable.
            step: Restore this step and no other.

        Raises:
            FileNotFoundError: If there is no checkpoint, or no intact one.
            ValueError: If the checkpoint does not fit `state`. It names the arrays that differ.
        """
        self.wait()
        arrays: dict[str, np.ndarray] = {}
        path = placement.on_rank_zero("reading a checkpoint", lambda: self._read(step, into=arrays))
        everywhere = placement.broadcast(arrays)
        try:
            return from_named(state, everywhere)
        except ValueError as error:
            raise ValueError(f"Cannot restore {path}. {error}") from None

    def resume(self, state: TrainState) -> TrainState:
        """Like `restore`, but returns `state` itself if nothing has been saved yet.

        If there are checkpoints but none is intact, it raises and never starts afresh.
        """
        return self.restore(state) if self.steps() else state

    def _finish_write(self) -> None:
        if self._pending is not None:
            self._pending.exception()  # If this wait is interrupted, the write is still pending.
            pending, self._pending = self._pending, None
            pending.result()

    def _prepare(self) -> None:
        importlib.import_module("orbax.checkpoint")  # Imports on two threads can deadlock.
        self.directory.mkdir(parents=True, exist_ok=True)

    def _write(
        self, step: int, arrays: Mapping[str, np.ndarray], per_replica: Collection[str]
    ) -> None:
        try:
            files.remove_unfinished(self.directory)
            self._remove([entry for entry in self._damaged if entry.step == step])
            others = files.entries(self.directory)
            taken = [entry.generation for entry in others if entry.step == step]
            new = files.Entry(step, max(taken, default=-1) + 1)
            files.write(self.directory / new.name, arrays, per_replica)
            self._damaged.discard(new)
            self._prune(new, others)
        except Exception as error:  # Orbax reports a full disk as a ValueError.
            raise OSError(f"Could not save step {step} in {self.directory}: {error}") from error

    def _prune(self, new: files.Entry, others: list[files.Entry]) -> None:
        sound = [entry for entry in others if entry not in self._damaged]
        earlier = [entry for entry in sound if entry.step < new.step]
        kept = earlier[::-1][: self.keep and self.keep - 1]
        self._remove([entry for entry in others if entry < new and entry not in kept])
        if sound and sound[-1] > new:
            _logger.warning(
                "Saved step %d, but `resume` will take the later checkpoint %s. If that belongs "
                "to another run, remove it or save to another directory.",
                new.step,
                self.directory / sound[-1].name,
            )

    def _remove(self, entries: list[files.Entry]) -> None:
        for entry in entries:
            path = self.directory / entry.name
            if path.exists() and files.is_checkpoint(path):
                path.rmtree()

    def _read(self, step: int | None, into: dict[str, np.ndarray]) -> str:
        """Fills `into` from the newest intact checkpoint, and returns its path."""
        entries = files.entries(self.directory)
        candidates = [entry for entry in reversed(entries) if step in (None, entry.step)]
        if not candidates:
            saved = sorted({entry.step for entry in entries})
            raise FileNotFoundError(
                f"{self.directory} has no checkpoint"
                + (f" of step {step}. It has steps {saved}." if saved else ".")
            )
        problems = []
        for entry in candidates:
            path = self.directory / entry.name
            try:
                into.update(files.read(path))
            except files.DamagedError as error:
                self._damaged.add(entry)
                problems.append(f"{path} is damaged: {error}.")
                continue
            for problem in problems:
                _logger.warning("%s Restoring step %d instead.", problem, entry.step)
            return str(path)
        advice = "Restore another step." if step is not None else "To start afresh, remove them."
        raise FileNotFoundError(" ".join(["No checkpoint is intact.", *problems, advice]))
