"""The arguments of a trainer, checked. Only planning reads them."""

from jaxdist.options._options import LossFn, Options, call_loss, keywords_of, require_loss_fn
from jaxdist.options._trainable import trained_names

__all__ = ["LossFn", "Options", "call_loss", "keywords_of", "require_loss_fn", "trained_names"]
