"""Reading, ids, splits and the prepared store. Nothing here imports JAX."""
