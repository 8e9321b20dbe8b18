"""Compares two models: their weights' types, or with --run, their outputs and weights' values.

usage: jaxdist compare TRAIN PRUNED [--draw=FILE]
       jaxdist compare A B --run [--feed=[NAME=]FILE]... [--atol=X] [--rtol=X]

Without --run, each is a bundle or a program file, and each weight of PRUNED must be in TRAIN with
the same shape and dtype.

With --run, each is a bundle or an ONNX file. Both run on the same feeds, by default random ones at
two sizes and several scales. Weights and integers must be equal. A float output may differ by 1e-4
of its largest value, or by 5e-2 of it in a model with 16-bit floats. If the models differ, the
first module that does is named, and the exit status is 1.

Examples:
  jaxdist compare run/train_program.mlirbc run/model --draw=model.pdf
  jaxdist compare run/model model.onnx --run --feed=x=rows.csv
"""

from collections.abc import Sequence

from absl import flags as absl_flags

import jaxdist
from jaxdist.cli import _programs
from jaxdist.cli.run import parse_feeds

_FOR_RUN = ("feed", "header", "atol", "rtol", "seed", "batch_size", "size")


def define_flags(flags: absl_flags.FlagValues) -> None:
    _programs.define_function(flags)
    text = "A .pdf, .svg, .png or .dot file to draw PRUNED in, with the differences in red."
    absl_flags.DEFINE_string("draw", None, text, flag_values=flags)
    _programs.define_depth(flags)
    absl_flags.DEFINE_bool("run", False, "Run both, and compare values.", flag_values=flags)
    text = "A feed file, as for `jaxdist run`"
    absl_flags.DEFINE_multi_string("feed", [], text, flag_values=flags)
    absl_flags.DEFINE_bool("header", None, "As for `jaxdist run`.", flag_values=flags)
    text = "In place of the default, allow each value to differ by atol + rtol * abs(A's value)."
    absl_flags.DEFINE_float("atol", None, text, lower_bound=0, flag_values=flags)
    text = "See --atol. If only one of the two is given, the other is 0."
    absl_flags.DEFINE_float("rtol", None, text, lower_bound=0, flag_values=flags)
    absl_flags.DEFINE_integer("seed", 0, "For random feeds.", lower_bound=0, flag_values=flags)
    _programs.define_sizes(flags, "random feeds of one size")


def _compare_values(flags: absl_flags.FlagValues, a: str, b: str) -> bool:
    comparison = jaxdist.inspection.compare_values(
        a,
        b,
        parse_feeds(flags.feed),
        function=flags.function,
        atol=flags.atol,
        rtol=flags.rtol,
        batch_size=flags.batch_size,
        sizes=_programs.sizes(flags),
        seed=flags.seed,
        header=flags.header,
    )
    print(comparison)
    if flags.draw:
        weights = comparison.weights.items()
        _draw(
            flags,
            b,
            {name: d.remark or f"off by {d.largest:.3g}" for name, d in weights if not d.ok},
        )
    return comparison.ok


def _compare_types(flags: absl_flags.FlagValues, train: str, pruned: str) -> bool:
    if given := [name for name in _FOR_RUN if flags[name].present]:
        raise absl_flags.Error(f"--{given[0]} needs --run")
    if any(path.lower().endswith(".onnx") for path in (train, pruned)):
        raise absl_flags.Error("an ONNX file can only be compared by running it: add --run")
    report = jaxdist.inspection.compare(train, pruned, function=flags.function)
    print(report)
    if report.ok:
        print("Only names, shapes and dtypes were compared. --run compares values.")
    if flags.draw:
        _draw(flags, pruned, report.problems)
    return report.ok


def _draw(flags: absl_flags.FlagValues, path: str, marks: dict[str, str]) -> None:
    options = {"depth": flags.depth, "marks": marks, "function": flags.function}
    print(f"Wrote {jaxdist.inspection.draw(path, flags.draw, **options)}")


def run(flags: absl_flags.FlagValues, args: Sequence[str]) -> int:
    a, b = _programs.positional(args, "A", "B")
    return 0 if (_compare_values if flags.run else _compare_types)(flags, a, b) else 1
