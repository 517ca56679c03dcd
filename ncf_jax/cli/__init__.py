"""Flags in, text out. Every command is a few lines over the Python interface."""
