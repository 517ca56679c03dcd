"""Reads a table with a row for each item or user into `Features`."""
