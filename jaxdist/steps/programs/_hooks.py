"""Runs a step on each replica's own rows, and calls a strategy's two hooks in it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxdist import jaxprs
from jaxdist.losses import Sums, safe_divide
from jaxdist.replicas import REPLICA_AXIS
from jaxdist.states import Arrays, Layout, Tree
from jaxdist.steps.loss import LossTrace
from jaxdist.steps.programs._apply import rate_of
from jaxdist.steps.programs._report import Buckets, StepReport
from jaxdist.steps.programs._step_plan import StepPlan
from jaxdist.sync import Exchange, StrategyState


def per_replica(step: Callable[..., tuple[StepReport, Tree]]) -> Callable[..., Any]:
    """Makes a program of `step(plan, tree, batch, counts, guard)`, which one replica runs."""

    @functools.wraps(step)
    def program(plan: StepPlan, buffers: Sequence[jax.Array], batch: Any, *rest: Any) -> Any:
        def run(buffers: Sequence[jax.Array], *args: Any) -> Any:
            report, tree = step(plan, plan.layout.unpack(buffers), *args)
            return report, plan.layout.pack(tree)

        out_specs = (plan.report_spec, plan.layout.specs)
        return plan.on_each_replica(run, plan.argument_specs(batch), out_specs)(
            buffers, batch, *rest
        )

    return program


@dataclasses.dataclass(frozen=True)
class Hooks:
    """The strategy in one step."""

    plan: StepPlan
    exchange: Exchange

    @classmethod
    def of(cls, plan: StepPlan, tree: Tree, sums: Sums, counts: jax.Array) -> "Hooks":
        own = safe_divide(sums["loss"]["total"], sums["loss"]["weight"])
        loss = own * share_of_rows(counts).astype(own.dtype)
        return cls.plain(plan, tree.step).having(
            loss=loss, learning_rate=rate_of(plan.layout, tree)
        )

    @classmethod
    def plain(cls, plan: StepPlan, step: jax.Array) -> "Hooks":
        """For a strategy that reads neither the loss nor the learning rate."""
        return cls(plan, exchange_at(plan.layout, step + 1)).having(
            _backward_order=backward_order(plan.view.traces[0], plan.layout.skeleton.names),
            _syncs_outside=plan.carried is not None,
            _gradient_dtype=plan.gradient_dtype,
        )

    @property
    def buckets(self) -> Buckets:
        return tuple(self.exchange._log.buckets.items())

    def having(self, **fields: Any) -> "Hooks":
        return Hooks(self.plan, dataclasses.replace(self.exchange, **fields))

    def reduce_gradients(
        self, grads: Arrays, riders: Arrays, state: StrategyState
    ) -> tuple[Arrays, Arrays, StrategyState]:
        return self._call("reduce_gradients", grads, riders, state)

    def sync_parameters(self, tree: Tree, riders: Arrays) -> tuple[Tree, Arrays]:
        """Returns the tree with the strategy's weights and state, and the riders."""
        hooks = self.having(learning_rate=rate_of(self.plan.layout, tree))
        params, riders, state = hooks._call("sync_parameters", tree.model, riders, tree.strategy)
        return tree.with_weights(params)._replace(strategy=state), riders

    def _call(self, hook: str, arrays: Arrays, riders: Arrays, state: StrategyState) -> Any:
        strategy, trained = self.plan.strategy, {n: arrays[n] for n in self.plan.layout.trained}
        expected: object = jax.tree.structure((trained, riders, state))
        with jax.named_scope("exchange"):
            # A hook may write into the containers that it gets.
            own = jax.tree.map(lambda x: x, state)
            result = getattr(strategy, hook)(trained, dict(riders), own, self.exchange)
        if expected != jax.tree.structure(result):
            raise TypeError(
                f"{type(strategy).__name__}.{hook} must return (arrays, riders, state) with the "
                "names and structure that it was given."
            )
        return result


def exchange_at(layout: Layout, step: jax.Array) -> Exchange:
    mesh, platform = layout.topology.vmapped_mesh, layout.topology.platform
    return Exchange(axis_name=REPLICA_AXIS, step=step, _mesh=mesh, _platform=platform)


def share_of_rows(counts: jax.Array) -> jax.Array:
    """Returns this replica's real rows, over the mean number that a replica has."""
    own, total = counts[0].astype(jnp.result_type(float))
    return own * jax.lax.axis_size(REPLICA_AXIS) / total


def floating(changed: Arrays) -> Arrays:
    """Returns the changed arrays that can be averaged, in 32 bits or more."""
    return {
        name: array.astype(jnp.float32) if array.dtype.itemsize < 4 else array
        for name, array in changed.items()
        if jnp.issubdtype(array.dtype, jnp.inexact)
    }


def backward_order(trace: LossTrace, names: tuple[str, ...]) -> list[str]:
    """A gradient is ready once the backward pass has reached the weight's first use."""
    used_at = dict(zip(sorted(trace.inputs.model), jaxprs.first_uses(trace.jaxpr), strict=False))
    return sorted((name for name in names if name in used_at), key=used_at.__getitem__)[::-1]
