"""Flax models: tables, encoders, scorers and losses."""
