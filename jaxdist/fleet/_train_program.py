"""`TrainProgram`, and the trainer that a main and a startup program make."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

if TYPE_CHECKING:
    import optax

    from jaxdist.states import TrainState
    from jaxdist.sync import Strategy
    from jaxdist.training import DataParallel


@dataclasses.dataclass(frozen=True)
class TrainProgram:
    """What Paddle calls the main program. `TrainProgram()` is the empty one.

    Attributes:
        loss_fn: `loss_fn(model, batch, key)`, as for `jaxdist.DataParallel`.
        optimizer: An optax transformation.
    """

    loss_fn: Callable[[Any, Any, jax.Array], Any] | None = None
    optimizer: "optax.GradientTransformation | None" = None

    def __post_init__(self) -> None:
        if (self.loss_fn is None) != (self.optimizer is None):
            raise ValueError(
                "A TrainProgram needs both a loss_fn and an optimizer, or neither to be empty."
            )


Startup = Callable[[], Any] | TrainProgram | None


def checked(startup: Startup, main: TrainProgram | None) -> tuple[Callable[[], Any], TrainProgram]:
    """Returns the function that builds the model, and the main program. None is an empty one."""
    main = TrainProgram() if main is None else main
    if not isinstance(main, TrainProgram):
        raise TypeError(
            f"The main program is a {type(main).__name__}. Pass TrainProgram(loss_fn, optimizer)."
        )
    if startup is None or (isinstance(startup, TrainProgram) and startup.loss_fn is None):
        if main.loss_fn is not None:
            raise ValueError(
                "The startup program is empty, so there is no model to train. Pass a function "
                "that builds it as `startup_program`."
            )
        return dict, main
    # An NNX module can be called too, but it is no function that builds one.
    if not callable(startup) or not jax.tree_util.all_leaves([startup]):
        raise TypeError(
            f"startup_program is a {type(startup).__name__}. Pass a function that builds the "
            "model, such as `lambda: Model(...)`: JAX must not start before the workers join."
        )
    return startup, main


def start(
    model: Any, main: TrainProgram, strategy: "Strategy"
) -> tuple["DataParallel", "TrainState"]:
    """Returns the trainer and its first state."""
    # Imported late, so that the program tools of this package load no optax, flax or orbax.
    import optax

    from jaxdist.training import DataParallel

    if main.loss_fn is None and jax.tree.leaves(model):
        raise ValueError(
            "The startup program built a model, but the main program is empty and would not train "
            "it. Pass TrainProgram(loss_fn, optimizer)."
        )
    trainer = DataParallel(main.loss_fn or _no_loss, main.optimizer or optax.identity(), strategy)
    return trainer, trainer.init(model)


def _no_loss(model: Any, batch: Any, key: jax.Array) -> jax.Array:
    return jnp.zeros(len(jax.tree.leaves(batch)[0]))
