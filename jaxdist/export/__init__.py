"""Turns a model into a bundle that runs anywhere without its source, and loads one."""

from jaxdist.export._load import chosen_programs as chosen_programs
from jaxdist.export._load import load
from jaxdist.export._loaded import LoadedFunction, LoadedModel
from jaxdist.export._prune import output_positions as output_positions
from jaxdist.export._save import save
from jaxdist.export._static import StaticFunction, to_static
from jaxdist.export._variables import Variables
from jaxdist.export._weights import mismatches as mismatches
from jaxdist.export._weights import read_weights as read_weights

# What users see. The names imported with `as` are for jaxdist's other packages.
__all__ = [
    "LoadedFunction",
    "LoadedModel",
    "StaticFunction",
    "Variables",
    "load",
    "save",
    "to_static",
]
