"""Reads files and frames into `Interactions`. Nothing here imports JAX."""
