"""StableHLO programs with named inputs and variables, and the specs that describe them."""

from jaxdist.program._drawing import has_graphviz as has_graphviz
from jaxdist.program._drawing import render as render
from jaxdist.program._files import check_signature as check_signature
from jaxdist.program._graph import BRANCHES as BRANCHES
from jaxdist.program._graph import INLINED as INLINED
from jaxdist.program._graph import TERMINATORS as TERMINATORS
from jaxdist.program._graph import Collective, Op
from jaxdist.program._graph import Place as Place
from jaxdist.program._graph import call_target as call_target
from jaxdist.program._graph import callee as callee
from jaxdist.program._graph import op_type as op_type
from jaxdist.program._paths import local_path as local_path
from jaxdist.program._paths import read_json as read_json
from jaxdist.program._paths import write_whole as write_whole
from jaxdist.program._program import Program, load_program
from jaxdist.program._program import Source as Source
from jaxdist.program._program import as_program as as_program
from jaxdist.program._program import bundle_program as bundle_program
from jaxdist.program._program import is_bundle_path as is_bundle_path
from jaxdist.program._runner import precision as precision
from jaxdist.program._scopes import enter as enter
from jaxdist.program._scopes import module_scopes
from jaxdist.program._signature import DAMAGE as DAMAGE
from jaxdist.program._signature import Signature as Signature
from jaxdist.program._signature import check_shapes as check_shapes
from jaxdist.program._signature import conform as conform
from jaxdist.program._signature import difference as difference
from jaxdist.program._signature import evaluate as evaluate
from jaxdist.program._signature import holds as holds
from jaxdist.program._spec import InputSpec, Variable
from jaxdist.program._spec import as_dtype as as_dtype
from jaxdist.program._spec import dtype_name as dtype_name
from jaxdist.program._spec import input_variables as input_variables
from jaxdist.program._spec import is_key as is_key
from jaxdist.program._spec import symbols as symbols
from jaxdist.program._spec import type_text as type_text
from jaxdist.program._text import byte_size as byte_size
from jaxdist.program._text import counted as counted
from jaxdist.program._text import printable as printable
from jaxdist.program._text import total_bytes as total_bytes

# What users see. The names imported with `as` are for jaxdist's other packages.
__all__ = [
    "Collective",
    "InputSpec",
    "Op",
    "Program",
    "Variable",
    "load_program",
    "module_scopes",
]
