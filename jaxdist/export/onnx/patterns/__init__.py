"""Rewrites the graph that the rules made into the one that runtimes expect.

The rules map each operation by itself, so a runtime finds no layer in their graph. Here small
patterns put the layers back together. A pattern takes a `Term`, and returns one that is equal in
real arithmetic, or None. Each stage applies its patterns from the inputs to the outputs.
"""

from jaxdist.export.onnx.patterns import (
    _activations,
    _attention,
    _convolutions,
    _indices,
    _norms,
    _sizes,
    _tidying,
)
from jaxdist.export.onnx.patterns._activations import as_output
from jaxdist.export.onnx.patterns._reading import read
from jaxdist.export.onnx.patterns._terms import Term, Terms
from jaxdist.export.onnx.patterns._writing import Writer

__all__ = ["STAGES", "TIDYING", "Term", "Terms", "Writer", "as_output", "read"]

TIDYING = (*_sizes.PATTERNS, *_tidying.PATTERNS)
STAGES = (
    (*TIDYING, *_norms.STATISTICS, *_indices.PATTERNS),
    (*TIDYING, *_norms.PATTERNS, *_activations.PATTERNS, _indices.filled_rows),
    (*TIDYING, *_attention.PRODUCTS),
    (*TIDYING, *_attention.PATTERNS, *_convolutions.LAYOUT),
    (*TIDYING, *_convolutions.PATTERNS, _activations.doubled_and_halved),
    (*TIDYING, _tidying.transpose_of_ones),
    (*_norms.SPELLINGS, *_activations.SPELLINGS, *_attention.SPELLINGS),
)
