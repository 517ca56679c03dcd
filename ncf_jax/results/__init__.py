"""What users get back: frames of rows, their files, and evaluations. Nothing here imports JAX."""
