"""Reads files and frames into `Interactions`. Nothing here imports JAX.

`reading` runs the stages in order: `sources` finds the files, `formats` opens each as a `Table`, `columns`
chooses the user, item, time and value, `staging` copies them to disk, `filtering` tells positives from
negative events, and `numbering` turns ids into rows and applies the returns.
"""
