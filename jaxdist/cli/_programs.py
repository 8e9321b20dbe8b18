"""What the commands on programs share."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from absl import flags as absl_flags

if TYPE_CHECKING:
    from jaxdist.program import Program

_MAX_CPU_DEVICES = 256


def positional(args: Sequence[str], *names: str) -> Sequence[str]:
    if len(args) != len(names):
        raise absl_flags.Error(f"expected {' '.join(names)}, but got {len(args)} arguments")
    return args


def define_depth(flags: absl_flags.FlagValues) -> None:
    absl_flags.DEFINE_integer(
        "depth",
        None,
        "How many levels of modules to draw; blocks.3 is one level. Beyond the deepest module, "
        "each operation has a box. By default, the most that stays readable.",
        lower_bound=1,
        flag_values=flags,
    )


def define_function(flags: absl_flags.FlagValues) -> None:
    text = "Which function to use, of a bundle that has several."
    absl_flags.DEFINE_string("function", None, text, flag_values=flags)


def define_program(flags: absl_flags.FlagValues) -> None:
    text = "A program file to use in place of the bundle's own."
    absl_flags.DEFINE_string("program", None, text, flag_values=flags)


def define_sizes(flags: absl_flags.FlagValues, purpose: str) -> None:
    text = f"The size of dynamic leading axes, for {purpose}. By default 1."
    absl_flags.DEFINE_integer("batch_size", None, text, lower_bound=1, flag_values=flags)
    text = f"NAME=N: another dynamic size, for {purpose}. By default 8"
    absl_flags.DEFINE_multi_string("size", [], text, flag_values=flags)


def sizes(flags: absl_flags.FlagValues) -> dict[str, int]:
    pairs = [text.partition("=") for text in flags.size]
    if bad := [
        text for text, pair in zip(flags.size, pairs, strict=True) if not pair[2].isdecimal()
    ]:
        raise absl_flags.Error(f"--size takes NAME=N, such as t=32, not {bad[0]!r}")
    return {name: int(size) for name, _, size in pairs}


def load_with_devices(path: str, function: str | None = None) -> "Program | str":
    """Opens a program, and gives JAX as many CPU devices as it runs on. ONNX stays a path."""
    import jax

    from jaxdist.program import is_onnx, load_program

    if is_onnx(path):
        return path
    program = load_program(path, function=function)
    if 1 < program.num_devices <= _MAX_CPU_DEVICES:
        with contextlib.suppress(RuntimeError):  # JAX has started, with devices of its own.
            jax.config.update("jax_num_cpu_devices", program.num_devices)
    return program
