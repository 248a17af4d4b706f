"""Networks, inference and checkpoint loading. The only part of `trackway` that needs JAX."""
