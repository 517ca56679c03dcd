"""Brings each stored manifest up to the newest format as it is read, so that no other module knows an old one."""

from typing import Any

Manifest = dict[str, Any]


def reranker(manifest: Manifest) -> Manifest:
    """Format 2 lists the signals, each with the least number of candidates that it proposes."""
    if manifest["format"] < 2:
        signals = {"model": 100, "history": 120, "covisits": 50, "demand": 50, "items": 0, "similarity": 0}
        manifest = manifest | {"format": 2, "signals": signals}
    return manifest


def store(manifest: dict[str, Any]) -> dict[str, Any]:
    """A `store.json`. Format 2 added the events and 3 the negative events, whose arrays any store may lack."""
    return manifest | {"read_config": {"time_region": None} | manifest["read_config"]}


def split(manifest: dict[str, Any]) -> dict[str, Any]:
    """A `split.json`. Format 2 added the features, 3 the task and the events, and 4 the negative events."""
    task = {"horizon": None, "targets": [], "by_events": False, "repeats": "max", "repeat_time": "first"}
    return {"seed": 0, "features": {}, "task": task} | manifest
