"""Brings each stored manifest up to the newest format as it is read, so that no other module knows an old one."""

from typing import Any

Manifest = dict[str, Any]


def reranker(manifest: Manifest) -> Manifest:
    """Format 2 lists the signals, each with the least number of candidates that it proposes."""
    if manifest["format"] < 2:
        signals = {"model": 100, "history": 120, "covisits": 50, "demand": 50, "items": 0, "similarity": 0}
        manifest = manifest | {"format": 2, "signals": signals}
    return manifest


def store(manifest: Manifest) -> Manifest:
    """A `store.json`. Format 2 added the events and 3 the negative events, whose arrays any store may lack."""
    return manifest | {"read_config": dict.fromkeys(["time_region", "basket_col"]) | manifest["read_config"]}


def split(manifest: Manifest) -> Manifest:
    """A `split.json`. Format 2 added the features, 3 the task and the events, and 4 the negative events."""
    task: Manifest = {
        "horizon": None,
        "targets": [],
        "by_events": False,
        "repeats": "max",
        "repeat_time": "first",
    }
    return {"seed": 0, "features": {}, "task": task} | manifest


# What a run did before each of these settings existed.
_SETTINGS: Manifest = {
    **dict.fromkeys(["event_col", "events", "horizon", "target", "temperature", "time_region", "basket_col"]),
    **dict.fromkeys(["feature_cols", "feature_kinds", "iterations", "alpha", "ridge", "epoch_size"]),
    **dict.fromkeys(["item_bias", "rerank", "append", "catch_up"], False),
    **{"start": "random", "repeats": "max", "repeat_time": "first", "items": "all", "min_feature_count": 2},
    **{"user_encoder": "id", "max_history": 128, "encoder_blocks": 2, "encoder_rate": 0.2},
    **{"group_size": 1, "id_dropout": 0.1, "feature_slots": 16, "embedding_dropout": 0.0},
    **{
        "weight_decay": 0.0001,
        "beta2": 0.999,
        "exchange_precision": "float32",
        "replay": 4.0,
        "hold_out": 0.0,
    },
}


def run(manifest: Manifest) -> Manifest:
    """A `config.json`. Format 2 added encoders and features, 3 the lineage and the re-ranker, and 4 the phases."""
    manifest = {"origins": {}, "saved": None} | manifest | {"settings": _SETTINGS | manifest["settings"]}
    if manifest["format"] < 3:
        _add_lineage(manifest)
    if manifest["format"] < 4:
        _add_phases(manifest)
    return manifest


def checkpoint(manifest: Manifest) -> Manifest:
    """A `checkpoint.json`. In format 2 each line of the history names its phase."""
    if manifest["format"] < 2:
        progress = manifest["progress"]
        progress["history"] = [{"phase": "sgd"} | line for line in progress["history"]]
        del progress["finished"]
    return manifest


def _add_lineage(manifest: Manifest) -> None:
    plan, data, settings = manifest["plan"], manifest["data"], manifest["settings"]
    for batching in filter(None, [plan.get("refit"), plan["search"]]):
        plan["schedule_epochs"] = batching.pop("schedule_epochs")
    # An append lowered the rate of cosine scores to this, and kept no record of the earlier one.
    is_lowered = settings["append"] and settings["temperature"] and settings["learning_rate"] == 0.003
    manifest["lineage"] = {
        "sources": plan.pop("sources"),
        "logs": [*data.pop("earlier", []), *filter(None, [data.get("fingerprint")])],
        "learning_rate": None if is_lowered else settings["learning_rate"],
    }


def _add_phases(manifest: Manifest) -> None:
    plan, settings, saved = manifest["plan"], manifest["settings"], manifest["saved"]
    rates, schedule_epochs = plan.pop("learning_rates", {}), plan.pop("schedule_epochs")
    search, refit = plan.pop("search"), plan.pop("refit", None)
    shrinks = {"shrinks": manifest["format"] > 1}
    manifest["data"].pop("corrected", None)

    def trained(name: str, start: str, batching: Manifest, rate: float | None, **more: Any) -> list[Manifest]:
        options = {"batching": batching, "learning_rate": rate, "schedule_epochs": schedule_epochs}
        first = {"kind": "start", "name": start, "has_checkpoints": False, "options": shrinks}
        return [first, {"kind": "sgd", "name": name, "after": start, "options": options} | more]

    length = {"length": settings["epochs"], "patience": settings["patience"]}
    phases = trained("checkpoints", "start", search, rates.get("search"), **length)
    if settings["rerank"]:
        phases.append({"kind": "re-ranker", "name": "re-ranker", "has_checkpoints": False})
    if refit:
        parts = ["train", "validation", "test"][: 3 if settings["refit"] == "all" else 2]
        phases += trained(
            "refit", "refit-start", refit, rates.get("refit"), parts=parts, refits="checkpoints"
        )
    plan["phases"] = (
        [{"kind": "saved", "name": "checkpoints", "parts": saved["trained_on"]}] if saved else phases
    )
    plan["is_finished"] = True  # unless its checkpoints say otherwise
    manifest["saved"] = saved and saved["reason"]
