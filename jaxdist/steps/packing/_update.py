"""Applies an optax optimizer, on flat buffers wherever that gives the same numbers."""

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxdist import _names, jaxprs
from jaxdist.jaxprs import Analysis, Formula, Slot
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.steps._setup import Setup
from jaxdist.steps.packing._layout import (
    MODEL,
    OPTIMIZER,
    Group,
    Packer,
    Placement,
    own_slice,
    under,
)

_GRAD, _PARAM = "grad", "param"


def scaled(grad: jax.Array, scale: jax.Array) -> jax.Array:
    """Multiplies in at least 32 bits, since a 16-bit scale would be rounded."""
    wide = jnp.float32 if grad.dtype.itemsize < 4 else grad.dtype
    return (grad.astype(wide) * scale.astype(wide)).astype(grad.dtype)


def widest(dtype: Any, value: Any) -> Any:
    """Returns the type that holds both the values of `dtype` and this one."""
    if dtype == jnp.result_type(value):
        return dtype
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(dtype, value)


class Update:
    """The optimizer's step for one model, traced on the model's own tree.

    Attributes:
        state: The shape and type of the optimizer's state.
        slots: For each weight, its arrays of optimizer state: the kind, then the state's name.
    """

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        skeleton: _names.Skeleton,
        params: Mapping[str, Any],
        replicas: int,
    ) -> None:
        self._skeleton = skeleton
        self._optimizer = optax.with_extra_args_support(optimizer)
        name_tree = skeleton.param_tree({name: name for name in params})
        self._order = jax.tree.leaves(name_tree)
        self.state = jax.eval_shape(self.init, dict(params))
        self.slots = _find_slots(name_tree, params, self.state)
        # State that a step widens, as float32 gradients do a bfloat16 momentum, starts wide.
        while (wider := self._trace(params, replicas)) is not None:
            self.state = wider
        roles = {f"{_GRAD}/{weight}": Slot(_GRAD, weight) for weight in params} | {
            name: Slot(slot, weight) for weight in params for slot, name in self._kept(weight)
        }
        self._analysis = Analysis(self._jaxpr, [roles.get(name) for name in self._inputs])

    @classmethod
    def of(cls, setup: Setup, skeleton: _names.Skeleton, params: Mapping[str, Any]) -> "Update":
        """Traces once for a trainer and model, though `init` and every program ask."""
        specs = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in params.items()}
        if (key := (skeleton, frozenset(specs.items()))) not in setup.updates:
            setup.updates[key] = cls(setup.optimizer, skeleton, specs, setup.replica_count)
        return setup.updates[key]

    @property
    def uses_replica_axis(self) -> bool:
        return jaxprs.uses_axis(self._jaxpr, REPLICA_AXIS)

    def _trace(self, params: Mapping[str, Any], replicas: int) -> optax.OptState | None:
        """Traces a step. Returns the types of the state after it, if any of them is wider."""
        state = _names.named_leaves(self.state, OPTIMIZER)
        specs = {
            **{f"{_GRAD}/{name}": params[name] for name in self._order},
            **{MODEL + name: params[name] for name in self._order},
            **state,
            **dict.fromkeys(("scale", "value"), jax.ShapeDtypeStruct((), jnp.result_type(float))),
        }
        self._inputs = {name: jax.ShapeDtypeStruct(s.shape, s.dtype) for name, s in specs.items()}
        outputs = [*(MODEL + name for name in self._order), *state]
        self._outputs = {name: i for i, name in enumerate(outputs)}
        trace = jax.make_jaxpr(self._on_trees, axis_env=[(REPLICA_AXIS, replicas)])
        self._jaxpr = trace(*self._inputs.values())
        after = dict(zip(outputs, self._jaxpr.out_avals, strict=True))
        if all(after[name].dtype == spec.dtype for name, spec in state.items()):
            return None
        wider = {
            name: jax.ShapeDtypeStruct(s.shape, after[name].dtype) for name, s in state.items()
        }
        return _names.refill(self.state, wider, OPTIMIZER)

    def init(self, params: Mapping[str, Any]) -> optax.OptState:
        return self._optimizer.init(self._skeleton.param_tree(params))

    def kind(self, weight: str) -> tuple[Hashable, tuple[Formula, ...] | None]:
        """Returns the types of a weight's arrays and, if they are element-wise, their formulas."""
        kept = self._kept(weight)
        formulas = [self._analysis.formula(self._outputs[name], weight) for _, name in kept]
        found = tuple(formula for formula in formulas if formula)
        types = tuple((slot, self._inputs[name].dtype) for slot, name in kept)
        return types, found if len(found) == len(kept) else None

    def apply(
        self,
        grads: Mapping[str, jax.Array],
        scale: Any,
        loss: jax.Array,
        values: Mapping[str, jax.Array],
        groups: tuple[Group, ...],
        packer: Packer,
    ) -> dict[str, jax.Array]:
        """Steps on `grads * scale`, and returns the new weights and state under their names."""
        flat: list[tuple[Group, tuple[Formula, ...]]] = []
        outputs = dict(self._outputs)
        for group in groups:
            weights = [entry.name.removeprefix(MODEL) for entry in group.params.entries]
            kinds = {self.kind(weight)[1] for weight in weights}
            if len(kinds) == 1 and (formulas := kinds.pop()):
                flat.append((group, formulas))
                for _, name in (item for weight in weights for item in self._kept(weight)):
                    del outputs[name]

        given = {**values, **{f"{_GRAD}/{name}": grad for name, grad in grads.items()}}
        given.update(scale=scale, value=loss)
        needed = self._analysis.scalars(formula for _, formulas in flat for formula in formulas)
        results = jaxprs.evaluate(
            self._jaxpr,
            [jnp.asarray(given[name], spec.dtype) for name, spec in self._inputs.items()],
            [*(self._jaxpr.jaxpr.outvars[i] for i in outputs.values()), *needed],
        )
        new = dict(zip(outputs, results, strict=False))
        scalars = dict(zip(needed, results[len(outputs) :], strict=True))
        for group, formulas in flat:
            new.update(self._apply_flat(group, formulas, given, scalars, packer))
        return new

    def _kept(self, weight: str) -> list[tuple[str, str]]:
        return [(_PARAM, MODEL + weight), *self.slots[weight].items()]

    def _on_trees(self, *arrays: jax.Array) -> list[jax.Array]:
        given = dict(zip(self._inputs, arrays, strict=True))
        grads = {name: scaled(g, given["scale"]) for name, g in under(f"{_GRAD}/", given).items()}
        params = self._skeleton.param_tree(under(MODEL, given))
        state = _names.refill(self.state, given, OPTIMIZER)
        updates, state = self._update(
            self._skeleton.param_tree(grads), state, params, value=given["value"]
        )
        for name, update in zip(self._order, jax.tree.leaves(updates), strict=True):
            if jnp.shape(update) != grads[name].shape:
                raise ValueError(
                    f"The optimizer's update of {name!r} has shape {jnp.shape(update)}, not "
                    f"{grads[name].shape}. It gets the mean gradient, so one that expects a "
                    "gradient for each row, such as DP-SGD, cannot be used."
                )
        results = jax.tree.leaves((optax.apply_updates(params, updates), state))
        pairs = zip(self._outputs, results, strict=True)
        return [jnp.asarray(x, widest(self._inputs[name].dtype, x)) for name, x in pairs]

    def _update(self, *args: Any, **extra: Any) -> tuple[Any, optax.OptState]:
        try:
            return self._optimizer.update(*args, **extra)
        except TypeError as error:
            if "value_fn" in str(error):
                raise TypeError(
                    "The optimizer does a line search, which would call the loss on one replica's "
                    "rows only. Give it a learning rate instead, as in optax.lbfgs(0.1, "
                    "linesearch=None)."
                ) from error
            # Some, such as optax.contrib.sam, declare extra arguments but take none.
            if extra and "unexpected keyword argument 'value'" in str(error):
                return self._update(*args)
            raise

    def _apply_flat(
        self,
        group: Group,
        formulas: tuple[Formula, ...],
        given: Mapping[str, jax.Array],
        scalars: Mapping[Any, jax.Array],
        packer: Packer,
    ) -> dict[str, jax.Array]:
        grads = {
            e.name: given[f"{_GRAD}/{e.name.removeprefix(MODEL)}"] for e in group.params.entries
        }
        params = packer.pack(group.params, given)
        slots = {_PARAM: params, _GRAD: packer.pack(group.params, grads)}
        sharded = any(buffer.placement is Placement.SHARDED for _, buffer in group.slots)
        if sharded:
            slots = {slot: own_slice(array.reshape(-1)) for slot, array in slots.items()}
        slots.update({slot: packer.pack(buffer, given) for slot, buffer in group.slots})
        stepped, *states = self._analysis.evaluate(formulas, slots, scalars)
        if sharded:
            whole = lax.all_gather(stepped, REPLICA_AXIS, tiled=True)
            stepped = whole[: params.size].reshape(params.shape)
        new = packer.unpack(group.params, stepped)
        for (_, buffer), state in zip(group.slots, states, strict=True):
            new = new | packer.unpack(buffer, state)
        return new


def _find_slots(
    name_tree: Any, params: Mapping[str, Any], state: optax.OptState
) -> dict[str, dict[str, str]]:
    """Pairs each array of optimizer state with the weight whose path ends its own."""
    weight_at = dict(jax.tree.leaves_with_path(name_tree))
    slots: dict[str, dict[str, str]] = {weight: {} for weight in params}
    names = _names.named_leaves(state, OPTIMIZER)
    for name, (path, spec) in zip(names, jax.tree.leaves_with_path(state), strict=True):
        for start in range(len(path) + 1):
            weight = weight_at.get(path[start:])
            if weight and spec.shape == params[weight].shape:
                if jnp.issubdtype(spec.dtype, jnp.inexact):
                    slots[weight][jax.tree_util.keystr(path[:start])] = name
                break
    return slots
