"""Checks the data and the features that a stored run is given again, and mends its split from them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ncf_jax.config.data import SOURCES, ReadConfig
from ncf_jax.config.run import START_ANEW, Config
from ncf_jax.config.settings import flag
from ncf_jax.data.demo import SHOP_REPEATS, demo
from ncf_jax.data.features import Features
from ncf_jax.data.interactions import Interactions, counted
from ncf_jax.data.splits import Split
from ncf_jax.errors import ConfigError, DataError, warn
from ncf_jax.files import DamagedError
from ncf_jax.readers.features import reading
from ncf_jax.runs.folder import Run, facts_of
from ncf_jax.runs.warm_start import FILTERS, WarmStart


def demo_for(config: Config) -> Interactions:
    """The data of a run that was given none."""
    return demo(repeats=SHOP_REPEATS * (config.train.preset == "auto" or bool(config.split.horizon)))


def reading_flags(run: Run, source: Any) -> dict[str, Any]:
    """The run's own that apply to this source. The same log in another file may have other columns."""
    is_same = isinstance(source, str | Path) and str(source) == run.data["source"]
    names = ReadConfig.names() if is_same or run.config.train.append else FILTERS
    return {name: getattr(run.config.read, name) for name in names}


def require_same_data(run: Run, data: Interactions) -> None:
    facts = facts_of(data)
    # Only a run that holds out single events depends on more than the pairs.
    names = ["fingerprint", *["events"] * bool(run.config.split.horizon or run.config.split.target)]
    if all(facts[name] == run.data[name] for name in names):
        return
    differences = "".join(
        f"\n  {name}: the run has {run.data[name]}, not {value}"
        for name, value in facts.items()
        if name != "synthetic" and value != run.data.get(name, value)
    )
    raise DataError(
        f"This run was trained on other data:{differences}\n{START_ANEW} "
        f"To resume it on the data that it stored, leave out DATA. "
        f"To go on from it with new data, use --init-from {run.path} and another --out."
    )


def split_of(run: Run, data: Interactions | None, features: dict[str, Any]) -> tuple[Split, bool]:
    """The run's split, and whether it was found whole. `features` holds the given files or frames."""
    try:
        split = run.split()
    except DamagedError as damage:
        if data is None and run.data["synthetic"]:
            data = demo_for(run.config)
        if data is None or data.fingerprint() != run.data["fingerprint"]:
            raise
        split = WarmStart.reopen(run).split(data, features, run.config)
        if not run.has(split):
            remedy = " Give the same feature files too." * bool(run.data.get("features"))
            raise DamagedError(
                f"{damage.__cause__}, and splitting the data again gives another split.{remedy}"
            ) from damage
        if run.checkpoints().steps():
            warn(f"{damage.__cause__}. Writing it again from the data.")
        return split, False
    _require_same_features(run, split.features, features)
    return split, True


def _require_same_features(run: Run, stored: Mapping[str, Features], given: Mapping[str, Any]) -> None:
    for side, source in given.items():
        if side not in stored:
            raise ConfigError(
                f"This run was started without {flag(SOURCES[side])}. {START_ANEW} To add features to its model, "
                f"use --init-from {run.path} and another --out."
            )
        # An append may have been given the features of only some ids.
        old, is_append = stored[side], run.config.train.append
        config = None if is_append else run.config.features
        new, _ = reading.read(source, side, config, run.config.read.encoding, like=old.schema)
        if difference := _difference(old, old.updated(new) if is_append else new):
            raise DataError(
                f"This run was trained with other {flag(SOURCES[side])}: {difference}. {START_ANEW} To go on from "
                f"it with new features, use --init-from {run.path} and another --out."
            )


def _difference(old: Features, new: Features) -> str | None:
    noun = old.of.removesuffix("s")
    if added := [name for name, row in zip(new.ids, old.ids.rows(new.ids), strict=True) if row < 0]:
        return f"it lacks {counted(len(added), noun)}, such as {added[0]!r}"
    new = new.aligned(old.ids)
    if new.fingerprint() == old.fingerprint():
        return None
    if values := set(old.schema.values) ^ set(new.schema.values):
        index, _, value = max(values, key=len).partition(":")
        return f"the values of {old.schema.columns[int(index)].name!r} differ, as in {value or 'rare ones'!r}"
    changed = (old.numbers != new.numbers).any(axis=1)
    for first, second in ((old.entries, new.entries), (new.entries, old.entries)):
        changed[first.users()[~second.contains(first.users(), first.items)]] = True
    if not changed.any():
        return f"it had {old.report['ids']:,} {old.of} in {old.report['source']}, not {new.report['ids']:,}"
    return f"they differ for {counted(int(changed.sum()), noun)}, such as {old.ids[int(changed.argmax())]!r}"
