"""The data model: interactions, ids, splits and the store. It knows nothing of file formats or of JAX."""
