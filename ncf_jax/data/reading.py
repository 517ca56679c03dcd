"""From a source to `Interactions`."""

import csv
from pathlib import Path
from typing import Any

import numpy as np

from ncf_jax.config.data import ReadConfig
from ncf_jax.data import store
from ncf_jax.data.interactions import Interactions, Report, flat
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.vocabulary import Vocabulary
from ncf_jax.errors import DataError


def read(source: Any, config: ReadConfig) -> Interactions:
    """Reads a store, He's ready split, or a plain file of user, item, value and Unix time."""
    if isinstance(source, Interactions):
        return source
    path = Path(source)
    if not path.exists():
        raise DataError(f"{path} does not exist. Check the path.")
    if store.is_store(path):
        return store.open_store(path)
    ready = path.is_dir()
    paths = (
        {0: next(path.glob("*.train.rating")), 2: next(path.glob("*.test.rating"))} if ready else {0: path}
    )
    rows = [
        (part, *row) for part, each in paths.items() for row in _rows(each) if "user" not in row[0].lower()
    ]
    parts, user_ids, item_ids, *rest = zip(*rows, strict=True)
    lists = _rows(next(path.glob("*.test.negative"))) if ready else []
    given = [
        (row[0][1:].split(",")[0], item) for row in lists for item in row[1:] if f",{item})" not in row[0]
    ]
    users, items = Vocabulary.of(set(user_ids)), Vocabulary.of({*item_ids, *(item for _, item in given)})
    keys, first = np.unique(
        users.rows(user_ids).astype(np.int64) << 32 | items.rows(item_ids), return_index=True
    )
    times = np.array(rest[1], np.int64)[first] * 1_000_000 if len(rest) > 1 else None
    pairs = Pairs(
        Pairs.of(keys >> 32, keys.astype(np.int32), len(users)).offsets, keys.astype(np.int32), times
    )
    report = Report(rows=len(rows), merged=len(rows) - len(keys))
    if not ready:
        return Interactions(users, items, pairs, str(source), config, report)
    candidates = Pairs.of(users.rows(u for u, _ in given), items.rows(i for _, i in given), len(users))
    return Interactions(
        users, items, pairs, str(source), config, report, np.array(parts, np.uint8)[first], candidates
    )


def prepare(source: Any, out: Path, config: ReadConfig, *, overwrite: bool = False) -> Interactions:
    store.check_destination(out, overwrite=overwrite)
    data = read(source, config)
    store.save_store(flat(data).items(), out, data.source, config, data._report)
    return store.open_store(out)


def _rows(path: Path) -> list[list[str]]:
    lines = path.read_text().splitlines()
    return list(csv.reader(lines, delimiter="\t" if "\t" in lines[0] else ","))
