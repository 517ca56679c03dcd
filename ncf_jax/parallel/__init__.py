"""Devices and processes, the only `pmap` call, and the kinds of table."""
