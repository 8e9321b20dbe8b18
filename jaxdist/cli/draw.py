"""Draws a program, with one box for each module and the shapes on the edges.

usage: jaxdist draw PATH OUT.pdf|.svg|.png|.dot [--depth=N] [--function=NAME]

PATH is a bundle or any program file. All formats but .dot need Graphviz.

Example:
  jaxdist draw run/model model.pdf --depth=2
"""

from collections.abc import Sequence

from absl import flags as absl_flags

import jaxdist
from jaxdist.cli import _programs


def define_flags(flags: absl_flags.FlagValues) -> None:
    _programs.define_depth(flags)
    _programs.define_function(flags)


def run(flags: absl_flags.FlagValues, args: Sequence[str]) -> int:
    source, path = _programs.positional(args, "PATH", "OUT")
    written = jaxdist.inspection.draw(source, path, depth=flags.depth, function=flags.function)
    print(f"Wrote {written}")
    return 0
