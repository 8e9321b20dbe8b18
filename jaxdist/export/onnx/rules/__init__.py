"""The table of rules: how each StableHLO operation is written in ONNX's operators, by family.

A rule takes an `HloOp` and returns its results, or raises `Unsupported`. A custom call is
listed under its target, and a composite under its name. A composite with no rule is inlined. An
operation on complex numbers has a rule of its own, such as `multiply:complex64`.
"""

from jaxdist.export.onnx.rules import (
    _complex,
    _control,
    _conversions,
    _elementwise,
    _indexing,
    _linalg,
    _products,
    _reductions,
    _shapes,
    _sorting,
    _windows,
)

RULES = {
    **_complex.RULES,
    **_control.RULES,
    **_conversions.RULES,
    **_elementwise.RULES,
    **_indexing.RULES,
    **_linalg.RULES,
    **_products.RULES,
    **_reductions.RULES,
    **_shapes.RULES,
    **_sorting.RULES,
    **_windows.RULES,
}
