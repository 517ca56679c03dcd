"""Each command takes its flags by name, and gives its result for programs and for people."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ncf_jax import api, console
from ncf_jax.config.data import SOURCES, FeatureConfig, take_sources
from ncf_jax.config.machine import DeviceConfig
from ncf_jax.config.serving import OWN_MODULES
from ncf_jax.data.interactions import counted
from ncf_jax.errors import DataError, GateError
from ncf_jax.frame import Frame
from ncf_jax.readers.features.reading import for_log
from ncf_jax.readers.item_files import read_ids

if TYPE_CHECKING:
    from ncf_jax.recommender import Recommender

MOST_ROWS_AS_A_TABLE = 1000


class Result(NamedTuple):
    json: dict[str, Any]
    text: str
    status: int = 0


def inspect(data: str, **flags: Any) -> Result:
    described, config = take_sources(flags), FeatureConfig.pick(flags)
    interactions = api.read(data, **{name: flags[name] for name in flags.keys() - vars(config).keys()})
    interactions.verify()
    features = for_log(described, interactions, config)
    return Result(
        interactions.summary() | {SOURCES[side]: read.report for side, read in features.items()},
        "\n".join([interactions.describe(), *(read.describe() for read in features.values())]),
    )


def prepare(data: str, **flags: Any) -> Result:
    interactions = api.prepare(data, **flags)
    return Result(interactions.summary(), interactions.describe())


def train(**flags: Any) -> Result:
    model = api.train(**flags)
    from ncf_jax import recommender
    from ncf_jax.runs import closing

    if advice := _advice(model):
        console.note(advice)
    summary = {"run": flags["out"], "epochs": sum(line["phase"] == "sgd" for line in model.history)}
    try:
        evaluation = closing.evaluate(*recommender.unwrap(model))
    except DataError as error:
        return Result(summary, f"Trained {flags['out']}. It cannot be evaluated: {error}")
    if evaluation is None:
        return Result(summary, f"Trained {flags['out']}. No test data is left to evaluate it on.")
    return Result(summary | evaluation.to_dict(), f"\n{evaluation!r}")


def _advice(model: "Recommender") -> str | None:
    """What the data suggests for the next run."""
    config, split = model.config, model.split
    if split.train.times is None or config["init_from"] or config["preset"] == "auto":
        return None
    events = split.events(users=np.arange(0, len(split.users), len(split.users) // 10_000 + 1))
    repeats, baskets = 1 - len(events.merged()) / max(len(events), 1), events.basket_starts().sum()
    if repeats > 0.1 and not config["horizon"]:
        horizon = "7d" if split.has_dates else "next"
        return (
            f"{repeats:.0%} of these events are repeats. To predict them too, train with --horizon {horizon}."
        )
    is_sequence = baskets > len(events) / 2 and config["horizon"] in (None, "next")
    if is_sequence and (config["preset"], config["user_encoder"]) == ("fast", "id"):
        return "These events come one at a time. To learn from their order, train with --preset next."
    return None


def update(**flags: Any) -> Result:
    from ncf_jax.nightly.update import update

    try:
        outcome = update(**flags)
    except GateError as refusal:
        return Result({"link": flags["link"], "refused": refusal.reasons}, str(refusal), status=1)
    return Result(outcome.to_dict(), repr(outcome))


def status(link: str) -> Result:
    from ncf_jax.nightly import record
    from ncf_jax.nightly.update import status

    days = status(link)
    return Result({"days": list(days)}, record.describe(days))


def evaluate(**flags: Any) -> Result:
    evaluation = _load(flags).evaluate(**flags)
    return Result(evaluation.to_dict(), repr(evaluation))


def compare(**flags: Any) -> Result:
    table = api.compare(flags.pop("runs", []), **flags)
    names = ["groups", "checkpoints", "protocol", "baselines", "list_changes", "differences"]
    names += ["failed"] if {"max_drop", "beat_baselines"} & set(flags) else []
    facts = {name: getattr(table, name) for name in names}
    return Result({"runs": list(table)} | facts, repr(table), status=int(bool(table.failed)))


def profile(**flags: Any) -> Result:
    measured = api.profile(**flags)
    return Result(measured.to_dict(), f"\n{measured!r}")


def recommend(stream_json: bool = False, **flags: Any) -> Result:
    if "users_file" in flags:
        flags["users"] = read_ids(flags.pop("users_file"), flags.get("encoding"))
    model = _load(flags)
    return _lists(model.recommend, model.recommend_to, "users", stream_json, flags)


def similar(stream_json: bool = False, **flags: Any) -> Result:
    model = _load(flags)
    return _lists(model.similar_items, model.similar_items_to, "items", stream_json, flags)


def audience(stream_json: bool = False, k: int = 1000, **flags: Any) -> Result:
    model = _load(flags)
    return _lists(model.audience, model.audience_to, "items", stream_json, flags | {"k": k})


def _lists(
    table: Callable[..., Frame],
    write: Callable[..., int],
    owners: str,
    as_json: bool,
    flags: dict[str, Any],
) -> Result:
    """Prints its own JSON, since the lists need not fit in memory."""
    from ncf_jax.serving.output import Options

    flags |= {name: Path(flags[name]) for name in ("allow", "block") if name in flags}
    if "out" in flags:
        rows = write(**flags)
        summary = json.dumps({"out": flags["out"], "rows": rows})
        return Result({}, summary if as_json else f"Wrote {rows:,} rows to {flags['out']}")
    few = owners in flags and len(flags[owners]) * flags.get("k", 10) <= MOST_ROWS_AS_A_TABLE
    with console.silenced(sys.stdout.isatty()):
        if few and sys.stdout.isatty() and not as_json:
            options = {name: flags[name] for name in flags.keys() - Options._fields}
            return Result({}, table(**options).to_text())
        write(sys.stdout, as_json=as_json, **flags)
    sys.stdout.flush()
    return Result({}, "")


def serve(**flags: Any) -> Result:
    from ncf_jax.server import launch

    launch.serve(**flags)


def export(out: str | None = None, overwrite: bool = False, **flags: Any) -> Result:
    out = out or str(Path(flags["run"]) / "export")
    manifest = _load(flags).export(out, overwrite=overwrite)
    ranks = "ranks as the model does"
    if not manifest["inner_product"]:
        ranks = "does not rank as the model does: use the scorer"
    search = " For an index, use the search vectors." * ("search_vectors" in manifest)
    untrained = " and ".join(
        counted(count, side[:-1]) for side, count in manifest["untrained"].items() if count
    )
    wrote = f"Wrote {out}" + f", without {untrained} that had no training" * bool(untrained)
    return Result({"out": out} | manifest, f"{wrote}. The vectors' inner product {ranks}.{search}")


def _load(flags: dict[str, Any]) -> "Recommender":
    """Takes the run, the checkpoint, the user's own modules and the device flags out of `flags`."""
    names = "checkpoint", *OWN_MODULES, *DeviceConfig.names()
    settings = {name: flags.pop(name) for name in names if name in flags}
    return api.load(flags.pop("run"), **settings)
