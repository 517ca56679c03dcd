"""Loader, sampler, step and epoch loop."""
