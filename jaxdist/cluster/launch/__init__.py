"""Starts one node's workers, passes their output and signals on, and restarts them."""

from jaxdist.cluster.launch._launcher import LaunchConfig, launch

__all__ = ["LaunchConfig", "launch"]
