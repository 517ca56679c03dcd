"""Brings each stored manifest up to the newest format as it is read, so that no other module knows an old one."""

from typing import Any

Manifest = dict[str, Any]


def reranker(manifest: Manifest) -> Manifest:
    """Format 2 lists the signals, each with the least number of candidates that it proposes."""
    if manifest["format"] < 2:
        signals = {"model": 100, "history": 120, "covisits": 50, "demand": 50, "items": 0, "similarity": 0}
        manifest = manifest | {"format": 2, "signals": signals}
    return manifest
