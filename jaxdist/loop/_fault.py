"""What `fit` keeps of a step until it is known to be finite, and what it says if it is not."""

import logging
from typing import Any, NamedTuple

from jaxdist.data import Batch, Epochs
from jaxdist.loop._meter import HaltedError
from jaxdist.loop._records import StepRecord
from jaxdist.states import TrainState
from jaxdist.training import DataParallel

_logger = logging.getLogger("jaxdist")


class BeforeStep(NamedTuple):
    """A run as it stood before a step.

    Attributes:
        state: The step may have donated it.
        epochs: A snapshot, if the run saves.
    """

    state: TrainState
    batch: Any
    record: StepRecord
    epochs: Epochs | None


def described(trainer: DataParallel, state: TrainState, halt: HaltedError) -> FloatingPointError:
    """Returns the error for a step that has halted. Every process calls it."""
    batch = halt.before.batch
    batch = batch.batch if isinstance(batch, Batch) else batch
    sentences = [str(halt)]
    if halt.loss_scale is not None:
        sentences.append(f"The float16 loss scale was {halt.loss_scale:g}.")
    try:
        sentences.append(str(trainer.diagnose(state, batch)))
    except Exception as failure:  # The state and the batch matter more than the search.
        _logger.warning("The search for the cause failed: %r", failure)
    error = FloatingPointError(
        f"{' '.join(sentences)}\nTo skip such steps, wrap the optimizer in `optax.apply_if_finite` "
        "and pass check_finite=False. Or change the run, as by clipping, and go on from the last "
        "finite state with `Checkpoints(..., partial=True)`. The batch is in `error.batch`."
    )
    vars(error)["batch"] = batch
    return error
