"""Neural Collaborative Filtering in JAX."""
