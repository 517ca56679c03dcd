"""The features of a run: read or inherited at its start, and checked against those given when it resumes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ncf_jax import console
from ncf_jax.config.data import SOURCES, FeatureConfig
from ncf_jax.config.run import START_ANEW
from ncf_jax.config.settings import flag
from ncf_jax.data.features import Features
from ncf_jax.data.interactions import Interactions, counted
from ncf_jax.data.pairs import Pairs
from ncf_jax.errors import ConfigError, DataError
from ncf_jax.readers.features import reading
from ncf_jax.runs import warm_start
from ncf_jax.runs.folder import Run


def of_new_run(
    given: Mapping[str, Any], data: Interactions, config: FeatureConfig, sources: warm_start.Sources
) -> dict[str, Features]:
    """With `--init-from`, a side that is not given is the old run's, and one that is has the same columns."""
    earlier = {side: each for source in sources.values() for side, each in source.split.features.items()}
    if (given or earlier) and sources and "init_from" not in sources:
        raise ConfigError("Pre-trained GMF and MLP runs are fused on ids alone, without features.")
    if earlier and config.feature_cols != sources["init_from"].run.config.features.feature_cols:
        raise ConfigError("--init-from goes on with the old run's feature columns. Leave out --feature-cols.")
    features = reading.for_log(given, data, config, earlier)
    for each in features.values():
        console.note(each.describe())
    return {side: each.without_blanks() for side, each in earlier.items() if side not in given} | features


def require_same(run: Run, stored: Mapping[str, Features], given: Mapping[str, Any]) -> None:
    for side, source in given.items():
        if side not in stored:
            raise ConfigError(
                f"This run was started without {flag(SOURCES[side])}. {START_ANEW} To add features to its model, "
                f"use --init-from {run.path} and another --out."
            )
        old = stored[side]
        new, _ = reading.read(source, side, run.config.features, run.config.read.encoding, like=old.schema)
        if difference := _difference(old, new):
            raise DataError(
                f"This run was trained with other {flag(SOURCES[side])}: {difference}. {START_ANEW} To go on from "
                f"it with new features, use --init-from {run.path} and another --out."
            )


def _difference(old: Features, new: Features) -> str | None:
    noun = old.of.removesuffix("s")
    if added := [each for each, row in zip(new.ids, old.ids.rows(new.ids), strict=True) if row < 0]:
        return f"it lacks {counted(len(added), noun)}, such as {added[0]!r}"
    new = new.aligned(old.ids)
    if new.fingerprint() == old.fingerprint():
        return None
    if values := set(old.schema.values) ^ set(new.schema.values):
        index, _, value = max(values, key=len).partition(":")
        return f"the values of {old.schema.columns[int(index)].name!r} differ, as in {value or 'rare ones'!r}"
    changed = (old.numbers != new.numbers).any(axis=1)
    for first, second in ((old.entries, new.entries), (new.entries, old.entries)):
        changed[_owners_of_missing(first, second)] = True
    if not changed.any():
        return f"it had {old.report['ids']:,} {old.of} in {old.report['source']}, not {new.report['ids']:,}"
    return f"they differ for {counted(int(changed.sum()), noun)}, such as {old.ids[int(changed.argmax())]!r}"


def _owners_of_missing(first: Pairs, second: Pairs) -> np.ndarray:
    return first.users()[~second.contains(first.users(), first.items)]
