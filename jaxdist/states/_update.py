"""Applies an optax optimizer, on flat buffers wherever that gives the same numbers."""

import functools
import itertools
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxdist import _names, jaxprs
from jaxdist.jaxprs import Analysis, Formula, Slot
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.states._buffers import (
    Buffer,
    Key,
    Values,
    WeightGroup,
    in_field,
    keyed,
)

_GRAD, _PARAM = "grad", "param"
_SCALE, _LOSS = Key("scale"), Key("value")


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
        jaxpr: From the gradients, the weights, the state, a factor of the gradients and the loss,
            to the new weights and state.
    """

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        skeleton: _names.Skeleton,
        params: Mapping[str, Any],
        axes: Sequence[tuple[str, int]],
    ) -> None:
        self._skeleton, self._axes = skeleton, axes
        self._optimizer = optax.with_extra_args_support(optimizer)
        name_tree = skeleton.param_tree({name: name for name in params})
        self._params = {name: params[name] for name in jax.tree.leaves(name_tree)}
        self.state = jax.eval_shape(self.init, dict(params))
        self.slots = _find_slots(name_tree, params, self.state)
        # State that a step widens, as float32 gradients do a bfloat16 momentum, starts wide.
        while (wider := self._trace()) is not None:
            self.state = wider
        slots = {Key(_GRAD, weight): Slot(_GRAD, weight) for weight in params} | {
            key: Slot(kind, weight) for weight in params for kind, key in self.keys(weight).items()
        }
        self._analysis = Analysis(self.jaxpr, [slots.get(key) for key in self._inputs])

    @property
    def uses_replica_axis(self) -> bool:
        return jaxprs.uses_axis(self.jaxpr, *dict(self._axes))

    @functools.cached_property
    def may_clean_gradients(self) -> bool:
        """Whether a gradient that is not finite might still leave the state finite."""
        return not all(jaxprs.always_spoiling(self.jaxpr)[: len(self._params)])

    def init(self, params: Mapping[str, Any]) -> optax.OptState:
        return self._optimizer.init(self._skeleton.param_tree(params))

    def keys(self, weight: str) -> dict[str, Key]:
        """Returns a weight and its optimizer state, by kind."""
        state = {kind: Key("optimizer", name) for kind, name in self.slots[weight].items()}
        return {_PARAM: Key("model", weight), **state}

    def kind(self, weight: str) -> tuple[Hashable, tuple[Formula, ...] | None]:
        """Returns the types of a weight's arrays and, if they are element-wise, their formulas."""
        keys = self.keys(weight)
        formulas = [self._analysis.formula(self._outputs[key], weight) for key in keys.values()]
        found = tuple(formula for formula in formulas if formula)
        types = tuple((kind, self._inputs[key].dtype) for kind, key in keys.items())
        return types, found if len(found) == len(keys) else None

    def apply(
        self,
        grads: Mapping[Buffer, jax.Array],
        scale: Any,
        loss: jax.Array,
        old: Mapping[Buffer, jax.Array],
        groups: Sequence[WeightGroup],
        scattered: Container[Buffer] = (),
    ) -> dict[Buffer, jax.Array]:
        """Steps on `grads * scale`.

        Args:
            grads: They are packed as the weights are.
            scale: A scalar.
            loss: The optimizer gets it as `value=`.
            old: What one replica holds of the trained weights and the optimizer's state.
            groups: Those of the layout.
            scattered: Those of `scatterable` for which `grads` has only this replica's slice.

        Returns:
            The same buffers as in `old`.
        """
        flat = self._formulas(groups)
        loose, wanted = self._wanted(flat)

        def compute(wanted: Sequence[Any], known: Mapping[Any, Any]) -> list[Any]:
            jaxpr = jaxprs.with_given(self.jaxpr, list(known))
            read = self._read(jaxpr, wanted)
            given = {_SCALE: scale, _LOSS: loss} | _cut(read, grads, old)
            inputs = self._inputs.items()
            args = [jnp.asarray(given[key], x.dtype) if key in read else None for key, x in inputs]
            return jaxprs.evaluate(jaxpr, [*args, *known.values()], wanted)

        sums: dict[Any, Any] = {}
        shares: dict[Any, jax.Array] = {}  # This replica's, of the sums over scattered groups.
        for group in flat:
            is_scattered = group.params in scattered
            for own, total in self._sums(group, grads[group.params], old, is_scattered, compute):
                sums |= dict.fromkeys(own[1:], np.zeros((), total.dtype))
                (shares if is_scattered else sums)[own[0]] = total
        sums |= zip(shares, _summed(list(shares.values())), strict=True)
        results = compute(wanted, sums)

        values = dict(zip(loose, results, strict=False))
        scalars = dict(zip(wanted[len(loose) :], results[len(loose) :], strict=True))
        new = {buffer: buffer.pack(values) for buffer in old if buffer.key in values}
        for group, formulas in flat.items():
            grad, is_cut = grads[group.params], group.params in scattered
            grad = group.sliced.own(grad) if group.sliced and not is_cut else grad
            new |= self._apply_flat(group, formulas, grad, old, scalars)
        return {buffer: new[buffer] for buffer in old}

    def scatterable(self, groups: Sequence[WeightGroup]) -> tuple[Buffer, ...]:
        """Returns the buffers of weights of whose gradient a replica needs only its own slice.

        The optimizer reads the other slices only through sums, as for a global norm.
        """
        flat = self._formulas(groups)
        found = [group for group in flat if group.sliced]
        while found:  # A group that drops out has its sums computed from whole arrays again.
            totals = [total for g in flat for total in self._totals(g, g in found)]
            jaxpr = jaxprs.with_given(self.jaxpr, [var for _, own in totals for var in own])
            read = self._read(jaxpr, self._wanted(flat)[1])
            read |= self._read(self.jaxpr, self._analysis.scalars(f for f, _ in totals))
            kept = [g for g in found if read.isdisjoint(Key(_GRAD, name) for name in g.names)]
            if len(kept) == len(found):
                break
            found = kept
        return tuple(group.params for group in found)

    def _formulas(self, groups: Sequence[WeightGroup]) -> dict[WeightGroup, tuple[Formula, ...]]:
        """Returns the groups whose weights all get the same element-wise arithmetic, with that."""
        flat = {}
        for group in groups:
            kinds = {self.kind(name)[1] for name in group.names}
            if len(kinds) == 1 and (formulas := kinds.pop()):
                flat[group] = formulas
        return flat

    def _wanted(
        self, flat: Mapping[WeightGroup, tuple[Formula, ...]]
    ) -> tuple[list[Key], list[Any]]:
        """Returns the arrays outside those groups, and their variables with the groups' scalars."""
        done = {key for group in flat for name in group.names for key in self.keys(name).values()}
        loose = [key for key in self._outputs if key not in done]
        needed = self._analysis.scalars(formula for found in flat.values() for formula in found)
        return loose, [*(self.jaxpr.jaxpr.outvars[self._outputs[key]] for key in loose), *needed]

    def _read(self, jaxpr: Any, wanted: Sequence[Any]) -> set[Key]:
        return set(itertools.compress(self._inputs, jaxprs.inputs_read(jaxpr, wanted)))

    def _totals(self, group: WeightGroup, is_scattered: bool) -> list[tuple[Formula, list[Any]]]:
        return self._analysis.totals(group.names) if is_scattered or group.names[1:] else []

    def _trace(self) -> optax.OptState | None:
        """Traces a step. Returns the types of the state after it, if any of them is wider."""
        state = keyed("optimizer", _names.named_leaves(self.state))
        weights = keyed("model", self._params)
        scalars = dict.fromkeys((_SCALE, _LOSS), jax.ShapeDtypeStruct((), jnp.result_type(float)))
        specs = keyed(_GRAD, self._params) | weights | state | scalars
        self._inputs = {key: jax.ShapeDtypeStruct(s.shape, s.dtype) for key, s in specs.items()}
        self._outputs = {key: i for i, key in enumerate(weights | state)}
        self.jaxpr = jax.make_jaxpr(self._on_trees, axis_env=self._axes)(*self._inputs.values())
        after = dict(zip(self._outputs, self.jaxpr.out_avals, strict=True))
        if all(after[key].dtype == spec.dtype for key, spec in state.items()):
            return None
        wider = {k.name: jax.ShapeDtypeStruct(s.shape, after[k].dtype) for k, s in state.items()}
        return _names.refill(self.state, wider)

    def _on_trees(self, *arrays: jax.Array) -> list[jax.Array]:
        given = dict(zip(self._inputs, arrays, strict=True))
        grads = {name: scaled(g, given[_SCALE]) for name, g in in_field(_GRAD, given).items()}
        params = self._skeleton.param_tree(in_field("model", given))
        state = _names.refill(self.state, in_field("optimizer", given))
        updates, state = self._update(
            self._skeleton.param_tree(grads), state, params, value=given[_LOSS]
        )
        for name, update in zip(self._params, jax.tree.leaves(updates), strict=True):
            if jnp.shape(update) != grads[name].shape:
                raise ValueError(
                    f"The optimizer's update of {name!r} has shape {jnp.shape(update)}, not "
                    f"{grads[name].shape}. It gets the mean gradient, so one that expects a "
                    "gradient for each row, such as DP-SGD, cannot be used."
                )
        results = jax.tree.leaves((optax.apply_updates(params, updates), state))
        pairs = zip(self._outputs, results, strict=True)
        return [jnp.asarray(x, widest(self._inputs[key].dtype, x)) for key, x in pairs]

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

    def _sums(
        self,
        group: WeightGroup,
        grads: jax.Array,
        old: Mapping[Buffer, jax.Array],
        is_scattered: bool,
        compute: Any,
    ) -> Iterator[tuple[list[Any], jax.Array]]:
        """Takes one sum over a buffer where the optimizer adds up one for each of its weights.

        Yields the variables of those sums, and their total. If the group is scattered, it covers
        only this replica's slice.
        """
        params = old[group.params]
        for formula, own in self._totals(group, is_scattered):
            read = self._analysis.scalars([formula])
            scalars = dict(zip(read, compute(read, {}), strict=True))
            if is_scattered and group.sliced:
                slots = {_PARAM: group.sliced.own(params), _GRAD: grads}
                slots |= {kind: old[b] for kind, b in group.slots}
            else:
                slots = {_PARAM: params, _GRAD: grads}
                slots |= {kind: b.gathered(old[b])[: grads.size] for kind, b in group.slots}
            (terms,) = self._analysis.evaluate([formula], slots, scalars)
            yield own, (_without_padding(terms, params.size) if is_scattered else terms).sum()

    def _apply_flat(
        self,
        group: WeightGroup,
        formulas: tuple[Formula, ...],
        grads: jax.Array,
        old: Mapping[Buffer, jax.Array],
        scalars: Mapping[Any, jax.Array],
    ) -> dict[Buffer, jax.Array]:
        params, state = old[group.params], dict(group.slots)
        slots = {_PARAM: group.sliced.own(params) if group.sliced else params, _GRAD: grads}
        slots |= {kind: old[buffer] for kind, buffer in state.items()}
        stepped, *states = self._analysis.evaluate(formulas, slots, scalars)
        if group.sliced:
            stepped = group.sliced.gathered(stepped)[: params.size].reshape(params.shape)
        return {group.params: stepped, **dict(zip(state.values(), states, strict=True))}


