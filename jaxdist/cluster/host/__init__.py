"""This host: its processes, and the addresses, GPUs and cores that they share."""

from jaxdist.cluster.host import ancestry, gpus, network, tuning

__all__ = ["ancestry", "gpus", "network", "tuning"]
