"""What differs between CPUs, GPUs and TPUs. No other part of training asks for a platform."""

from jaxdist.platforms._platform import Platform, Tuning, platform_named, platform_of

__all__ = ["Platform", "Tuning", "platform_named", "platform_of"]