def _without_padding(own: jax.Array, size: int) -> jax.Array:
    """Zeroes what lies past the end of an array of that size, in this replica's slice of it."""
    replicas = lax.axis_size(REPLICA_AXIS)
    if size % replicas == 0:
        return own
    counts = np.clip(size - len(own) * np.arange(replicas), 0, len(own))
    is_real = jnp.arange(len(own)) < jnp.array(counts.tolist())[lax.axis_index(REPLICA_AXIS)]
    return jnp.where(is_real, own, jnp.zeros_like(own))


def _summed(shares: Sequence[jax.Array]) -> list[jax.Array]:
    """Sums scalars over the replicas, in one message for each type."""
    totals = dict(enumerate(shares))
    for dtype in dict.fromkeys(share.dtype for share in shares):
        places = [i for i, share in enumerate(shares) if share.dtype == dtype]
        stacked = lax.psum(jnp.stack([shares[i] for i in places]), REPLICA_AXIS)
        totals.update(zip(places, jnp.unstack(stacked), strict=True))
    return list(totals.values())


def _cut(
    read: Container[Key], grads: Mapping[Buffer, jax.Array], old: Mapping[Buffer, jax.Array]
) -> Values:
    """Cuts up only the buffers that hold one of those arrays, since that takes long to trace."""
    values: Values = {}
    for buffer, stored in old.items():
        if any(entry.key in read for entry in buffer.entries):
            values |= buffer.unpack(stored)
    for buffer, stored in grads.items():
        if any(Key(_GRAD, entry.key.name) in read for entry in buffer.entries):
            values |= keyed(_GRAD, in_field("model", buffer.split(stored)))
    return values


def _find_slots(
    name_tree: Any, params: Mapping[str, Any], state: optax.OptState
) -> dict[str, dict[str, str]]:
    """Pairs each array of optimizer state with the weight whose path ends its own."""
    weight_at = dict(jax.tree.leaves_with_path(name_tree))
    slots: dict[str, dict[str, str]] = {weight: {} for weight in params}
    names = _names.named_leaves(state)
    for name, (path, spec) in zip(names, jax.tree.leaves_with_path(state), strict=True):
        for start in range(len(path) + 1):
            weight = weight_at.get(path[start:])
            if weight and spec.shape == params[weight].shape:
                if jnp.issubdtype(spec.dtype, jnp.inexact):
                    slots[weight][jax.tree_util.keystr(path[:start])] = name
                break
    return slots
