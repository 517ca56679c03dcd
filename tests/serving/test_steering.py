"""Pins, boosts, allow and novelty: lists worked by hand, in a batch, alone, from the command and over HTTP."""

import asyncio
import dataclasses
import json
import math
import resource
from types import SimpleNamespace

import httpx
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import ncf_jax as ncf
from ncf_jax.config.serving import ServerConfig
from ncf_jax.recommender import unwrap
from ncf_jax.server import app
from ncf_jax.server.answers import Answers
from ncf_jax.server.metrics import Metrics
from ncf_jax.serving.rules import RulesReader

LISTS = "/v1/recommendations"
pytestmark = pytest.mark.filterwarnings("ignore:Popular items", "ignore:A pin does not")

# Every user gives an item this score. Ann has had b. The mean item has 4 users.
SHOP = pd.DataFrame(
    [
        ("a", 2.0, 12, "x", "new"),
        ("b", 1.0, 8, "x", ""),
        ("c", 0.5, 4, "y", ""),
        ("d", -0.5, 4, "x", ""),
        ("e", -1.0, 1, "y", ""),
        ("f", -2.0, 1, "z", ""),
        ("g", -3.0, 1, "z", "new|sale"),
        ("é", -4.0, 1, "y", "sale"),
    ],
    columns=["item", "score", "users", "brand", "tags"],
)
CASES = [
    ("ann", {}, "acde"),
    ("ann", {"pin": ["é", "c", "é"]}, "écad"),
    ("ann", {"pin": list("gfedc")}, "gfed"),
    ("ann", {"pin": ["b", "g"]}, "gacd"),
    ("ann", {"pin": ["b", "g"], "keep_seen": True}, "bgac"),
    ("ann", {"pin": ["g", "e"], "where": {"brand": "y"}}, "ecé"),
    ("ann", {"pin": ["g", "e"], "exclude": ["g", "a"]}, "ecdf"),
    ("ann", {"pin": ["d", "g", "f"], "cap": {"brand": 1}}, "dgc"),
    # ln 5 = 1.61 lifts c to 2.11 and e to 0.61. A factor for the score itself would sink e.
    ("ann", {"boost": {"brand": {"y": 5}}}, "caed"),
    # ln 1000 = 6.91 brings f and g from beyond the first four.
    ("ann", {"boost": {"brand": {"z": 1000}}}, "fgac"),
    # ln 0.1 = -2.30 lowers a to -0.30 and d to -2.80.
    ("ann", {"boost": {"brand": {"x": 0.1}}}, "caef"),
    # g has both tags and the brand: -3 + 3 ln 3 = 0.30.
    ("ann", {"boost": {"tags": {"new": 3, "sale": 3}, "brand": {"z": 3}}}, "acgd"),
    ("ann", {"boost": {"brand": {"z": 1000}}, "cap": {"brand": 1}}, "fac"),
    ("ann", {"allow": list("gbé")}, "gé"),
    # Less 1.5 ln(1 + users / 4): a -0.08, c -0.54, e -1.33, d -1.54.
    ("ann", {"novelty": 1}, "aced"),
    ("ann", {"novelty": 0.5}, "acde"),
    # With ln 2 more for y: c 0.15, a -0.08, e -0.64.
    ("ann", {"novelty": 1, "boost": {"brand": {"y": 2}}, "pin": ["f", "g"], "allow": list("abcdeg")}, "gcae"),
    ("visitor", {}, "abcd"),
    # By 1 + users: a 13, f and g 2 * 5, b 9.
    ("visitor", {"boost": {"brand": {"z": 5}}, "pin": ["é"]}, "éafg"),
    # (1 + users) / (1 + users / 4)^1.5: c and d 1.77, b 1.73, a 1.63, the others 1.43.
    ("visitor", {"novelty": 1}, "cdba"),
]


@pytest.fixture(scope="module")
def shop(small, tmp_path_factory):
    """The model, which is saved in `run` beside its `catalogue`."""
    pairs = [(f"u{n}", row.item) for row in SHOP.itertuples() for n in range(row.users - (row.item == "b"))]
    log = pd.DataFrame([("ann", "b"), *pairs], columns=["user", "item"])
    model, info = unwrap(ncf.train(log, model="mf", split="none", **small | {"epochs": 1}))
    table = jnp.zeros_like(model.params["item_table"]).at[:, -1].set(SHOP.score.to_numpy())
    folder = tmp_path_factory.mktemp("shop")
    shop = ncf.Recommender(dataclasses.replace(model, params=model.params | {"item_table": table}), info)
    shop.run, shop.catalogue = folder / "run", folder / "items.csv"
    shop.save(shop.run)
    SHOP[["item", "brand", "tags"]].to_csv(shop.catalogue, index=False)
    return shop


