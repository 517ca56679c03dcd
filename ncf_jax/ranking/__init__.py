"""Top-K lists and metrics."""
