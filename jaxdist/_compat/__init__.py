"""Every use of a private or version-dependent JAX API, one module for each area."""