def client_of(model, catalogue, block=None, **settings):
    inner, info = unwrap(model)
    answers = Answers(
        "run", info, RulesReader(inner, info.config).read({"items": catalogue}, block=block), None
    )
    routes = app.build(SimpleNamespace(answers=answers, metrics=Metrics()), ServerConfig(**settings), None)

    async def send(method, path, **options):
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(routes), base_url="http://localhost"
        ) as client:
            return await client.request(method, path, **options)

    return SimpleNamespace(
        get=lambda path: asyncio.run(send("GET", path)),
        post=lambda path, **options: asyncio.run(send("POST", path, **options)),
    )


def listed(response):
    return "".join(row["item"] for row in response.raise_for_status().json()["items"])


def as_flags(user, controls, folder):
    flags = []
    for name, value in controls.items():
        if name in ("allow", "exclude"):
            lines = value if name == "allow" else ["user,item", *(f"{user},{item}" for item in value)]
            (folder / name).write_text("\n".join(lines), "utf-8")
            value = [folder / name]
        elif name == "boost":
            value = [
                f"{feature}={key}:{factor}" for feature in value for key, factor in value[feature].items()
            ]
        elif isinstance(value, dict):
            value = ["{}={}".format(*pair) for pair in value.items()]
        flags += [f"--{name.replace('_', '-')}", *([] if value is True else np.atleast_1d(value))]
    return flags


@pytest.mark.parametrize(("user", "controls", "expected"), CASES)
def test_a_list_is_the_one_worked_by_hand(shop, command, tmp_path, user, controls, expected):
    has_features = bool(controls.keys() & {"boost", "where", "cap"})
    options = controls | ({"item_features": shop.catalogue} if has_features else {})
    assert "".join(shop.recommend(user, 4, **options)["item"]) == expected
    response = client_of(shop, shop.catalogue).post(LISTS, json={"user": user, "k": 4} | controls)
    assert listed(response) == expected

    flags = as_flags(user, controls, tmp_path) + ["--item-features", shop.catalogue] * has_features
    batch = command(
        "recommend", shop.run, "--users", "u1", user, "u9", "-k", 4, "--json", "--devices", 1, *flags
    )
    assert (
        "".join(row["item"] for row in json.loads(batch[1])["recommendations"] if row["user"] == user)
        == expected
    )


def test_scores_include_the_boost_and_a_pin_has_none(shop):
    frame = shop.recommend(
        "ann", 3, pin="g", boost={"brand": {"y": 5}}, item_features=shop.catalogue, explain=True
    )
    assert frame["score"] == [None, pytest.approx(0.5 + math.log(5)), 2]
    assert [reason == "pinned" for reason in frame["reason"]] == [True, False, False]


def test_what_has_no_effect_is_reported_and_the_services_block_list_holds(shop):
    client = client_of(shop, shop.catalogue, block=["c"])
    query = {
        "pin": ["c", "?", "b", "g"],
        "allow": [*"abcg", "!"],
        "boost": {"brand": {"v": 2, "x": 2, "w": 2}},
    }
    response = client.post(LISTS, json={"user": "ann"} | query)
    assert listed(response) == "ga"
    assert response.json()["warnings"] == [
        "Skipped 1 item of the allow list that the model does not know, such as '!'.",
        "Skipped 1 item of the pin list that the model does not know, such as '?'.",
        "A pin does not override allow, block or where, which leave out 'c'.",
        "No item has 'v' or 'w' as its 'brand'.",
        "A pin does not override exclude, cap or what the user has had, which leave out 'b'.",
    ]
    assert listed(client.post(LISTS, json={"user": "ann", "allow": [], "pin": ["a"]})) == ""


@pytest.mark.parametrize(
    "controls",
    [
        *({"boost": {"brand": {"x": factor}}} for factor in (0, -1, math.inf, math.nan, True, "many")),
        {"boost": {"brand": 2}},
        {"boost": {"colour": {"red": 2}}},
        {"novelty": 1.5},
        {"novelty": -0.1},
        {"pin": [1.5]},
    ],
)
def test_a_wrong_control_is_refused(shop, controls):
    options = {"item_features": shop.catalogue, "cap": {"brand": 9}}
    with pytest.raises(ncf.NcfError, match="boost|novelty|pin|colour"):
        shop.recommend("ann", **controls, **options)
    assert client_of(shop, shop.catalogue).post(LISTS, content=json.dumps(controls)).status_code == 422


def test_the_encoding_reaches_the_lists_of_ids(shop, command, tmp_path):
    for name, ids in {"allow": "a é g", "block": "é", "users-file": "Zoé"}.items():
        (tmp_path / name).write_text(ids.replace(" ", "\n"), "cp850")
    for name, expected in {"allow": "agé", "block": "abcdefg", "users-file": "abcdefgé"}.items():
        flags = [f"--{name}", tmp_path / name, *["--users", "Zoé"] * (name != "users-file")]
        output = command("recommend", shop.run, "--encoding", "cp850", "--json", "--devices", 1, *flags)[1]
        rows = json.loads(output)["recommendations"]
        assert [(row["user"], row["item"]) for row in rows] == [("Zoé", item) for item in expected]


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory):
    path = tmp_path_factory.mktemp("catalogue") / "items.csv"
    path.write_text("item,brand\n" + "".join(f"i{n},b{n % 7 if n % 200 else 'rare'}\n" for n in range(1500)))
    return path


