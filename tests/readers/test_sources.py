"""Folders, globs, archives, ready splits, JSON and workbooks."""

import gzip
import io
import json
import os
import threading
import zipfile
from unittest.mock import Mock

import openpyxl
import pandas as pd
import pytest
from xopen import xopen

from ncf_jax.config.data import SplitConfig
from ncf_jax.data.splitting import split
from ncf_jax.errors import ConfigError, DataError, NcfWarning
from ncf_jax.readers import limits
from ncf_jax.readers.item_files import read_ids, read_titles

# test_warnings.py checks these.
pytestmark = pytest.mark.filterwarnings("ignore:.*(has no header|read as cp1252):ncf_jax.errors.NcfWarning")

PAIRS = {("a", "1"), ("b", "2")}
LOG = "user,item\na,1\nb,2\n"


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def workbook(**sheets):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(buffer)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "members",
    [
        {
            "1.csv": "user,item\na,1\n",
            "day=2/2.csv.gz": gzip.compress(b"item,user\n2,b\n"),
            "3.csv": "",
            "_SUCCESS": "",
        },
        {"xaa": "item,user\n1,a\n", "xab": "2,b\n"},
        {"ml/ratings.csv": LOG, "ml/tags.csv": "user,item\nc,3\n", "README": "Read, me", "__MACOSX/._x": "?"},
        {"ratings.csv": "user,item\na,1\n", "ratings-2.csv": "user,item\nb,2\n"},
    ],
)
def test_folders_and_archives(read, write, content, tmp_path, members):
    for name, text in members.items():
        write(text, f"folder/{name}")
    assert set(content(read(tmp_path / "folder"))) == PAIRS
    assert set(content(read(zipped(members)))) == PAIRS


def test_more_parts_do_not_open_an_archive_more_often(read, monkeypatch):
    few, many = (zipped({f"part-{n}.csv": f"user,item\n{n},1\n" for n in range(size)}) for size in (2, 20))
    monkeypatch.setattr(zipfile, "ZipFile", opener := Mock(wraps=zipfile.ZipFile))
    read(few)
    openings = opener.call_count
    assert len(read(many)) == 20
    assert opener.call_count == 2 * openings > 0


def test_files_in_hidden_folders_are_named(read, write, tmp_path):
    for folder in ("_2023", "2024"):
        write(f"user,item\n{folder},1\n", f"log/{folder}/a.csv")
    data = read(tmp_path / "log")
    assert list(data.users) == ["2024"]
    assert "'_2023/a.csv'" in data.describe()


def test_lists_warn_that_columns_in_their_path_are_not_read(read, write, tmp_path):
    write("a 1 2 3\nb 4\n", "log/label=0/part-0.txt")
    with pytest.warns(NcfWarning, match="columns in its path are not read"):
        read(tmp_path / "log", layout="lists")


def test_globs_and_lists_of_paths(read, write, content, tmp_path):
    paths = [write("user,item\na,1\n", "log-1.csv"), write("user,item\nb,2\n", "log-2.csv")]
    write("user,item\nc,3\n", "other.csv")
    assert set(content(read(tmp_path / "log-*.csv"))) == set(content(read(paths))) == PAIRS


def test_parts_with_other_names_are_noted_once(read):
    counts = "user,item,count\nb,2,90\n"
    data = read(zipped({"1.csv": "user,item,rating\na,1,5\n", "2.csv": counts, "3.csv": counts}))
    assert data.summary()["notes"][1:] == ["the value is 'rating' in some files and 'count' in others"]


@pytest.mark.parametrize("kind", ["gz", "bz2", "xz", "zst"])
def test_compression_is_told_by_content_and_its_damage_is_named(read, write, content, tmp_path, kind):
    with xopen(packed := tmp_path / f"packed.{kind}", "wt", threads=0) as file:
        file.write(LOG)
    whole = packed.read_bytes()
    assert set(content(read(whole))) == set(content(read(write(LOG, f"plain.{kind}")))) == PAIRS
    for damaged in (whole[:-5], whole[:6] + b"\xff" * 40):
        with pytest.raises(DataError, match="truncated or damaged"):
            read(damaged)


def test_a_pipe(read, content, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[LOG], daemon=True).start()
    assert set(content(read(pipe))) == PAIRS


