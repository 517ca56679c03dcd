"""What the scripts in `experiments/` share, and the other tools that they time ncf_jax against."""