def test_similar_items_take_where_and_exclude(trained, command, catalogue):
    model = ncf.load(trained(), devices=1)
    first, *others = (item for item in model.similar_items("i5", 120)["similar"] if int(item[1:]) % 7 == 3)
    rules = {"where": {"brand": ["b3", "other"]}, "exclude": [first]}
    with pytest.warns(ncf.NcfWarning, match="No item has 'other'"):
        assert model.similar_items("i5", item_features=catalogue, **rules)["similar"] == others[:10]
    answer = client_of(model, catalogue).post("/v1/similar", json={"item": "i5"} | rules).json()
    assert [row["item"] for row in answer["items"]] == others[:10]
    assert answer["warnings"] == ["No item has 'other' as its 'brand'."]
    flags = "--where", "brand=b3", "--exclude", first, "--item-features", catalogue, "--json", "--devices", 1
    rows = json.loads(command("similar", trained(), "--items", "i5", "i6", *flags)[1])["similar"]
    assert [row["similar"] for row in rows[:10]] == others[:10]


@pytest.fixture(scope="module")
def reranked(small):
    """With many more items than a user has candidates."""
    return ncf.train(ncf.demo(300, 1500, 9000, repeats=0.3), horizon="4w", **small)


@pytest.mark.parametrize("cart", [[], ["i5", "i40"]])
def test_a_reranked_list_takes_a_boost_from_beyond_its_candidates(reranked, catalogue, cart):
    def scores(**controls):
        frame = reranked.recommend("u3", 100, cart=cart, **controls)
        return dict(zip(frame["item"], frame["score"], strict=True))

    plain, mild = scores(), scores(boost={"brand": {"b1": 2}}, item_features=catalogue)
    common = plain.keys() & mild.keys()
    assert len(common) > 50
    for item in common:
        is_boosted = int(item[1:]) % 7 == 1 and int(item[1:]) % 200
        assert mild[item] == pytest.approx(plain[item] + math.log(2) * bool(is_boosted), abs=1e-4)
    rare = set(reranked.recommend("u3", cart=cart, where={"brand": "brare"}, item_features=catalogue)["item"])
    assert len(rare - plain.keys()) >= 4
    assert set(list(scores(boost={"brand": {"brare": 1e12}}, item_features=catalogue))[: len(rare)]) == rare


@pytest.mark.parametrize("cap", [{}, {"brand": 2}, {"brand": 20}])
def test_a_reranked_list_is_the_same_in_a_batch_over_http_and_for_any_k(reranked, catalogue, cap):
    controls = {"pin": ["i700", "i9"], "boost": {"brand": {"b1": 30}}, "novelty": 0.4, "cap": cap}
    controls["allow"] = [item for item in reranked.items if int(item[1:]) % 11]
    users, client = ["u1", "u2", "u3", "visitor"], client_of(reranked, catalogue)
    batch = reranked.recommend(users, 100, item_features=catalogue, **controls).to_pandas()
    for user in users:
        expected = batch.item[batch.user == user].tolist()
        assert len(expected) >= 14
        for k in (10, 37):
            answer = client.post(LISTS, json={"user": user, "k": k} | controls).json()
            assert [row["item"] for row in answer["items"]] == expected[:k]


def test_the_log_has_each_answer_and_a_full_disk_fails_no_request(shop, tmp_path):
    client = client_of(shop, shop.catalogue, log_lists=str(path := tmp_path / "shown"))
    query = {"user": "ann", "k": 2, "pin": ["g"], "history": ["a"]}
    answers = [client.post(LISTS, json=query).json(), client.post("/v1/similar", json={"item": "a"}).json()]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (path.stat().st_size + 20, limits[1])
    )  # room for part of a line
    try:
        with pytest.warns(ncf.NcfWarning, match="not logged") as warned:
            unlogged = [listed(client.post(LISTS, json=query)) for _ in range(3)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (unlogged, len(warned)) == (["gc"] * 3, 1)
    assert "ncf_unlogged_lists_total 3.0" in client.get("/metrics").text

    answers.append(client.post(LISTS, json={}).json())
    lines = list(map(json.loads, path.read_text().splitlines()))
    assert len({answer["id"] for answer in answers}) == 3
    assert [(line["id"], line["items"]) for line in lines] == [
        (answer["id"], [row["item"] for row in answer["items"]]) for answer in answers
    ]
    assert lines[0].items() >= {"user": "ann", "run": "run", "request": {"k": 2, "pin": ["g"]}}.items()
    assert lines[1].items() >= {"route": "similar", "item": "a"}.items()


def test_the_log_is_never_appended_to_another_file(shop, tmp_path):
    for path, cause in ((shop.catalogue, "not a log of lists"), (tmp_path / "no/log", "Cannot write")):
        with pytest.raises(ncf.StorageError, match=cause):
            client_of(shop, shop.catalogue, log_lists=str(path))