@pytest.mark.parametrize(
    ("name", "message"), [("no.csv", "does not exist"), ("*.no", "matches no"), ("x" * 300, "not exist")]
)
def test_missing_files(read, tmp_path, name, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"a.csv": LOG, "b.json": "{}"}, "different kinds"),
        ({"a.csv": LOG, "b.csv": "user,item,rating\na,1,5\n"}, "b.csv does not have the same columns"),
        ({"x.train.csv": LOG, "x.test.csv": LOG, "y.train.csv": LOG}, "more than one ready split"),
        ({"x.train.rating": LOG, "x.test.negative": "(a,1)\t2"}, "no test file"),
        (
            {"train.csv": LOG, "test.csv": LOG, "test.negative": "(a,1)\t2"},
            "no negatives for the test user 'b'",
        ),
        ({"train.csv": LOG, "test.csv": LOG, "test.negative": "(a,1)\t2\nb\t3"}, "test.negative, line 2"),
        ({"train.csv": "user,item\n", "test.csv": LOG}, "no interactions to train on"),
        ({"README": "nothing"}, "no data files"),
    ],
)
def test_files_that_do_not_belong_together(read, members, message):
    with pytest.raises(DataError, match=message):
        read(zipped(members))


@pytest.mark.parametrize("pack", [gzip.compress, lambda data: zipped({"log.csv": data})])
def test_unpacking_has_a_limit(read, monkeypatch, pack):
    monkeypatch.setattr(limits, "UNPACKED_FLOOR_BYTES", 1_000_000)
    with pytest.raises(DataError, match="unpacks to more than"):
        read(pack(b"a,1\n" * 1_000_000))


def test_a_ready_split_with_negatives(read, write, content, tmp_path):
    write("0\t1\t5\t2\n0\t2\t5\t1\n1\t1\t3\t1\n1\t3\t3\t2\n", "he/x.train.rating")
    write("0\t3\t4\t978824351\n1\t4\t4\t978824352\n1\t1\t4\t978824353\n", "he/x.test.rating")
    write("(0,3)\t4\t3\t9\t4\n(1,4)\t2\t9\n(5,1)\t8\n", "he/x.test.negative")
    data = read(tmp_path / "he")
    parts = split(data, SplitConfig())
    assert list(data.items) == ["1", "2", "3", "4", "9"]
    assert set(content(data, parts.train)) == {("0", "2"), ("1", "1")}
    assert set(content(data, parts.validation)) == {("0", "1"), ("1", "3")}
    assert set(content(data, parts.test)) == {("0", "3"), ("1", "4")}
    assert set(content(data, parts.candidates)) == {("0", "4"), ("0", "9"), ("1", "2"), ("1", "9")}
    assert data.summary()["left_out"] == {"held out, but also in an earlier part": 1}
    assert data.summary()["parts"] == {"train": 4, "validation": 0, "test": 2}
    assert split(data, SplitConfig(split="last")).candidates is None
    with pytest.raises(ConfigError, match="--min-per-user"):
        read(tmp_path / "he", min_per_user=2)


def test_a_ready_split_of_lists(read, content):
    members = {
        "train.txt": "0 1 2 3\n1 4\n",
        "valid.txt": "0 4\n",
        "test.txt": "0 5 6\n1 5 6\n",
        "user_list.txt": "?",
    }
    data = read(zipped(members))
    parts = split(data, SplitConfig())
    assert (len(parts.train), len(parts.test)) == (4, 4)
    assert set(content(data, parts.validation)) == {("0", "4")}


FRAME = pd.DataFrame({"user": ["a", "b"], "item": [1, 2]})


@pytest.mark.parametrize(
    "text",
    [
        *(
            FRAME.to_json(orient=orient)
            for orient in ("records", "columns", "index", "split", "table", "values")
        ),
        json.dumps(
            {"page": 1, "events": [{"user": {"id": u}, "item": i, "tags": []} for u, i in PAIRS]}, indent=2
        ),
        '// export\n[{"user": "a", "item": 1},\n{"item": "2", "user": "b"},\n]',
        '["a", 1]\n["b", 2]\n',
    ],
)
def test_json(read, content, text):
    assert set(content(read(text))) == PAIRS


def test_json_numbers_keep_their_text(read):
    numbers = ["1e3", "1000", "1.10", "123456789012345678901234567890"]
    assert set(read("".join(f'{{"user": {each}, "item": 1}}\n' for each in numbers)).users) == set(numbers)


def test_nan_in_json_is_no_id(read):
    assert read('{"user": NaN, "item": 1}\n{"user": "NaN", "item": 1}').summary()["left_out"] == {
        "no user id": 1
    }


def test_a_field_that_comes_late_is_read(read, content):
    data = read(RECORD * 1200 + '{"user": "b", "item": 2, "rating": 4}')
    assert content(data) == {("a", "1"): (None, 1), ("b", "2"): (None, 4)}


