import csv
import io

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import ncf_jax as ncf
from ncf_jax.data.vocabulary import Vocabulary
from ncf_jax.ranking.lists import LOWEST, NO_ITEM, Lists
from ncf_jax.serving import output
from ncf_jax.serving.blocks import COLUMNS, Block

TEXTS = ["a,b", 'say "no"', "two\nlines", "back\rthere", " x ", "007", "é😀", "-5", "+1.5", "a=b", "NA"]
SCORES = [0, -0.0, 1, -3, 1e-9, 1e-8, 2.5e-5, 9.9e-5, 1e-4, 0.1, 2.5e9, 1e12, 1e17, 3e30, LOWEST, np.inf]


@pytest.fixture
def blocks():
    random = np.random.default_rng(0)
    items = random.integers(len(TEXTS), size=(len(TEXTS), 200)).astype(np.int32)
    scores = (random.normal(size=items.shape) * 10.0 ** random.integers(-6, 9, items.shape)).astype(
        np.float32
    )
    scores[0, : len(SCORES)], items[1, 3:], items[2] = SCORES, NO_ITEM, NO_ITEM
    titles = dict(zip(TEXTS[2:], ["", *TEXTS], strict=False))
    full = Block(COLUMNS, TEXTS, Lists(items, scores), Vocabulary.of(TEXTS), titles)
    empty = full._replace(owners=[], lists=Lists.empty(0, 200))
    return [empty, full, empty, full]


def write(blocks, out, **options):
    return output.write(iter(blocks), out, COLUMNS, output.Options(**options))


def test_pythons_csv_reader_gets_every_cell_back(blocks):
    rows, text = [row for block in blocks for row in block.frame()], io.StringIO()
    assert write(blocks, text) == len(rows) == 2 * (9 * 200 + 3)
    found = [
        row | {"rank": int(row["rank"]), "score": float(row["score"]) if row["score"] else None}
        for row in csv.DictReader(io.StringIO(text.getvalue(), newline=""))
    ]
    assert found == [row | {"title": row["title"] or ""} for row in rows]


def test_parquet_has_plain_types_and_nulls(blocks, tmp_path):
    write(blocks, tmp_path / "lists.parquet")
    table, expected = pq.read_table(tmp_path / "lists.parquet"), ncf.Frame.joined([b.frame() for b in blocks])
    assert list(map(str, table.schema.types)) == ["string", "string", "int32", "float", "string"]
    scores = [score and float(np.float32(score)) for score in expected["score"]]
    assert table.to_pydict() == expected.to_dict() | {"score": scores}
    assert None in scores
    assert None in expected["title"]


def test_a_folder_of_parts_replaces_only_such_a_folder(blocks, tmp_path):
    folder = tmp_path / "lists"
    rows = write(blocks, f"{folder}/")
    (folder / "part-00001.parquet").write_bytes((folder / "part-00000.parquet").read_bytes())
    assert write(blocks, folder) == len(pd.read_parquet(folder)) == rows
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(ncf.StorageError, match="other files"):
        write(blocks, folder, overwrite=True)
    with pytest.raises(ncf.ConfigError, match="does not say the format"):
        write(blocks, tmp_path / "other")
    assert list(tmp_path.iterdir()) == [folder]


def test_a_folder_of_parts_keeps_its_mode_and_is_never_the_working_folder(blocks, tmp_path, monkeypatch):
    (folder := tmp_path / "lists.parquet").mkdir(0o700)
    assert write(blocks, f"{folder}/") == len(pd.read_parquet(folder))
    assert folder.stat().st_mode & 0o777 == 0o700
    monkeypatch.chdir(folder)
    with pytest.raises(ncf.StorageError, match="Name a folder in it"):
        write(blocks, ".")
