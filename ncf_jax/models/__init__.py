"""Flax models and losses.

Shapes in docstrings use one legend throughout the package: `positives` in a batch, `negatives` of one
positive, `shared` negatives of a batch, `rows` of a table, `width` of a row, and `devices`.
"""
