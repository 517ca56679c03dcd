"""Reading the features of items and users."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

import ncf_jax as ncf
from ncf_jax.config.data import FeatureConfig
from ncf_jax.readers.features import reading

ITEMS = pd.DataFrame(
    {
        "item_id": ["a", "b", "c", "d"],
        "title": ["Green tea", "Black tea", "Plum jam", "Fig jam"],
        "brand": ["acme", "acme", "zeta", None],
        "tags": [["hot", "leaf, loose"], ["hot"], ["leaf, loose", "sweet", "red"], []],
        "price": [1.5, 2.5, None, 2.0],
        "added": ["2024-01-01", "2024-01-03", "2024-01-01", "2024-01-03"],
        "text": [np.array(each) for each in ([0.5, 1], [1.5, 1], [0.5, 3], [1.5, 3])],
    }
)
LOG = pd.DataFrame({"user": ["u", "u", "v", "v"], "item_id": ["a", "b", "a", "e"]})


def features_of(source, **settings):
    return reading.read(source, "items", FeatureConfig(**settings))[0]


def values_of(features, each):
    entries = features.entries.of_users(features.ids.rows([each]))
    return dict(zip(features.schema.values.ids(entries.items), entries.values.tolist(), strict=True))


def test_a_hand_worked_table():
    features = features_of(ITEMS)
    assert [(each.name, each.kind) for each in features.schema.columns] == [
        ("brand", "category"),
        ("tags", "tags"),
        ("price", "number"),
        ("added", "date"),
        ("text", "vector"),
    ]
    half = pytest.approx(0.5**0.5)
    assert values_of(features, "a") == {"0:acme": 1, "1:hot": half, "1:leaf, loose": half}
    assert values_of(features, "c") == {"0:": 1, "1:": half, "1:leaf, loose": half}
    assert values_of(features, "d") == {}
    price, text = np.array([-1, 1, 0, 0]) * 1.5**0.5, np.array([[-0.5, 0.5] * 2, [-1, -1, 1, 1]]) / 1.25**0.5
    np.testing.assert_allclose(features.numbers.T * 3**0.5, [price, [-1, 1, -1, 1], *text], atol=1e-6)


def test_every_form_gives_the_same_features(tmp_path):
    joined = ITEMS.assign(tags=ITEMS.tags.str.join("|"), text=ITEMS.text.map(list))
    ITEMS.to_parquet(tmp_path / "a.parquet")
    ITEMS.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    ITEMS.to_csv(tmp_path / "lists.csv")
    ITEMS.assign(tags=joined.tags)[::-1].to_csv(tmp_path / "eu.csv", sep=";", decimal=",", index=False)
    sources = [*tmp_path.iterdir(), joined.set_index("item_id"), pl.read_parquet(tmp_path / "a.parquet")]
    assert {features_of(each).fingerprint() for each in sources} == {features_of(ITEMS).fingerprint()}


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({"encoding": "utf-8-sig", "lineterminator": "\r\n", "date_format": "%m/%d/%Y"}, ["TRUE", "FALSE"]),
        ({"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y %H:%M"}, ["true", "false"]),
        ({"sep": "\t", "encoding": "utf-16", "date_format": "%d-%b-%y"}, ["True", "False"]),
    ],
)
def test_what_spreadsheets_save_gives_the_same_features(tmp_path, options, flags):
    added = pd.to_datetime(["2024-01-02", "2024-03-25", None, "2024-02-01"])
    table = ITEMS[["item_id", "brand", "price"]].assign(added=added, organic=[True, False] * 2)
    table.assign(organic=flags * 2).to_csv(tmp_path / "a.csv", index=False, **options)
    table.to_excel(tmp_path / "a.xlsx", index=False)
    assert {features_of(each).fingerprint() for each in tmp_path.iterdir()} == {
        features_of(table).fingerprint()
    }


def test_a_further_file_has_the_first_ones_order_of_dates_unless_it_shows_another(write):
    first = features_of(write("item,added\na,02/01/2024\nb,25/03/2024\n"))
    for text, row in [("02/01/2024", 0), ("03/25/2024", 1), ("2024-01-02", 0)]:
        assert reading.further({"item": ["z"], "added": [text]}, first, None).numbers == first.numbers[row]


@pytest.mark.parametrize(
    ("separator", "prices", "decimal"),
    [
        ("\t", ["$950", "$1,200", "$12,500"], "auto"),
        (";", ["950", "1.200", "12.500"], "auto"),
        ("\t", ["1,951", "1,201", "12,501"], "point"),
        (";", ["1.951", "1.201", "12.501"], "comma"),
    ],
)
def test_other_cells_or_a_flag_settle_the_mark_between_thousands(write, separator, prices, decimal):
    rows = zip(["item_id", *"abe"], ["price", *prices], strict=True)
    path = write("\n".join(map(separator.join, rows)))
    features = reading.for_log({"items": path}, ncf.read(LOG, decimal=decimal), FeatureConfig())["items"]
    amounts = [int("".join(filter(str.isdigit, price))) for price in prices]
    assert features.schema.columns[0].mean == pytest.approx([np.mean(amounts)])
    assert reading.further(path, features, None).fingerprint() == features.fingerprint()


def test_kinds_that_are_easily_mistaken():
    columns = {
        "title": [f"Tea {n}" + " | Acme" * (n < 3) for n in range(40)],
        "barcode": [4006381333931 + n for n in range(40)],
        "colours": ["('red', 'blue')", "('red',)"] * 20,
        "year:token": [1995, 1996] * 20,
        "class:token_seq": ["Drama War", "Drama"] * 20,
    }
    features = features_of({"item": range(40)} | columns)
    assert [each.name for each in features.schema.columns] == list(columns)[2:]
    assert set(values_of(features, "0")) == {"0:blue", "0:red", "1:1995", "2:Drama", "2:War"}


def test_vectors_need_their_ids():
    with pytest.raises(ncf.DataError, match="matrix, which has no ids"):
        features_of(np.eye(4))
    with pytest.raises(ncf.DataError, match="index counts as a column once it has a name"):
        ncf.split(LOG, split="none", item_features=pd.DataFrame(np.eye(2) / 2, index=["a", "b"]))
    assert features_of({"item": list("abcd"), "vector": np.eye(4)}).numbers.shape == (4, 4)


def test_a_long_vector_in_a_frame_is_read_whole():
    vectors = np.random.default_rng(0).normal(size=(3, 1500))
    expected = (vectors - vectors.mean(0)) / vectors.var(0).sum() ** 0.5
    found = features_of({"item": [1, 2, 3], "text": list(vectors)}).numbers
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_columns_are_chosen_and_given_a_kind(write):
    path = write('code,size,colours,sku\n1,38,"red, blue",a\n2,38.0,red,b\n3,40,blue,c\n')
    features = features_of(path, feature_cols=["sku:id", "size:category", "3:tags"])
    assert values_of(features, "b") == {"0:38": 1, "1:red": 1}
    assert list(values_of(features, "a")) == ["0:38", "1:red", "1:blue"]


def test_a_further_file_is_encoded_as_the_first():
    first = features_of(ITEMS)
    newer = ITEMS[:1].assign(item_id="z", brand="unheard of").iloc[:, ::-1]
    further = reading.further(newer, first, None)
    assert values_of(further, "z") == pytest.approx({"0:": 1, "1:hot": 0.5**0.5, "1:leaf, loose": 0.5**0.5})
    assert (further.numbers == first.numbers[:1]).all()
    with pytest.raises(ncf.DataError, match="no column 'price'"):
        reading.further(newer.drop(columns="price"), first, None)


def test_ids_that_only_have_features_join_the_split(content):
    users = {"user": ["t", "v", "w"], "age": [20.5, 30, 40]}
    split = ncf.split(LOG, split="none", item_features=ITEMS, user_features=users)
    assert (list(split.users), list(split.items)) == (list("tuvw"), list("abcde"))
    assert list(content(split, split.train)) == list(LOG.itertuples(index=False, name=None))
    assert split.features["items"].present().tolist() == [True] * 4 + [False]


def test_inspect_says_how_each_column_is_used(command, tmp_path):
    LOG.to_csv(log := tmp_path / "log.csv", index=False)
    ITEMS.to_parquet(items := tmp_path / "items.parquet")
    text = command("inspect", log, "--item-features", items)[1]
    assert "matched: 2 of the 3 items with interactions; 2 more have none" in text
    assert "tags: tags, 4 values (2 pooled" in text
    assert "title: not used, since nearly every cell differs" in text
    report = json.loads(command("inspect", log, "--item-features", items, "--feature-cols", 5, "--json")[1])
    assert [name for name, use in report["item_features"]["columns"].items() if use == "number"] == ["price"]


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("user,item,x\nu,a,1\nu,b,2\nv,a,1\n", {}, "looks like a log.*--feature-cols"),
        ("item,x\na,1\nb,2\n", {"feature_kinds": ["y:tags"]}, "--feature-kinds names 'y:tags'"),
        ("item,x\n1,1\n2,2\n", {}, "matches none of the items.*such as '1'.*such as 'a'"),
        ("item,link\na,x.test/tea\nb,x.test/jam\n", {}, "no column of features"),
        ("item,sku,x\na,b,1\nb,a,2\n", {}, "could be in 'item' or 'sku'"),
        ("item,x\na,1\nb,2\n", {"feature_cols": ["y"]}, "names 'y'"),
        ("item,x\na,1\nb,many\n", {"feature_cols": ["x:number"]}, "line 3: 'many' in 'x' is not a number"),
        ("item,x\na,0.5|1\nb,0.5|1|2\n", {}, "line 3.*not a vector of 2 numbers"),
        ("item,x\n,a\n,b\n", {}, "'item' has no item ids"),
        ('item,x\na,"1,234"\nb,2\n', {}, "decimal mark"),
        ("item,x\na,01/02/2024\nb,03/04/2024\n", {}, "order of day, month and year"),
        ("item,x\na,[0.1 0.2 0.3 ... 0.4 0.5 0.6]\nb,[0.2 0.2 0.3 ... 0.4 0.5 0.6]\n", {}, "cut short"),
    ],
)
def test_what_is_refused(write, text, settings, message):
    with pytest.raises(ncf.DataError, match=message):
        ncf.split(LOG, split="none", item_features=write(text), **settings)


@pytest.mark.parametrize(("cell", "kind"), [("{}.5", "numbers"), ("2024-01-{}", "dates")])
def test_a_word_among_numbers_or_dates_is_pointed_out(cell, kind):
    cells = [cell.format(number) for number in range(10, 30)] * 2 + ["ask us"]
    with pytest.warns(ncf.NcfWarning, match=f"'x' is not read as {kind}, because of 'ask us'"):
        features_of({"item": range(41), "x": cells})


@pytest.mark.parametrize(
    "cells",
    [
        ["1.5", "2.5", "ask us"],
        ["1,50", "2,50", "3,99", "4,99", "ask us", "2 for 1"],
        ["9.99", "19.99", "4.5"] * 5 + ["ask us"],
        ["2024-01-10", "2024-01-11", "2024-01-12", "ask us"],
    ],
)
def test_a_word_is_pointed_out_in_a_small_catalogue_too(cells):
    items = range(len(cells))
    with pytest.warns(ncf.NcfWarning, match="'x' is not read as .*, because of 'ask us'"):
        features_of({"item": items, "x": cells, "brand": [f"b{item % 2}" for item in items]})


@pytest.mark.filterwarnings("ignore:.*not Unicode")
def test_movielens(shared):
    folder = shared / "data/ml-100k"
    split = ncf.split(folder / "u.data", item_features=folder / "u.item", user_features=folder / "u.user")
    items, users = split.feature_shapes()
    assert (items.values, items.numbers, users.longest, users.numbers) == (0, 20, 3, 1)
    assert len(features_of(shared / "data/ml-latest-small/movies.csv").schema.values) == 20
