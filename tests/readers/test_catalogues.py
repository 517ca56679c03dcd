"""Feature tables as shops and other libraries have them."""

import itertools
import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import ncf_jax as ncf
from ncf_jax.config.data import FeatureConfig
from ncf_jax.data.features import Column
from ncf_jax.readers.features import reading

IDS = [f"p{n:02}" for n in range(60)]
SHELVES = ["tea", "jam", "oil"] * 20
BASKETS = [
    some for size in (1, 2, 3) for some in itertools.permutations(["red", "old", "new", "big", "hot"], size)
]


def features_of(source, **settings):
    return reading.read(source, "items", FeatureConfig(**settings))[0]


def values(features, index=0):
    pairs, names = features.categories(index)
    return {
        owner: set(names.ids(pairs.of_users(np.array([row])).items)) for row, owner in enumerate(features.ids)
    }


@pytest.mark.parametrize("separator", [",", ", ", ";", "; "])
def test_tags_with_commas_or_semicolons(separator):
    features = features_of({"item": IDS, "genre": list(map(separator.join, BASKETS[:60]))})
    assert values(features) == dict(zip(IDS, map(set, BASKETS), strict=False))


@pytest.mark.parametrize(
    ("name", "cells", "use"),
    [
        ("city", ["Portland, OR", "Salem, OR", "Austin, TX", "Dallas, TX"], "category, 4 values"),
        ("new", ["1.0", "", ""], "category, 1 value"),
        ("emb:float_seq", ["0 2 1", "1 0 3"], "vector of 3 numbers"),
        ("counts", ["0 0 1 2", "3 1 1 0"], "vector of 4 numbers"),
        ("one-hot", ["[0, 1]", "[1, 0]"], "vector of 2 numbers"),
        ("top", ["[12, 45, 7]", "[45, 3, 12]"], "tags, 4 values"),
        ("groups", ["12 45 7", "45 12", "7"], "tags, 3 values"),
        ("price", ["1 234.50", "2 000.25"], "number"),
        ("department_no", [str(1000 + 37 * n) for n in range(15)], "category, 15 values"),
        ("StoreNo", ["17", "18"], "category, 2 values"),
        (
            "size",
            ["M", "m"],
            "category, 2 values; 1 value kept apart from a near-duplicate, such as 'M' and 'm'",
        ),
        ("model", ["CAD100", "CAD200"], "category, 2 values"),
    ],
)
def test_kinds(name, cells, use):
    assert features_of({"item": IDS, name: cells * (60 // len(cells))}).report["columns"][name] == use


@pytest.mark.parametrize("dtype", [int, bool])
def test_a_matrix_of_any_type_is_a_vector(dtype):
    matrix = np.eye(3)[np.arange(60) % 3]
    found = features_of({"item": IDS, "x": matrix.astype(dtype)}).numbers
    np.testing.assert_allclose(found, (matrix - 1 / 3) / (2 / 3) ** 0.5, atol=1e-6)


@pytest.mark.parametrize("form", ["{} EUR", "USD {}", "{}zł", "R$ {}"])
def test_logs_and_features_read_prices_alike(read, form):
    prices = [form.format(price) for price in ("1,234.50", "0.50")]
    assert read({"user": [1, 2], "item": [1, 1], "value": prices}).pairs.values.tolist() == [1234.5, 0.5]
    assert features_of({"item": [1, 2], "price": prices}).schema.columns[0].mean == (617.5,)


def test_mixed_currencies_are_pointed_out():
    with pytest.warns(ncf.NcfWarning, match="mixes EUR and JPY"):
        features_of({"item": [1, 2], "price": ["5 EUR", "900 JPY"]})


@pytest.mark.parametrize("sentinels", [1, 25])
def test_a_sentinel_does_not_flatten_a_column(sentinels):
    prices = np.arange(60 - sentinels) * 1.5 + 0.25
    found = features_of({"item": IDS, "price": [*prices, *[99999999] * sentinels]}).numbers[:, 0]
    np.testing.assert_allclose(found, [*(prices - prices.mean()) / prices.std(), *[5] * sentinels], atol=1e-6)


def test_the_advice_on_a_kind_keeps_the_other_columns():
    table = {"item": IDS, "shelf": SHELVES, "year": [*map(str, range(1970, 2029)), "unknown"]}
    with pytest.warns(ncf.NcfWarning, match="--feature-kinds year:category"):
        features_of(table)
    for kinds in (["year:category"], {"year": "category"}):
        columns = features_of(table, feature_kinds=kinds).schema.columns
        assert [(column.name, column.kind) for column in columns] == [
            ("shelf", "category"),
            ("year", "category"),
        ]
    with pytest.raises(ncf.ConfigError, match="NAME:KIND"):
        FeatureConfig(feature_kinds=["year"])


CLEAN = "id,colour,price,shelf\na,red|blue,2.5,tea\nb,red,4.5,tea\nc,blue,,jam\nd,red,1.5,jam\n"
LONG = "a,colour,red a,shelf,tea a,price,2.5 b,colour,red b,price,4.5 b,shelf,tea c,colour,blue c,shelf,jam "
LONG += "d,price,1.5 d,shelf,jam a,colour,blue d,colour,red"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN + CLEAN,
        "id,colour,price,shelf\na,red,2,tea\na,blue,3,\nb,red,4.5,tea\nc,blue,,jam\nd,red,,jam\nd,,1.5,jam\n",
        "id,feature,value\n" + LONG.replace(" ", "\n"),
    ],
    ids=["copies", "variants", "long form"],
)
def test_the_rows_of_an_id_are_merged(write, text):
    assert features_of(write(text)).fingerprint() == features_of(write(CLEAN)).fingerprint()


def test_a_further_file_in_long_form_may_lack_a_feature(write):
    further = reading.further(
        write("id,feature,value\nz,shelf,jam\n", "z.csv"), features_of(write(CLEAN)), None
    )
    assert (values(further, 0), values(further, 2)) == ({"z": set()}, {"z": {"jam"}})


def test_a_column_of_the_log():
    log = {"user": range(120), "item": IDS * 2, "shelf": SHELVES * 2}
    split = ncf.split(log, split="none", item_features=log, feature_cols=["shelf"])
    assert values(split.features["items"]) == {
        item: {shelf} for item, shelf in zip(IDS, SHELVES, strict=True)
    }
    assert "merged: 60 rows repeating an id" in split.features["items"].describe()


@pytest.mark.parametrize(
    "ids", [IDS, range(60), ["".join(word) for word in itertools.permutations("abcde", 3)]]
)
def test_ids_as_keys(write, ids):
    frame = pd.DataFrame({"title": [f"Thing {n}" for n in range(60)], "shelf": SHELVES}, index=list(ids))
    sources = [frame.to_dict("index"), frame.to_dict(), {"products": frame.to_dict("index")}]
    sources += [write(json.dumps(source), f"{n}.json") for n, source in enumerate(sources)]
    expected = features_of(frame.rename_axis("id")).fingerprint()
    assert {features_of(source).fingerprint() for source in sources} == {expected}


def test_keys_with_one_value_and_keys_that_only_number_the_rows(write):
    expected = {item: {shelf} for item, shelf in zip(IDS, SHELVES, strict=True)}
    assert values(features_of(dict(zip(IDS, SHELVES, strict=True)))) == expected
    assert values(features_of({"c1": IDS, "c2": SHELVES})) == expected
    assert features_of({"p1": [0.5, 1, 2], "p2": [1.5, 0, 3]}).numbers.shape == (2, 3)
    for orient, name in itertools.product(("index", "columns"), ("Handle", "item_id")):
        features = features_of(write(pd.DataFrame({name: IDS, "shelf": SHELVES}).to_json(orient=orient)))
        assert (values(features), len(features.schema.columns)) == (expected, 1)


def test_the_remedies_for_weights_and_sparse_matrices_work():
    weights = [{shelf: 0.5, "price": n % 4 / 4} for n, shelf in enumerate(SHELVES)]
    with pytest.raises(ncf.DataError, match=r"holds dictionaries.*fillna\(0\)"):
        features_of(list(zip(IDS, weights, strict=True)))
    assert features_of(pd.DataFrame(weights).fillna(0).assign(item=IDS)).numbers.shape == (60, 4)
    matrix = scipy.sparse.csr_array(np.eye(3)[np.arange(60) % 3])
    with pytest.raises(ncf.DataError, match=r"sparse matrix.*tolil\(\).rows"):
        features_of({"item": IDS, "vector": matrix})
    features = features_of({"item": IDS, "tags": matrix.tolil().rows})
    assert values(features) == {item: {str(n % 3)} for n, item in enumerate(IDS)}


def test_a_stored_misreading_goes_on():
    """A run that took these columns for categories and numbers is given the same file again when it resumes."""
    table = {
        "item": IDS,
        "genre": ["a, b", "b, a", "a"] * 20,
        "new": ["1", ""] * 30,
        "seq": ["0 1", "1 0"] * 30,
    }
    old = features_of(table, feature_kinds=["genre:category", "new:number", "seq:number"])
    assert old.schema.columns[2] == Column("seq", "number", mean=(5.5,), spread=4.5)
    assert (
        reading.read(table, "items", FeatureConfig(), like=old.schema)[0].fingerprint() == old.fingerprint()
    )
    assert reading.further(table, old, None).fingerprint() == old.fingerprint()


def test_caps_hold_for_new_values_and_for_a_file_that_is_given_again():
    log = {"user": [n % 7 for n in range(120)], "item": IDS * 2}
    table = {"item": IDS, "brand": SHELVES, "colours": [",".join(some) for some in BASKETS[:60]]}
    model = ncf.train(log, item_features=table, model="mf", epochs=1, split="none", quiet=True)
    colours = dict(zip(IDS, BASKETS, strict=False))
    lists = [
        model.recommend([0], cap={"colours": 1}, **more)["item"] for more in ({}, {"item_features": table})
    ]
    assert list(lists[0]) == list(lists[1])
    assert set(Counter(colour for item in lists[0] for colour in colours[item]).values()) == {1}

    arrivals = {"item": [f"n{n}" for n in range(6)], "brand": ["Acme"] * 5 + ["Zeta"], "colours": ["red"] * 6}
    rules, larger = {"cap": {"brand": 2}, "allow": arrivals["item"]}, model.with_features(arrivals)
    assert (
        len(larger.recommend([0], **rules)) == len(model.recommend([0], item_features=arrivals, **rules)) == 3
    )
    assert len(larger.with_features(arrivals | {"brand": list("aabbcc")}).recommend([0], **rules)) == 6


def test_unusual_names_stay_a_header_above_numbers_with_a_gap(write):
    features = features_of(write("Handle,Vendor,weight\np1,acme,n/a\np2,acme,0.5\np3,zeta,1.5\n"))
    assert (list(features.ids), features.report["columns"]["weight"]) == (["p1", "p2", "p3"], "number")
