"""Turns a model into a bundle that runs anywhere without its source, and loads one."""

from jaxdist.export._loaded import LoadedModel, load
from jaxdist.export._save import save
from jaxdist.export._static import StaticFunction, to_static

__all__ = ["LoadedModel", "StaticFunction", "load", "save", "to_static"]
