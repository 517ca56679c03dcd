"""The data of a run with `--append`: a day's rows, checked against the old run's and merged with them."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ncf_jax import console, files
from ncf_jax.config.data import K_CORE
from ncf_jax.config.run import Config
from ncf_jax.config.settings import flag
from ncf_jax.data import merging
from ncf_jax.data.features import Features
from ncf_jax.data.interactions import PARTS, Interactions, counted
from ncf_jax.data.splits import Split
from ncf_jax.errors import ConfigError, DataError, warn
from ncf_jax.readers.features import reading
from ncf_jax.runs.transfer import Source


def require_usable(config: Config, has_data: bool) -> None:
    if not config.train.append:
        for name in ("replay", "hold_out"):
            if config.origins[name] == "given":
                raise ConfigError(f"{flag(name)} applies to --append. Add that, or leave it out.")
        return
    if not has_data:
        raise ConfigError("--append needs the DATA with the new rows.")
    for name in K_CORE:
        if getattr(config.read, name) != 1:
            raise ConfigError(
                f"{flag(name)} cannot be applied to the new rows alone. Leave it out with --append."
            )


def merged(day: Interactions, old: Source, hold_out: float) -> Interactions:
    _require_alike(day, old)
    if day.fingerprint() in old.run.lineage.logs:
        raise DataError(
            f"{old.run.path} has the rows of {day.source} already. Append the next day's, or go on with that run "
            "as it is."
        )
    day = _without_latest(day, hold_out) if hold_out else day
    if old.split.train.values is not None and day.pairs.values is None:  # all are 1, and looked like labels
        day = replace(day, pairs=replace(day.pairs, values=np.ones(len(day), np.float32)))
        day = replace(
            day,
            kept_events=day.kept_events
            and replace(day.kept_events, values=np.ones(len(day.kept_events), np.float32)),
        )
    users, items = old.split.users.rows(day.users), old.split.items.rows(day.items)
    if (items < 0).all():
        warn(f"{old.run.path} knows none of the items of {day.source}. Check its columns with `ncf inspect`.")
    found, same, _ = merging.found_in(old.split, PARTS, day.pairs, users, items)
    if old.split.train.times is not None and same.any() and day.read_config.repeats != "max":
        warn(
            f"{counted(int(same.sum()), 'interaction')} of {day.source} are in {old.run.path} with the same time, "
            f"and --repeats {day.read_config.repeats} counts them twice. Append only rows that are new."
        )

    # The files stay mapped after their folder is gone.
    with files.writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory(prefix="ncf-") as scratch:
        whole = merging.merged(old.split, day, Path(scratch) / "merged")
    had = sum(len(old.split.entries(part)) for part in PARTS)
    if day.read_config.repeats == "max" and (
        len(whole.kept_events) == had if whole.kept_events else same.all()
    ):
        raise DataError(f"{old.run.path} has every interaction of {day.source} already, so nothing is new.")
    repeats = int(np.count_nonzero(found))
    console.note(
        f"Appended to {old.run.path}: {counted(len(day) - repeats, 'new pair')} and {counted(repeats, 'repeat')}, "
        f"which makes {len(whole):,}"
    )
    return whole


def _without_latest(day: Interactions, share: float) -> Interactions:
    """The cut falls between two times, so it divides no basket. Where all have one date, it divides the users."""
    events = day.events()
    if events.times is None:
        raise DataError(f"--hold-out needs times, and {day.source} has none. Check --time-col.")
    if (first := events.times.min()) < events.times.max():
        cut = np.quantile(events.times, 1 - share, method="higher")
        kept, which = events.where((events.times < cut) | (events.times == first)), "the latest"
    else:
        is_kept = np.random.default_rng(0).permutation(len(day.users)) >= int(share * len(day.users))
        kept, which = events.where(is_kept[events.users()]), "some users'"
    console.note(f"Held out for the gate: {which} {counted(len(events) - len(kept), 'row')} of {day.source}")
    pairs = kept.merged(day.read_config.repeats, day.read_config.repeat_time)
    return replace(day, pairs=pairs, kept_events=day.kept_events and kept)


def with_new_pairs(split: Split, old: Source) -> Split:
    """Marks the pairs that the old run has not learnt, or has learnt with another time or value."""
    rows = old.split.users.rows(split.users), old.split.items.rows(split.items)
    first, *others = (
        part.bare().where(~merging.found_in(old.split, old.choice.trained_on, part, *rows).same)
        for part in (split.train, split.validation, split.test)
    )
    return replace(split, new=first.union(*others))


def is_partial(source: Any, old: Features, encoding: str | None) -> bool:
    """Whether a file or frame of features leaves out ids that have some."""
    given, _ = reading.read(source, old.of, None, encoding, like=old.schema)
    return bool((given.ids.rows(old.ids) < 0).any())


def _require_alike(day: Interactions, old: Source) -> None:
    if day.parts is not None:
        raise DataError(
            f"{day.source} is a ready split, and --append takes a plain log. Name its train file."
        )
    for name, column in (("times", "--time-col"), ("values", "--value-col")):
        is_given = getattr(day.pairs, name) is not None or (
            name == "values" and day.summary()["columns"]["value"]
        )
        if getattr(old.split.train, name) is not None and not is_given:
            raise DataError(
                f"The data of {old.run.path} has {name}, and {day.source} has none. Name their column with {column}."
            )
    if old.split.task.targets and not day.event_types:
        raise DataError(
            f"{old.run.path} predicts {' and '.join(old.split.task.targets)}, and {day.source} has no event types. "
            "Name their column with --event-col."
        )
    for name in ("repeats", "repeat_time"):
        if (ours := getattr(day.read_config, name)) != (theirs := getattr(old.run.config.read, name)):
            raise ConfigError(
                f"{old.run.path} merged repeated rows by {flag(name)} {theirs}, and {day.source} is read with "
                f"{ours}. Read it in the same way, or train on the whole log without --append."
            )
