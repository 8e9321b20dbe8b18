"""Paddle's collective transpilers. `DistributeTranspiler` chooses among them."""

from jaxdist.fleet._collective import GradAllReduce, LocalSGD, SingleProcessMultiThread

__all__ = ["GradAllReduce", "LocalSGD", "SingleProcessMultiThread"]
