"""Converts a program between text and binary.

usage: jaxdist convert SRC DST

SRC is a bundle or any program file. DST ends in .mlir for text or .mlirbc for binary. Names and
signature are kept. A bundle's gradient is not, since the copy may be edited.

Example:
  jaxdist convert run/model model.mlir
  jaxdist run run/model --program=model.mlir
"""

from collections.abc import Sequence

from absl import flags as absl_flags

import jaxdist
from jaxdist.cli import _programs


def define_flags(flags: absl_flags.FlagValues) -> None:
    """The suffix of DST says it all."""


def run(flags: absl_flags.FlagValues, args: Sequence[str]) -> int:
    source, destination = _programs.positional(args, "SRC", "DST")
    print(f"Wrote {jaxdist.inspection.convert(source, destination)}")
    return 0
