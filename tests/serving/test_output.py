import csv
import io
from contextlib import nullcontext
from functools import partial

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import ncf_jax as ncf
from ncf_jax.data.vocabulary import Vocabulary
from ncf_jax.ranking.lists import LOWEST, NO_ITEM, Lists
from ncf_jax.serving import formats, output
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


ESCAPED = ["=1+1", "=", "+SUM(A1)", "-2+3+cmd|x", "@SUM(1)", "+Sheet1!A1", "-a\n(b)"]
ORDINARY = ["-Mhf_b", "@ann", "+49 30 1234", "-5", "a=b", "f(x)", "a|b", "'=1"]


@pytest.mark.parametrize(
    ("options", "escaped"),
    [({}, ESCAPED), ({"escape_formulas": False}, []), ({"spreadsheet_safe": True}, ESCAPED + ORDINARY[:3])],
)
def test_the_cells_that_a_spreadsheet_would_compute_are_escaped(tmp_path, options, escaped):
    ids, path, text = ESCAPED + ORDINARY, tmp_path / "lists.csv", io.StringIO()
    items = Vocabulary.of(ids)
    lists = Lists(items.rows(ids)[:, None], np.full((len(ids), 1), -1.5, np.float32))
    for out in (path, text):
        with nullcontext() if options else pytest.warns(ncf.NcfWarning, match="--no-escape-formulas"):
            write([Block(COLUMNS, ids, lists, items, dict(zip(ids, ids, strict=True)))], out, **options)
    assert path.read_bytes().decode("utf-8-sig") == text.getvalue()
    cells = ["'" * (id in escaped) + id for id in ids]
    assert list(csv.reader(io.StringIO(text.getvalue())))[1:] == [[id, id, "1", "-1.5", id] for id in cells]


@pytest.mark.parametrize("name", ["lists.csv", "lists.jsonl", "lists.parquet", "lists/"])
def test_lists_are_not_replaced_by_none_and_not_once_they_have_a_column_of_the_users(blocks, tmp_path, name):
    out = f"{tmp_path}/{name}"
    assert write(blocks[:1], out) == 0
    rows = write(blocks, out)
    (path,) = (path for path in tmp_path.rglob("*") if path.is_file())
    before = path.read_bytes()
    with pytest.raises(ncf.DataError, match="No list has an item"):
        write(blocks[:1], out)
    assert path.read_bytes() == before

    mine = blocks[1].frame().to_pandas().assign(notes="checked")
    save = {".csv": mine.to_csv, ".jsonl": partial(mine.to_json, orient="records", lines=True)}
    save.get(path.suffix, mine.to_parquet)(path, index=False)
    before = path.read_bytes()
    with pytest.raises(ncf.StorageError, match="a column of your own, 'notes'"):
        write(blocks, out)
    assert path.read_bytes() == before
    assert write(blocks, out, overwrite=True) == rows


def test_parquet_gathers_blocks_into_large_row_groups(blocks, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_GROUP_ROWS", 4000)
    assert write([blocks[1]] * 5, tmp_path / "lists.parquet") == 5 * 1803
    about = pq.read_metadata(tmp_path / "lists.parquet")
    assert [about.row_group(n).num_rows for n in range(about.num_row_groups)] == [3606, 3606, 1803]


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
