"""The HTTP service of `ncf serve`."""
