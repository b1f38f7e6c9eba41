"""Loaders, samplers and transforms for JAX."""
