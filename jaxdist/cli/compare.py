"""Checks that each weight of a pruned program is in the training program, as the same type.

usage: jaxdist compare TRAIN PRUNED [--draw=FILE]

Each is a bundle or a program file. Every missing weight and every other shape or dtype is
listed, and then the exit status is 1.

Example:
  jaxdist compare run/train_program.mlirbc run/model --draw=model.pdf
"""

from collections.abc import Sequence

from absl import flags as absl_flags

import jaxdist
from jaxdist.cli import _programs


def define_flags(flags: absl_flags.FlagValues) -> None:
    text = "A .pdf, .svg, .png or .dot file to draw PRUNED in, with the differences in red."
    absl_flags.DEFINE_string("draw", None, text, flag_values=flags)
    _programs.define_depth(flags)


def run(flags: absl_flags.FlagValues, args: Sequence[str]) -> int:
    train, pruned = map(jaxdist.load_program, _programs.positional(args, "TRAIN", "PRUNED"))
    report = jaxdist.inspection.compare(train, pruned)
    print(report)
    if flags.draw:
        path = jaxdist.inspection.draw(pruned, flags.draw, depth=flags.depth, marks=report.problems)
        print(f"Wrote {path}")
    return 0 if report.ok else 1
