"""Ends a step, in either program: applies the optimizer, and keeps what the loss changed."""

import collections
import enum
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist import _names
from jaxdist.losses import Sums, safe_divide
from jaxdist.placement import square
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.states import Arrays, Buffer, Layout, Placement, Tree, keyed
from jaxdist.steps.programs import _loss_scale
from jaxdist.sync import learning_rate

_T = TypeVar("_T")
_Packed = Mapping[Buffer, jax.Array]
_LARGE, _MOST_ALIKE = 2**18, 8


class Guard(enum.IntEnum):
    """What a step does about a loss or gradient that is not finite. It is a traced argument."""

    OFF = 0  # It steps, as `jit` would.
    ON = 1  # It changes nothing, and passes HALTED on.
    HALTED = 2  # An earlier step has found one, so this one changes nothing either.


class Applied(NamedTuple):
    """The state after the optimizer. Its step count is still the old one.

    Attributes:
        figures: "gradient_norm", and what there is of the other `Details`.
        skipped: Whether the step must leave the weights and all that goes with them as they were.
        halted: Whether that is the guard's doing.
        guard: For the next step.
    """

    tree: Tree
    figures: dict[str, jax.Array]
    skipped: jax.Array
    halted: jax.Array
    guard: jax.Array

    @property
    def counted(self) -> Tree:
        """The tree with this step counted, unless it has halted."""
        return self.tree._replace(step=jnp.where(self.halted, self.tree.step, self.tree.step + 1))


def rate_of(layout: Layout, tree: Tree) -> jax.Array | None:
    return learning_rate(_names.refill(layout.update.state, tree.optimizer))


def unless(flag: jax.Array, old: _T, new: _T) -> _T:
    """Returns the pytree `new`, or `old` if the flag is set."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(flag, a, b), old, new)


def apply_update(
    layout: Layout,
    tree: Tree,
    grads: Arrays,
    scale: Any,
    sums: Sums,
    changed: Arrays,
    guard: Any,
    slices: _Packed | None = None,
) -> Applied:
    """Steps on `grads * scale`, and takes over the arrays that the loss has `changed`.

    `slices` holds this replica's slice of each gradient that `grads` lacks.
    """
    slices = slices or {}
    loss = safe_divide(sums["loss"]["total"], sums["loss"]["weight"])
    old, named = layout.packed(tree, layout.updated), keyed("model", grads)
    packed = {buffer: buffer.join(named) for buffer in old if buffer.key in named}

    def stepped(old: _Packed = old) -> _Packed:
        return layout.update.apply({**packed, **slices}, scale, loss, old, layout.groups, slices)

    with jax.named_scope("optimizer"):
        norm = _norm(layout, packed, slices) * jnp.abs(scale)
        is_finite = jnp.isfinite(norm)
        overflowed, loss_scale, figures = _loss_scale.adjusted(tree.loss_scale, loss, norm)
        is_faulty = ~jnp.isfinite(loss) | _spoils(layout, is_finite, old, stepped)
        halted = (guard == Guard.HALTED) | ((guard == Guard.ON) & is_faulty & ~overflowed)
        skipped = halted | overflowed
        if layout.topology.platform.branches_cheaply:
            new = _in_place_unless(skipped, old, stepped)
        else:
            new = unless(skipped, list(old.values()), list(stepped().values()))
        kept = {
            name: unless(
                halted if name in layout.skeleton.streams else skipped, tree.model[name], x
            )
            for name, x in _unless_spoilt(changed, tree.model, is_finite).items()
        }
    after = layout.with_packed(tree, dict(zip(old, new, strict=True))).with_weights(kept)
    figures |= {"gradient_norm": norm, "halted": halted}
    if (rate := rate_of(layout, after)) is not None:
        figures["learning_rate"] = rate
    after = after._replace(loss_scale=unless(halted, tree.loss_scale, loss_scale))
    return Applied(after, figures, skipped, halted, jnp.where(halted, int(Guard.HALTED), guard))


def _in_place_unless(
    flag: jax.Array, old: _Packed, change: Callable[[_Packed], _Packed]
) -> list[jax.Array]:
    """It is a loop of one turn or none, because XLA may copy all that passes through a `cond`."""

    def turn(carried: tuple[Any, list[jax.Array]]) -> tuple[Any, list[jax.Array]]:
        return True, list(change(dict(zip(old, carried[1], strict=True))).values())

    return lax.while_loop(lambda carried: ~carried[0], turn, (flag, list(old.values())))[1]


def _spoils(
    layout: Layout, is_finite: jax.Array, old: _Packed, stepped: Callable[[], _Packed]
) -> Any:
    """Whether the gradient is not finite, and the optimizer would let that into the state."""
    if not layout.update.may_clean_gradients:
        return ~is_finite

    def tried() -> jax.Array:
        found = []
        for buffer, new in stepped().items():
            if jnp.issubdtype(new.dtype, jnp.inexact):
                own = (jnp.isfinite(old[buffer]) & ~jnp.isfinite(new)).any().astype(jnp.int32)
                is_sliced = buffer.placement is Placement.SLICED
                found.append(lax.pmax(own, REPLICA_AXIS) if is_sliced else own)
        return jnp.array(found).any()

    return lax.cond(is_finite, lambda: jnp.array(False), tried)


def _norm(layout: Layout, grads: _Packed, slices: _Packed) -> jax.Array:
    total = _sum_of_squares(grad for buffer, grad in grads.items() if not buffer.partition)
    if split := [buffer for buffer in grads if buffer.partition]:
        specs = [buffer.partition for buffer in split]
        total += layout.topology.sum_of_squares([grads[buffer] for buffer in split], specs)
    if slices:
        total += lax.psum(_sum_of_squares(slices.values()), REPLICA_AXIS)
    return jnp.sqrt(total)


def _sum_of_squares(arrays: Iterable[jax.Array]) -> jax.Array:
    """Small arrays of one shape share a kernel, to compile sooner. Large ones would take memory."""
    alike = collections.defaultdict(list)
    for i, array in enumerate(arrays):
        alike[array.shape if array.size < _LARGE else i].append(square(array))
    groups = (g[i : i + _MOST_ALIKE] for g in alike.values() for i in range(0, len(g), _MOST_ALIKE))
    return jnp.array([sum(group[1:], group[0]).sum() for group in groups], jnp.float32).sum()


def _unless_spoilt(changed: Arrays, old: Arrays, gradient_is_finite: jax.Array) -> Arrays:
    """Keeps the old statistics where a bad batch, which the optimizer may skip, has spoilt them."""
    floats = [name for name, array in changed.items() if jnp.issubdtype(array.dtype, jnp.inexact)]
    if not floats:
        return changed
    is_sound = (
        gradient_is_finite | jnp.array([jnp.isfinite(changed[n]).all() for n in floats]).all()
    )
    return changed | {name: lax.select(is_sound, changed[name], old[name]) for name in floats}
