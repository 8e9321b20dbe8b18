"""Lists a program's inputs, outputs, weights, operations, collectives, FLOPs and memory.

usage: jaxdist inspect PATH [--depth=N] [--json] [--out=DIR] [--function=NAME]

PATH is a bundle, StableHLO text or bytecode, or the bytes of a jax.export.Exported. Each function
of a bundle is listed in turn, but --json, --out and the sizes need --function to choose one.

Examples:
  jaxdist inspect run/model --batch_size=32 --depth=2
  jaxdist inspect run/train_program.mlirbc --out=logs
"""

import json
import sys
from collections.abc import Sequence

from absl import flags as absl_flags

import jaxdist
from jaxdist.cli import _programs


def define_flags(flags: absl_flags.FlagValues) -> None:
    absl_flags.DEFINE_bool("json", False, "Print JSON instead of tables.", flag_values=flags)
    text = "A folder to write ops.log, vars_all.log and vars_persistable.log into."
    absl_flags.DEFINE_string("out", None, text, flag_values=flags)
    text = "Compile the program, for FLOPs and memory. --nocost is quicker."
    absl_flags.DEFINE_bool("cost", True, text, flag_values=flags)
    text = "List FLOPs, weights and activations for this many levels of modules; blocks.3 is one."
    absl_flags.DEFINE_integer("depth", None, text, lower_bound=1, flag_values=flags)
    _programs.define_function(flags)
    _programs.define_sizes(flags, "FLOPs and memory")


def _list(flags: absl_flags.FlagValues, path: str, function: str | None) -> None:
    program = _programs.load_with_devices(path, function)
    summary = jaxdist.inspection.summarize(
        program,
        cost=flags.cost,
        depth=flags.depth,
        batch_size=flags.batch_size,
        sizes=_programs.sizes(flags),
    )
    logs = jaxdist.inspection.write_logs(program, flags.out) if flags.out else []
    print(json.dumps(summary.to_json()) if flags.json else summary)
    if logs:
        print(f"Wrote {', '.join(map(str, logs))}", file=sys.stderr)


def run(flags: absl_flags.FlagValues, args: Sequence[str]) -> int:
    from jaxdist.program import bundles, is_bundle_path

    (path,) = _programs.positional(args, "PATH")
    for_one = flags.function or flags.json or flags.out or flags.size or flags.batch_size
    names = list(bundles.read(path).functions) if is_bundle_path(path) and not for_one else []
    if len(names) < 2:
        _list(flags, path, flags.function)
        return 0
    for name in names:
        print(f"==== Function {name} ====")
        _list(flags, path, name)
        print()
    return 0
