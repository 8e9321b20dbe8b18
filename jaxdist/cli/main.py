"""Chooses a command, parses its flags, and turns a user's mistake into one message.

A command is a module of this package. Its docstring is its help, `define_flags(flags)` defines
its flags on the `FlagValues` given, and `run(flags, args)` returns the exit status. One that
passes arguments on to another program also has `parse(flags, argv)`, which returns `args`.
Commands import JAX inside `run`, so that help comes at once.
"""

import importlib
import sys
import textwrap
from collections.abc import Sequence
from typing import NoReturn

from absl import flags as absl_flags

import jaxdist

_COMMANDS = {
    "train": "Train a model on all devices and export it.",
    "launch": "Run a script as several processes, on one host or many.",
    "inspect": "List a program's inputs, weights, operations and collectives.",
    "convert": "Convert a bundle to ONNX, or a program between text and binary.",
    "compare": "Compare two models' weights, and with --run their outputs.",
    "check": "Check a bundle's weights.",
    "run": "Run a bundle or program on feed files or random feeds.",
    "draw": "Draw a program as .pdf, .svg or .dot.",
}
_ABSL_REPEAT = ";\n    repeat this option to specify a list of values"


class _HelpRequested(Exception):
    pass


class _HelpFlag(absl_flags.BooleanFlag):
    """Ends parsing, so that help needs none of the required flags."""

    def __init__(self) -> None:
        super().__init__("help", False, "Show this help.", short_name="h")

    def parse(self, argument: object) -> None:
        raise _HelpRequested


def _overview() -> str:
    rows = "\n".join(f"  {name:<9}{summary}" for name, summary in _COMMANDS.items())
    return (
        f"usage: jaxdist COMMAND [flags]\n\n{rows}\n\n"
        "Example:\n  jaxdist train --workdir=run\n\n"
        "`jaxdist COMMAND --help` describes a command; `jaxdist --version` prints the version."
    )


def _flag_help(flags: absl_flags.FlagValues) -> str:
    lines = ["Flags:"]
    for flag in dict.fromkeys(flags[name] for name in flags):
        is_shown = flag.default is not False and flag.default not in (None, [])
        default = f" (default: {flag.default})" if is_shown else ""
        text = (flag.help or "").replace(_ABSL_REPEAT, ". May be repeated.")
        lines.append(f"  {'-' if len(flag.name) == 1 else '--'}{flag.name}{default}")
        lines.append(textwrap.indent(textwrap.fill(text, 90), " " * 6))
    return "\n".join(lines)


def _run_command(name: str, argv: Sequence[str]) -> int:
    command = importlib.import_module(f"jaxdist.cli.{name}")
    flags = absl_flags.FlagValues()
    command.define_flags(flags)
    absl_flags.DEFINE_flag(_HelpFlag(), flags)
    try:
        parse = getattr(command, "parse", None)
        args = parse(flags, argv) if parse else flags([name, *argv])[1:]
    except _HelpRequested:
        print(f"{command.__doc__}\n{_flag_help(flags)}")
        return 0
    return command.run(flags, args)


def run(argv: Sequence[str]) -> int:
    """Returns 0 on success, 1 if a check or a worker failed, and 2 for bad usage or input."""
    name = argv[0] if argv else ""
    if name in ("-h", "--help", "help"):
        print(_overview())
        return 0
    if name == "--version":
        print(f"jaxdist {jaxdist.__version__}")
        return 0
    if name not in _COMMANDS:
        problem = f"jaxdist: there is no command {name!r}.\n\n" if name else ""
        print(problem + _overview(), file=sys.stderr)
        return 2
    try:
        return _run_command(name, argv[1:])
    except absl_flags.Error as error:
        status, message = 2, f"{error} (see `jaxdist {name} --help`)"
    except (FloatingPointError, TimeoutError) as error:
        status, message = 1, str(error)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        status, message = 2, str(error)
    except MemoryError:
        status, message = 2, "memory ran out. Give a smaller file, model or --batch_size."
    except KeyboardInterrupt:
        status, message = 130, "interrupted."
    print(f"jaxdist {name}: {message}", file=sys.stderr)
    return status


def main() -> NoReturn:
    sys.exit(run(sys.argv[1:]))
