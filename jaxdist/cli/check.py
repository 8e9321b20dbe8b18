"""Checks a bundle's weights against its program's shapes and dtypes, and for NaN or infinity.

usage: jaxdist check BUNDLE [--function=NAME] [--program=FILE]

Every problem is listed, and then the exit status is 1.

Example:
  jaxdist check run/model
"""

from collections.abc import Sequence

from absl import flags as absl_flags

import jaxdist
from jaxdist.cli import _programs


def define_flags(flags: absl_flags.FlagValues) -> None:
    _programs.define_function(flags)
    _programs.define_program(flags)


def run(flags: absl_flags.FlagValues, args: Sequence[str]) -> int:
    (bundle,) = _programs.positional(args, "BUNDLE")
    report = jaxdist.inspection.check(bundle, program=flags.program, function=flags.function)
    print(report)
    return 0 if report.ok else 1
