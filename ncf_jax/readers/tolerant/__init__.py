"""Parsers for text as people and spreadsheets leave it.

These are the only heuristics that look at raw text. A new guess can change how an existing file is read, so
prefer a flag, a warning or an error.
"""
