"""What this host has to share among its processes: addresses, GPUs and cores."""

from jaxdist.cluster.host import gpus, network, tuning

__all__ = ["gpus", "network", "tuning"]
