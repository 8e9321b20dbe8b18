"""The flags of `jaxdist train` that choose a strategy and its settings."""

from collections.abc import Callable, Mapping
from typing import Any

from absl import flags as absl_flags

import jaxdist

AUTO = "auto"
_STREAMING = {"wire_dtype": None, "fragments": 1, "delay": 0}
# For each strategy: its class, and the flags that apply with their defaults.
_STRATEGIES: dict[str, tuple[str, dict[str, Any]]] = {
    "grad_allreduce": (
        "GradAllReduce",
        {"bucket_bytes": None, "wire_dtype": None, "sparse_rows": None},
    ),
    "local_sgd": ("LocalSGD", {"period": 8, "warmup_steps": 0, **_STREAMING}),
    "adaptive_local_sgd": ("AdaptiveLocalSGD", {"period": 8, "warmup_steps": 0, "max_period": 16}),
    "diloco": (
        "DiLoCo",
        {"period": 25, "outer_learning_rate": 0.7, "outer_momentum": 0.9, **_STREAMING},
    ),
    "power_sgd": ("PowerSGD", {"rank": 4, "warmup_steps": 0}),
}
_SETTINGS = dict.fromkeys(flag for _, defaults in _STRATEGIES.values() for flag in defaults)


def _users(flag: str) -> str:
    """Lists the strategies that take a flag, each with its default."""
    return ", ".join(
        name if defaults[flag] is None else f"{name} (default: {defaults[flag]})"
        for name, (_, defaults) in _STRATEGIES.items()
        if flag in defaults
    )


def define(flags: absl_flags.FlagValues) -> None:
    def setting(define_flag: Callable[..., Any], name: str, text: str, **options: Any) -> None:
        define_flag(name, None, help=f"{text} For {_users(name)}.", flag_values=flags, **options)

    absl_flags.DEFINE_string(
        "strategy",
        "grad_allreduce",
        f"How replicas agree: {', '.join(_STRATEGIES)}, or {AUTO} to choose by the link's speed.",
        flags,
    )
    integer, real = absl_flags.DEFINE_integer, absl_flags.DEFINE_float
    setting(integer, "bucket_bytes", "The size at which a bucket of gradients closes.")
    setting(
        absl_flags.DEFINE_string,
        "wire_dtype",
        "Send as bfloat16 or float16, or between local steps as int8 or int4.",
    )
    setting(
        absl_flags.DEFINE_list,
        "sparse_rows",
        "NAME=ROWS,...: send only the touched rows of these weights, up to ROWS a replica.",
    )
    setting(integer, "period", "Steps between syncs.")
    setting(integer, "fragments", "The weights sync in so many parts, in turn.")
    setting(integer, "delay", "Steps that run while a sync travels.")
    setting(integer, "max_period", "The longest period.")
    setting(integer, "warmup_steps", "So many first steps exchange everything.")
    setting(real, "outer_learning_rate", "The outer optimizer's rate.", lower_bound=0.0)
    setting(real, "outer_momentum", "Its Nesterov momentum.", lower_bound=0.0, upper_bound=1.0)
    setting(integer, "rank", "The rank of the factors that stand for a gradient.")


def _row_limits(items: list[str]) -> dict[str, int]:
    limits = {}
    for item in items:
        name, _, rows = item.rpartition("=")
        if not (name and rows.isdecimal()):
            raise ValueError(f"--sparse_rows has {item!r}. Write NAME=ROWS, as embed.embedding=64.")
        limits[name] = int(rows)
    return limits


def settings(flags: absl_flags.FlagValues) -> dict[str, Any]:
    """Returns "strategy" and the value of each flag that applies to it."""
    spelling = flags.strategy.lower().replace("_", "").replace("-", "")  # LocalSGD is local_sgd.
    names = [*_STRATEGIES, AUTO]
    name = next((n for n in names if n.replace("_", "") == spelling), None)
    if name is None:
        raise ValueError(
            f"There is no strategy {flags.strategy!r}. Choose one of {', '.join(names)}."
        )
    defaults = {} if name == AUTO else _STRATEGIES[name][1]
    given = {flag: v for flag in _SETTINGS if (v := getattr(flags, flag)) is not None}
    for flag in given:
        if flag not in defaults:
            raise ValueError(
                f"--{flag} does not apply to --strategy={name}, which takes "
                f"{', '.join(f'--{other}' for other in defaults) or 'no other flag'}."
            )
    if "sparse_rows" in given:
        given["sparse_rows"] = _row_limits(given["sparse_rows"])
    return {"strategy": name, **defaults, **given}


def among(run_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of a run's settings that `build` takes."""
    name = run_settings["strategy"]
    return {"strategy": name} | {flag: run_settings[flag] for flag in _STRATEGIES[name][1]}


def describe(strategy: "jaxdist.Strategy") -> dict[str, Any]:
    """Returns the settings from which `build` makes a strategy that `choose_strategy` gave."""
    name = next(n for n, (cls, _) in _STRATEGIES.items() if cls == type(strategy).__name__)
    values = {flag: getattr(strategy, flag) for flag in _STRATEGIES[name][1]}
    wire_dtype = values["wire_dtype"]
    return {
        "strategy": name,
        **values,
        "wire_dtype": None if wire_dtype is None else wire_dtype.name,
    }


def build(chosen: Mapping[str, Any], schedule: Callable[[Any], Any]) -> "jaxdist.Strategy":
    """Returns the strategy that `settings` described, for an optimizer on this schedule."""
    arguments = dict(chosen)
    name = arguments.pop("strategy")
    if name == "adaptive_local_sgd":
        arguments["learning_rate"] = schedule
    return getattr(jaxdist, _STRATEGIES[name][0])(**arguments)
