"""Random logs in random formats come back the same, and random damage never gets past as a traceback."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import zipfile
from collections import Counter
from datetime import UTC, datetime, timedelta, timezone

import openpyxl
import pandas as pd
import pytest

from ncf_jax.data import pairs
from ncf_jax.errors import DataError
from ncf_jax.readers import numbering

# test_warnings.py checks these.
pytestmark = pytest.mark.filterwarnings("ignore:.*(has no header|read as cp1252):ncf_jax.errors.NcfWarning")

SEEDS = range(int(os.environ.get("NCF_TEST_SEEDS", "50")))
IDS = [
    "007",
    "7",
    "1e3",
    "1000",
    "NA",
    "null",
    "café, large",
    'say "hi"',
    "a;b|c",
    "#1",
    "it's",
    "Zoë",
    "a\\",
    "-",
    "x y",
    "9007199254740993",
    "9007199254740992",
]
NAMES = [("user", "item", "rating", "time"), ("Customer ID", "ProductId", "Score", "Order Date")]
TIME_FORMS = [
    lambda time: int(time.timestamp()),
    lambda time: int(time.timestamp()) * 1000,
    lambda time: time.astimezone(timezone(timedelta(hours=-3.5))).isoformat(),
    lambda time: time.strftime("%d.%m.%Y %H:%M:%S"),
    lambda time: time.strftime("%m/%d/%Y %I:%M:%S %p"),
    lambda time: time.strftime("%b %d, %Y %H:%M:%S"),
]


def random_log(rng):
    users, items = (rng.sample(IDS + [f"n{n}" for n in range(20)], rng.randint(2, 20)) for _ in range(2))
    rows = [
        (rng.choice(users), rng.choice(items), rng.randint(3, 10) / 2, rng.randrange(10**9, 17 * 10**8))
        for _ in range(rng.choice([3, 40, 400]))
    ]
    # The 31st settles day and month.
    return [*rows, (users[0], items[0], 4.5, 1706708405)]


def merged(rows):
    expected = {}
    for user, item, value, time in rows:
        first, highest = expected.get((user, item), (time, value))
        expected[user, item] = (min(first, time), max(highest, value))
    return expected


def as_text(rng, header, rows):
    separator, ending = rng.choice(",;\t|"), rng.choice(["\n", "\r\n", "\r"])
    text = io.StringIO(newline="")
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting)
    has_header = header[:2] not in (["user", "item"], ["Customer ID", "ProductId"]) or rng.random() < 0.3
    text.write(rng.choice(["", "", f"Export{ending}{ending}", ending]))
    decimal, padding, blanks = rng.choice(".,"), rng.choice(["", "", " "]), rng.choice([0, 0, 0.05])
    for row in [header] * has_header + rows:
        cells = [str(cell).replace(".", decimal) if isinstance(cell, float) else cell for cell in row]
        writer.writerow([f"{padding}{cell}" for cell in cells])
        text.write(rng.choice(["", " ", separator * 3]) + ending if rng.random() < blanks else "")
    return text.getvalue().encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "cp1252"]))


def as_json(rng, header, rows):
    records = [
        json.dumps(dict(zip(header, row, strict=True)), ensure_ascii=rng.random() < 0.5) for row in rows
    ]
    return rng.choice(["\n".join(records), f"[{','.join(records)}]"]).encode()


def as_parquet(rng, header, rows):
    return pd.DataFrame(rows, columns=header).to_parquet()


def as_workbook(rng, header, rows):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    for row in [header, *rows]:
        book.active.append(row)
    book.save(buffer)
    return buffer.getvalue()


def zipped(data):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("export/log"), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def random_file(rng, log):
    """The log in a random form, and whether that form has a checksum."""
    order = rng.choice([[0, 1, 2, 3], rng.sample(range(4), 4)])
    names, time_form = rng.choice(NAMES), rng.choice(TIME_FORMS)
    rows = [(*row[:3], time_form(datetime.fromtimestamp(row[3], UTC))) for row in rng.sample(log, len(log))]
    header, *rows = ([row[column] for column in order] for row in [names, *rows])
    form = rng.choice([as_text] * 5 + [as_json, as_parquet, as_workbook])
    pack = rng.choice([bytes] * 6 + [gzip.compress, bz2.compress, lzma.compress, zipped])
    return pack(form(rng, header, rows)), pack is not bytes or form is as_workbook


@pytest.mark.parametrize("seed", SEEDS)
def test_any_form_gives_the_same_interactions(read, content, seed):
    rng = random.Random(seed)
    log = random_log(rng)
    data, expected = read(random_file(rng, log)[0]), merged(log)
    assert content(data) == expected
    assert data.summary()["merged"] == len(log) - len(expected)
    assert list(data.users) == sorted(
        {user for user, _ in expected}, key=lambda id: (len(id.encode()), id.encode())
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_damage_gives_a_result_or_a_clear_error(read, content, seed):
    rng = random.Random(-1 - seed)
    log = random_log(rng)
    whole, has_checksum = random_file(rng, log)
    for _ in range(2):
        place, other = sorted(rng.randrange(len(whole)) for _ in range(2))
        start, rest = whole[:place], whole[place:]
        damaged = rng.choice(
            [
                start,
                start + bytes([rest[0] ^ 1 << rng.randrange(8)]) + rest[1:],
                start + rng.choice([b'"', b"\n", b",", b"\0" * 9, rng.randbytes(5)]) + rest,
                start + whole[other:],
            ]
        )
        try:
            outcome = content(read(damaged))
        except DataError as error:
            outcome = str(error)
        if isinstance(outcome, str):
            assert "log.csv" in outcome
        elif has_checksum:
            assert outcome == merged(log)


@pytest.mark.parametrize("minimums", [(1, 1), (4, 4)])
def test_small_ranges_and_the_core_match_plain_python(read, content, monkeypatch, minimums):
    rng = random.Random(0)
    users = [*IDS, "日本", *map(str, range(150))]
    log = [(rng.choice(users), str(rng.randrange(170)), 2.0, 10**9 + n) for n in range(900)]
    expected, rounds = merged(log), 0
    while True:
        per_user, per_item = (Counter(pair[side] for pair in expected) for side in (0, 1))
        few = [
            pair for pair in expected if per_user[pair[0]] < minimums[0] or per_item[pair[1]] < minimums[1]
        ]
        if not few:
            break
        expected, rounds = {pair: rest for pair, rest in expected.items() if pair not in few}, rounds + 1
    assert minimums == (1, 1) or rounds > 2

    settings = {"min_per_user": minimums[0], "min_per_item": minimums[1]}
    at_once = read(log, **settings)
    monkeypatch.setattr(pairs, "PAIRS_PER_RANGE", 100)
    monkeypatch.setattr(numbering, "IDS_PER_PIECE", 16)
    data = read(log[::-1], **settings)
    assert content(data) == expected
    assert (len(data.users), len(data.items)) == (len(per_user), len(per_item))
    assert data.fingerprint() == at_once.fingerprint()
    summary = data.summary()
    assert len(data) + summary["merged"] + sum(summary["left_out"].values()) == len(log)
    with pytest.raises(DataError, match="--min-per-user 99"):
        read(log, min_per_user=99)
