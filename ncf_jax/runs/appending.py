"""A day's rows and features, checked against an old run's, and for `--append` merged with them."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ncf_jax import console, files
from ncf_jax.config.data import K_CORE, FeatureConfig
from ncf_jax.config.run import Config
from ncf_jax.config.settings import flag
from ncf_jax.data import merging
from ncf_jax.data.events import Events, are_dates
from ncf_jax.data.features import Features
from ncf_jax.data.interactions import COPY, PARTS, Interactions, counted, strays
from ncf_jax.data.splits import Split
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.errors import ConfigError, DataError, warn
from ncf_jax.readers.features import reading
from ncf_jax.runs.folder import Run
from ncf_jax.runs.transfer import Source

_COMPARED_IDS = 20_000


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
    require_alike(day, old.run, old.split)
    if problem := respelling(day, old.split):
        raise DataError(f"{problem} If these are different ids, train on the whole log without --append.")
    # The fingerprint does not cover negative events. With times, merging shows whether anything is new.
    is_covered = len(day) and not (day.negative_events and day.pairs.times is not None)
    if is_covered and day.fingerprint() in old.run.lineage.logs:
        raise DataError(
            f"{old.run.path} has the rows of {day.source} already. Append the next day's, or go on with that run "
            "as it is."
        )
    day = _without_latest(day, hold_out) if hold_out else day
    users, items = old.split.users.rows(day.users), old.split.items.rows(day.items)
    if len(items) and (items < 0).all():
        warn(f"{old.run.path} knows none of the items of {day.source}. Check its columns with `ncf inspect`.")

    # The files stay mapped after their folder is gone.
    with files.writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory(prefix="ncf-") as scratch:
        whole = merging.merged(old.split, day, Path(scratch) / "merged")
    known = whole.report.left_out.get(COPY, 0)
    if not merging.count_new(whole):
        raise DataError(f"{old.run.path} has every interaction of {day.source} already, so nothing is new.")
    remark = strays(whole.entries.times)
    if remark and day.entries.times.max(initial=0) == whole.entries.times.max():
        # A small day that comes whole after a pause need not be wrong.
        tell = warn if strays(day.entries.times) else console.note
        tell(f"With {day.source}, {remark}. Check their times.")
    repeats = int(np.count_nonzero(merging.found_in(old.split, PARTS, day.pairs, users, items).pair))
    console.note(
        f"Appended to {old.run.path}: {counted(len(day) - repeats, 'new pair')} and {counted(repeats, 'repeat')}, "
        f"which makes {len(whole):,}"
        + f". Left out: {counted(known, 'row')} that it had already"
        * bool(known)
    )
    return whole


def _without_latest(day: Interactions, share: float) -> Interactions:
    """The cut falls between two times, so it divides no basket. Where all have one date, it divides the users."""
    events = day.events()
    if events.times is None:
        raise DataError(f"--hold-out needs times, and {day.source} has none. Check --time-col.")
    if not len(events):
        return day
    first, cut = events.times.min(), np.quantile(events.times, 1 - share, method="higher")
    is_kept = np.random.default_rng(0).permutation(len(day.users)) >= int(share * len(day.users))
    is_by_time = first < events.times.max()

    def earlier(log: Any, users: Vocabulary) -> Events:
        if is_by_time:
            return log.where((log.times < cut) | (log.times == first))
        return log.where(is_kept[day.users.rows(users)][log.users()])

    kept, negative = earlier(events, day.users), day.negative_events
    which = "the latest" if is_by_time else "some users'"
    console.note(f"Held out for the gate: {which} {counted(len(events) - len(kept), 'row')} of {day.source}")
    return replace(
        day,
        pairs=kept.merged(day.read_config.repeats, day.read_config.repeat_time),
        kept_events=day.kept_events and kept,
        negative_events=negative and negative._replace(events=earlier(negative.events, negative.users)),
    )


def with_new_pairs(split: Split, old: Source) -> Split:
    """Marks the pairs that the old run has not learnt, or has learnt with another time or value."""
    rows = old.split.users.rows(split.users), old.split.items.rows(split.items)
    first, *others = (
        part.bare().where(~merging.found_in(old.split, old.choice.trained_on, part, *rows).same)
        for part in (split.train, split.validation, split.test)
    )
    return replace(split, new=first.union(*others))


def features(
    given: Mapping[str, Any],
    earlier: Mapping[str, Features],
    data: Interactions,
    config: FeatureConfig,
    *,
    may_be_partial: bool,
    for_cold_items: bool = False,
) -> dict[str, Features]:
    """A side that is not given is the old run's, and one that is has the same columns.

    A file that may be partial and names only some of the ids adds to and updates the old features, in their encoding.
    """
    earlier, updated = {side: old.without_blanks() for side, old in earlier.items()}, {}
    for side in given.keys() & earlier.keys() if may_be_partial else ():
        if _is_partial(given[side], earlier[side], data.read_config.encoding):
            updated[side] = reading.further(given[side], earlier[side], data.read_config.encoding)
    whole = {side: source for side, source in given.items() if side not in updated}
    found = reading.for_log(whole, data, config, earlier, for_cold_items)
    for read in (found | updated).values():
        console.note(read.describe())
    return earlier | found | {side: earlier[side].updated(new) for side, new in updated.items()}


def _is_partial(source: Any, old: Features, encoding: str | None) -> bool:
    """Whether a file or frame of features leaves out ids that have some."""
    given, _ = reading.read(source, old.of, None, encoding, like=old.schema)
    return bool((given.ids.rows(old.ids) < 0).any())


def require_alike(day: Interactions, run: Run, split: Split) -> None:
    if day.parts is not None:
        raise DataError(
            f"{day.source} is a ready split, and only a plain log can be added. Name its train file."
        )
    for name, column in (("times", "--time-col"), ("values", "--value-col")):
        is_given = getattr(day.pairs, name) is not None or (
            name == "values" and day.summary()["columns"]["value"]
        )
        if getattr(split.train, name) is not None and not is_given:
            raise DataError(
                f"The data of {run.path} has {name}, and {day.source} has none. Name their column with {column}."
            )
    times = (day.negative_events.events if day.negative_events and not len(day) else day.entries).times
    if split.train.times is not None and are_dates(times) != split.has_dates:
        theirs, ours = ("dates", "only an order")[:: 1 if split.has_dates else -1]
        raise DataError(
            f"The times of {run.path} give {theirs}, and those of {day.source} give {ours}. Check them with "
            "`ncf inspect`, and name the right column with --time-col or its format with --time-format."
        )
    if split.task.targets and len(day) and not day.event_types:
        raise DataError(
            f"{run.path} predicts {' and '.join(split.task.targets)}, and {day.source} has no event types. "
            "Name their column with --event-col."
        )
    for name in ("repeats", "repeat_time"):
        if (ours := getattr(day.read_config, name)) != (theirs := getattr(run.config.read, name)):
            raise ConfigError(
                f"{run.path} merged repeated rows by {flag(name)} {theirs}, and {day.source} is read with "
                f"{ours}. Read it in the same way, or train anew on the whole log."
            )


def respelling(day: Interactions, split: Split) -> str | None:
    """Says so if more of the day's ids are respelt than of the run's own, in which `7` and `007` may be two."""
    for side in ("users", "items"):
        known = getattr(split, side)
        ours, theirs = (ids[:: len(ids) // _COMPARED_IDS + 1] for ids in (getattr(day, side), known))
        unknown = [name for name, row in zip(ours, known.rows(ours), strict=True) if row == UNKNOWN]
        found = _respelt(unknown, known)
        share = len(found) / max(len(ours), 1)
        if share > 0.01 and share > 2 * len(_respelt(theirs, known)) / len(theirs):
            new, usual = min(found.items())
            return (
                f"{day.source} spells the ids of {side} in another way than the run: it has {new!r} for {usual!r}. "
                "Export the ids as text, as the run has them."
            )
    return None


def _respelt(ids: list[str], known: Vocabulary) -> dict[str, str]:
    """The ids that `known` has with or without a last `.0`, leading zeros or blanks, or in another letter case."""
    widths = np.unique(np.diff(known.offsets)[:: len(known) // _COMPARED_IDS + 1]).tolist()[:20]
    pairs = []
    for name in ids:
        bare = name.strip().removesuffix(".0")
        spellings = {bare, f"{bare}.0", bare.lower(), bare.upper()}
        if bare.isdigit():
            spellings |= {bare.lstrip("0").zfill(width) for width in widths}
        pairs += [(name, spelling) for spelling in sorted(spellings - {name})]
    rows = known.rows([spelling for _, spelling in pairs])
    return dict(pair for pair, row in zip(pairs, rows, strict=True) if row != UNKNOWN)
