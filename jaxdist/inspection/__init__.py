"""Tools for programs and bundles: list, convert, compare, check, run and draw.

Each returns data, and a `jaxdist` command prints it. Where a tool takes a program, it also takes
the path of a program file or a bundle.
"""

from jaxdist.inspection._checks import Report, check, compare
from jaxdist.inspection._differences import Comparison, Difference
from jaxdist.inspection._feeds import read_feed
from jaxdist.inspection._files import convert, draw, write_logs
from jaxdist.inspection._modules import ModuleCost
from jaxdist.inspection._onnx import Conversion, Quantization, to_onnx
from jaxdist.inspection._origin import NonFinite
from jaxdist.inspection._random import random_feeds
from jaxdist.inspection._run import RunResult, run
from jaxdist.inspection._summary import Cost, Summary, summarize
from jaxdist.inspection._values import compare_values

__all__ = [
    "Comparison",
    "Conversion",
    "Cost",
    "Difference",
    "ModuleCost",
    "NonFinite",
    "Quantization",
    "Report",
    "RunResult",
    "Summary",
    "check",
    "compare",
    "compare_values",
    "convert",
    "draw",
    "random_feeds",
    "read_feed",
    "run",
    "summarize",
    "to_onnx",
    "write_logs",
]
