"""The models and data of `jaxdist train`, written with jaxdist's public names alone."""

from jaxdist.recipes._classifier import classifier
from jaxdist.recipes._language_model import language_model
from jaxdist.recipes._recipe import Recipe

__all__ = ["Recipe", "classifier", "language_model"]
