"""The models and data of `jaxdist train`, built on public names and `jaxdist.tables`."""

from jaxdist.recipes._classifier import classifier
from jaxdist.recipes._language_model import language_model
from jaxdist.recipes._recipe import Recipe

__all__ = ["Recipe", "classifier", "language_model"]
