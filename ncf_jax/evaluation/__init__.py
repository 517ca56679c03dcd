"""Protocols, candidates, metrics, statistics and comparisons."""
