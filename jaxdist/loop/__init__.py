"""`fit`: the training loop, with resuming, periods, logs and signals."""

from jaxdist.loop._fit import fit

__all__ = ["fit"]
