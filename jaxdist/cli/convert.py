"""Converts a bundle to ONNX, or a program between text and binary.

usage: jaxdist convert SRC DST [--function=NAME] [--quantize=int8]

If DST ends in .onnx, SRC is a bundle. The model keeps its names and dynamic sizes, and is run
against the bundle at two sizes. If the results differ, nothing is written and the exit status is
1. --quantize=int8 stores the weights of matrix products in 8 bits, and reports how far that moves
the outputs. This needs `pip install 'jaxdist[onnx]'`.

Otherwise SRC is a bundle or any program file, and DST ends in .mlir for text or .mlirbc for binary.
Names and signature are kept. A bundle's gradient is not, since the copy may be edited.

Examples:
  jaxdist convert run/model model.onnx
  jaxdist convert run/model model.mlir
  jaxdist run run/model --program=model.mlir
"""

from collections.abc import Sequence

from absl import flags as absl_flags

import jaxdist
from jaxdist.cli import _programs


def define_flags(flags: absl_flags.FlagValues) -> None:
    _programs.define_function(flags)
    text = "Run an ONNX model against its bundle before writing it. --nocheck skips that."
    absl_flags.DEFINE_bool("check", True, text, flag_values=flags)
    text = "Quantize the weights of an ONNX model's matrix products."
    absl_flags.DEFINE_enum("quantize", None, ["int8"], text, flag_values=flags)


def run(flags: absl_flags.FlagValues, args: Sequence[str]) -> int:
    source, destination = _programs.positional(args, "SRC", "DST")
    if not destination.lower().endswith(".onnx"):
        if flags.quantize:
            raise absl_flags.Error("--quantize needs a DST that ends in .onnx")
        print(f"Wrote {jaxdist.inspection.convert(source, destination, function=flags.function)}")
        return 0
    options = {"function": flags.function, "check": flags.check, "quantize": flags.quantize}
    print(jaxdist.inspection.to_onnx(source, destination, **options))
    return 0
