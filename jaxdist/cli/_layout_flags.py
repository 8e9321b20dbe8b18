"""The flags of `jaxdist train` that divide the state and the rows, or have that chosen."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from absl import flags as absl_flags

import jaxdist

if TYPE_CHECKING:
    import jax

    from jaxdist.recipes import Recipe

_NAMES = ("micro_batches", "shard_optimizer", "shard_weights")
_MACHINE = re.compile(r"(\w+)(?::(?:(\d{1,9})x)?(\d{1,9}))?")


def define(flags: absl_flags.FlagValues) -> None:
    text = "Parts that each replica takes its rows in, to save memory."
    absl_flags.DEFINE_integer("micro_batches", 1, text, lower_bound=1, flag_values=flags)
    text = "Split the optimizer's state over the replicas."
    absl_flags.DEFINE_bool("shard_optimizer", False, text, flags)
    text = "Split the weights too, for a model too large for one device."
    absl_flags.DEFINE_bool("shard_weights", False, text, flags)
    text = "With auto, those of the last three flags that you leave out are chosen for the devices."
    absl_flags.DEFINE_enum("layout", "given", ["given", "auto"], text, flags)
    absl_flags.DEFINE_string(
        "plan",
        None,
        "Train nothing, but print what each layout would take on GPUs such as h100:2x8, which is "
        "2 hosts of 8 cards. It needs the extra jaxdist[plan], and no GPU.",
        flags,
    )


def given(flags: absl_flags.FlagValues) -> dict[str, Any]:
    return {name: getattr(flags, name) for name in _NAMES}


def target_devices(flags: absl_flags.FlagValues) -> "list[jax.Device]":
    if not (match := _MACHINE.fullmatch(flags.plan)):
        raise absl_flags.Error(
            f"--plan is {flags.plan!r}. Name a card, the hosts and the cards in each: h100:2x8."
        )
    card, hosts, per_host = match.groups()
    return jaxdist.target_devices(card, hosts=int(hosts or 1), per_host=int(per_host or 8))


def choose(
    flags: absl_flags.FlagValues, recipe: "Recipe", options: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Returns the layout for the trainer's other options. Flags that were given stay."""
    pinned = {name: value for name, value in given(flags).items() if flags[name].present}
    arguments = recipe.loss_fn, recipe.optimizer, recipe.make_model, recipe.train_batch(0)
    return jaxdist.choose_layout(*arguments, **{**options, **pinned})
