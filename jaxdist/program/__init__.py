"""StableHLO programs with named inputs and variables, and the specs that describe them."""

from jaxdist.program._graph import Collective, Op
from jaxdist.program._program import Program, load_program
from jaxdist.program._scopes import module_scopes
from jaxdist.program._spec import InputSpec, Variable

__all__ = [
    "Collective",
    "InputSpec",
    "Op",
    "Program",
    "Variable",
    "load_program",
    "module_scopes",
]
