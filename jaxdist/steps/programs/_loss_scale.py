"""Scales a float16 loss so that its gradients neither overflow nor vanish."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxdist.states import FIRST_LOSS_SCALE

_LEAST, _GREATEST = 2.0**-14, 2.0**24
_GROWTH_STEPS = 2000  # The scale doubles after so many steps without an overflow.
# Halving has tried every scale by then, so the cause is another. Skipping would hide it for ever.
_MOST_SKIPS = 40
# Bad batches also lower the scale. It grows back at once while the scaled gradient is this small.
_SMALL_NORM = 2.0**8


def adjusted(state: Any, loss: jax.Array, norm: jax.Array) -> tuple[Any, Any, dict[str, Any]]:
    """Returns whether to skip the step, the next state, and figures for `Details`.

    Args:
        state: None without a loss scale. Else the scale, and the steps since it last changed or,
            if negative, how many were skipped in a row.
        loss: Of this step.
        norm: Of its gradient, without the scale.
    """
    if state is None:
        return jnp.array(False), None, {}
    scale, run = state
    calm, skips = jnp.maximum(run, 0), jnp.maximum(-run, 0)
    overflowed = ~jnp.isfinite(norm) & (skips < _MOST_SKIPS)
    is_low = (scale < FIRST_LOSS_SCALE) & (norm * scale < _SMALL_NORM)
    grows = jnp.isfinite(norm) & ((calm + 1 >= _GROWTH_STEPS) | is_low)
    # The scale has no part in the forward pass, so it is not to blame for the loss.
    factor = jnp.where(overflowed & jnp.isfinite(loss), 0.5, jnp.where(grows, 2, 1))
    run = jnp.where(jnp.isfinite(norm), jnp.where(grows, 0, calm + 1), -skips - 1)
    new = jnp.stack([jnp.clip(scale * factor, _LEAST, _GREATEST), run]).astype(state.dtype)
    return overflowed, new, {"overflowed": overflowed, "loss_scale": scale}
