"""The routes by which the page looks around, and the catalogue of the generated shop."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import ncf_jax as ncf
from ncf_jax.config.data import SplitConfig
from ncf_jax.data import demo
from ncf_jax.data.splitting import split
from ncf_jax.ranking.lists import Popularity
from ncf_jax.server.browsing import Directory, ItemQuery, with_demo_catalogue
from ncf_jax.serving.categories import Catalogue
from ncf_jax.serving.rules import Rules


def rules_of(data, titles=None):
    parts = split(data, SplitConfig(split="none"))
    model = SimpleNamespace(split=parts, popularity=Popularity.of(len(parts.items), parts.train))
    return Rules(model, Catalogue(parts, 0, None, None), np.ones(len(parts.items), bool), titles)


def test_a_search_ignores_case_accents_and_punctuation_and_puts_the_closest_first():
    titles = {"1": "Steak", "2": "Green tea", "3": "Tea, black (100%)", "4": "Amélie", "tea": "Kettle"}
    users = {"1": 4, "2": 2, "3": 3, "4": 1, "tea": 1, "untitled": 5}
    log = pd.DataFrame([{"user": f"u{n}", "item": item} for item in users for n in range(users[item])])
    directory = Directory(rules_of(ncf.read(log), titles))
    for search, expected in {
        " tea ": ["tea", "3", "2", "1"],
        "BLACK tea": ["3"],
        "(100%)": ["3"],
        "amelie": ["4"],
        "untit": ["untitled"],
        "t.a*": [],
        "": ["untitled", "1", "3", "2", "4", "tea"],
    }.items():
        assert [row["item"] for row in directory.find_items(ItemQuery(search=search))["items"]] == expected


def test_a_history_has_values_and_types_and_says_how_long_it_is():
    log = pd.DataFrame({"user": "a", "item": range(1005), "rating": 0.1, "event": "view"})
    log = log.assign(time=1_700_000_000 + log.item)
    answer = Directory(rules_of(ncf.read(log))).history("a")
    assert (answer["total"], len(answer["history"])) == (1005, 1000)
    assert answer["history"][-1] == {"item": "1004", "time": 1_700_001_004, "event": "view", "value": 0.1}


def test_the_routes(service, log):
    served = service.get("/v1/model").json()
    assert (served["users"], served["items"], served["eligible"], served["max_k"]) == (200, 120, 106, 100)
    assert served["features"].keys() == {"brand", "tags", "size"}, "a title groups no items"
    assert served["features"]["tags"] == ["t2", "t3", "t5"]

    first, second = (service.get("/v1/users", params={"sample": 20}).json()["users"] for _ in range(2))
    assert first != second
    assert len(set(first) & set(log.users)) == 20

    found = service.get("/v1/items", params={"search": "thing 11", "k": 3}).json()
    assert (found["items"][0]["item"], len(found["items"]), found["total"]) == ("i11", 3, 11)
    named = service.get("/v1/items", params={"item": ["i30", "unknown", "i2"]}).json()["items"]
    assert [(row["item"], row["eligible"]) for row in named] == [("i30", True), ("i2", False)]
    assert named[0]["features"] == {"brand": ["b2"], "tags": ["t2", "t3", "t5"], "size": ["40"]}
    for query in ("users?sample=0", "users?sample=101", "items?k=101", "items?title=a"):
        assert service.get(f"/v1/{query}").status_code == 422


@pytest.mark.parametrize("repeats", [0, demo.SHOP_REPEATS])
def test_the_generated_shop_has_titles_and_categories_that_follow_its_tastes(repeats):
    data = ncf.demo(repeats=repeats)
    plain = rules_of(data)
    rules = with_demo_catalogue(plain, data)
    assert len({rules.titles[item] for item in data.items}) == len(data.items)
    assert rules.catalogue.read_all() == ["category", "brand"]
    categories = demo.item_table().to_pandas().set_index("item").category[data.items.ids(data.pairs.items)]
    counts = pd.crosstab(data.pairs.users(), categories.to_numpy())
    assert counts.max(axis=1).sum() > 0.45 * len(data.pairs)
    assert with_demo_catalogue(plain._replace(titles={"i1": "Own"}), data).titles == {"i1": "Own"}
    assert with_demo_catalogue(plain, SimpleNamespace(source="orders.csv")) is plain