def test_json_larger_than_the_buffer(read):
    records = [{"user": n, "item": 1, "text": "x" * 999} for n in range(5000)]
    assert len(read(json.dumps(records))) == len(read(json.dumps({"data": records}))) == 5000


RECORD = '{"user": "a", "item": 1}\n'


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (RECORD * 2 + '{"user": "a", "item"}\n', "line 3: not valid JSON"),
        ("[" + RECORD, "incomplete"),
        (RECORD + "7\n", "line 2: .* not an object"),
        (RECORD + '{"user": [1, 2], "item": 1}', "line 2: the user id .* is a list"),
        (RECORD + '{"user": "\\ud800", "item": 1}', "line 2: .* half of a Unicode character"),
        ("[" * 100_000, "nested too deeply"),
        (workbook(a=[["user", "item"], [1, 2], [1.2345678901234568e17, 2]]), "row 3: the user id .* digits"),
        (workbook(a=[["user", "item"], [1, 2]], b=[["user", "item"], [3, 4]]), "'a', 'b'.*--sheet"),
    ],
    ids=lambda each: each[-20:] if isinstance(each, str) else "workbook",
)
def test_bad_records(read, source, message):
    with pytest.raises(DataError, match=message):
        read(source)


def test_workbooks(read, content):
    rows = [["Orders"], [], [None, "User", "Item"], [None, " a ", 1], [], [None, "b", 2.0]]
    source = workbook(notes=[["made", "today"]], orders=rows)
    assert set(content(read(source))) == PAIRS
    assert set(content(read(source, sheet="notes"))) == {("made", "today")}
    with pytest.raises(DataError, match="'notes', 'orders'"):
        read(source, sheet="other")


@pytest.mark.parametrize(
    "part", ["xl/workbook.xml", "xl/_rels/workbook.xml.rels", "xl/worksheets/sheet2.xml"]
)
def test_a_damaged_workbook(read, part):
    with zipfile.ZipFile(io.BytesIO(workbook(a=[["user", "item"], [1, 2]]))) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with pytest.raises(DataError, match="damaged workbook"):
        read(zipped(members | {part: members[part][:-150]}))


def test_a_fault_of_the_library_is_not_called_damage(read, monkeypatch):
    book = Mock(from_filelike=Mock(side_effect=TypeError("unexpected argument")))
    monkeypatch.setattr("python_calamine.CalamineWorkbook", book)
    with pytest.raises(TypeError, match="unexpected argument"):
        read(workbook(a=[["user", "item"], [1, 2]]))


def test_a_far_off_cell_is_refused_before_it_takes_all_memory(read):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    book.active["A1"] = book.active["XFD1048576"] = 1
    book.save(buffer)
    with pytest.raises(DataError, match="far from the table"):
        read(buffer.getvalue())


@pytest.mark.parametrize(
    "source",
    [
        'movieId,title,genres\n1,"Café, The (1995)",A|B\n2,Up,C\n',
        "1|Café, The (1995)|01-Jan-1995||0|1\n2|Up|01-Jan-2009||1|0\n".encode("latin-1"),
        "1::Café, The (1995)::A|B\n2::Up::C|D\n".encode("latin-1"),
        "Product name\tid\nCafé, The (1995)\t1\nUp\t2\n",
        '{"asin": 1, "title": "Café, The (1995)"}\n{"asin": 2, "title": "Up"}',
        pd.DataFrame({"name": ["Café, The (1995)", "Up"], "item_id": [1, 2]}).to_parquet(),
        workbook(a=[["item", "title"], [1, "Café, The (1995)"], [2, "Up"]]),
    ],
    ids=range(7),
)
def test_titles(write, source):
    assert read_titles(write(source)) == {"1": "Café, The (1995)", "2": "Up"}


@pytest.mark.parametrize("text", ["item_id,price\n1,a lot\n", "1,2,3\n4,5,6\n", ""])
def test_a_file_without_titles(write, text):
    with pytest.raises(DataError, match="log.csv"):
        read_titles(write(text))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_ids(write, encoding):
    path = write('007\r\n café, large \r\n\r\n"say ""hi"""\r\n007'.encode(encoding))
    assert read_ids(path) == ["007", "café, large", 'say "hi"']


@pytest.mark.parametrize("text", ["user,item\nu1,\nu2,\n", "user,item,rating\nu1,,3\nu2,,4\n"])
def test_a_column_of_ids_that_is_empty_is_refused(read, tmp_path, text):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(DataError, match=r"every row was left out \(no item id: 2\)"):
        read(tmp_path / "log.csv")
