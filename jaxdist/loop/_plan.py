"""The arguments of `fit`, checked."""

import dataclasses
import datetime
import numbers
import pathlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxdist import cluster
from jaxdist.checkpoints import Checkpoints
from jaxdist.data import is_function, require_batches, unwrapped


@dataclasses.dataclass(frozen=True)
class Plan:
    """What to do and when. The fields are described in `fit`."""

    batches: Any
    steps: int | None
    epochs: int | None
    eval_batches: Any
    eval_every: int | None
    eval_loss_fn: Callable[..., Any] | None
    on_eval: Callable[..., Any] | None
    on_step: Callable[..., Any] | None
    checkpoints: Checkpoints | None
    checkpoint_every: int | datetime.timedelta | None
    logdir: pathlib.Path | None
    log_every: int | None
    on_log: Callable[..., Any] | None
    tokens_per_row: int | None
    profile: range | None
    progress: bool
    check_finite: bool

    def __post_init__(self) -> None:
        self._check_batches()
        self._check_numbers()
        if self.eval_batches is None and self.on_eval is not None:
            raise ValueError("on_eval runs after each evaluation. Pass eval_batches= too.")
        if self.profile is not None and not isinstance(self.profile, range):
            raise TypeError(f"profile is {self.profile!r}. Pass steps, such as range(10, 15).")
        if self.profile is not None and self.logdir is None:
            raise ValueError("profile writes its trace to logdir. Pass logdir= too.")
        if (self.best or "").startswith("eval/") and self.eval_batches is None:
            raise ValueError(f"The checkpoints keep the best {self.best!r}. Pass eval_batches=.")

    @property
    def kind(self) -> str:
        """How the batches are given: as "epochs", a "function" of the step or an "iterable"."""
        if self.epochs is not None:
            return "epochs"
        return "function" if is_function(unwrapped(self.batches)) else "iterable"

    @property
    def eval_sets(self) -> dict[str, Any]:
        """The batches to evaluate, by the prefix of their metrics."""
        if isinstance(self.eval_batches, Mapping):
            return {f"eval/{name}/": batches for name, batches in self.eval_batches.items()}
        return {} if self.eval_batches is None else {"eval/": self.eval_batches}

    @property
    def best(self) -> str | None:
        return self.checkpoints.best if self.checkpoints else None

    def steps_left(self, step: int) -> int | None:
        return None if self.steps is None else max(self.steps - step, 0)

    def require_same_everywhere(self) -> None:
        """Each of these decides when processes meet, so a difference would leave one waiting."""
        names = ("steps", "epochs", "eval_every", "checkpoint_every", "best", "check_finite")
        facts = {name: str(getattr(self, name)) for name in names}
        facts["eval_batches"] = str(list(self.eval_sets))
        for name in ("on_step", "checkpoints"):
            facts[name] = str(getattr(self, name) is not None)
        cluster.require_same("the arguments of fit", {**facts, "log_every": str(self.log_every)})

    def _check_batches(self) -> None:
        require_batches("batches", self.batches)
        self._check_eval_sets()
        if (self.epochs or 0) > 1 and isinstance(unwrapped(self.batches), Iterator):
            raise TypeError(
                "batches is an iterator, which only the first epoch could read. Pass a list, a "
                "loader, or a function from the epoch to its batches."
            )
        if self.steps is None and self.kind == "function":
            raise ValueError(
                "batches is a function, so it never ends. Say when to stop with steps=."
            )

    def _check_eval_sets(self) -> None:
        named = self.eval_batches if isinstance(self.eval_batches, Mapping) else None
        if named is not None and (not named or any(map(_is_part_of_a_batch, named.values()))):
            raise TypeError(
                "eval_batches is one batch. Pass an iterable of them, such as [batch], or several "
                "such sets by name, as in {'test': [batch]}."
            )
        if any(isinstance(unwrapped(batches), Iterator) for batches in self.eval_sets.values()):
            raise TypeError(
                "eval_batches is an iterator, which only the first evaluation could read. Pass a "
                "list, or a function that returns a new iterator."
            )

    def _check_numbers(self) -> None:
        if self.steps is not None and self.steps < 0:
            raise ValueError(
                f"steps is {self.steps}. Pass the step to stop at, or None for all batches."
            )
        epochs = self.epochs
        if epochs is not None and not (isinstance(epochs, numbers.Integral) and epochs >= 0):
            raise ValueError(
                f"epochs is {epochs!r}. Pass a whole number of passes over the batches."
            )
        for name in ("eval_every", "log_every", "checkpoint_every"):
            period = getattr(self, name)
            if not isinstance(period, datetime.timedelta):
                if period is not None and period < 1:
                    raise ValueError(
                        f"{name} is {period}. Pass at least 1, or None for the end only."
                    )
            elif name != "checkpoint_every":
                raise TypeError(f"{name} is a time. Pass a number of steps.")
            elif period < datetime.timedelta(0):
                raise ValueError(
                    f"{name} is a negative time. Pass one such as timedelta(minutes=10)."
                )


def _is_part_of_a_batch(value: Any) -> bool:
    return isinstance(value, Mapping | numbers.Number) or hasattr(value, "__array__")


def is_due(period: int | None, step: int) -> bool:
    return period is not None and step % period == 0
