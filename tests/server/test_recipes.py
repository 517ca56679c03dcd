"""The manual's recipes for a service, steering, an A/B test and a scorer of one's own, as they are printed."""

import json
import re
import shlex
import sys
from pathlib import Path

import httpx
import pandas as pd
import pytest

import ncf_jax as ncf

DOCS = Path(__file__).parents[2] / "docs"
OTHER = "\nclass Wide(Projected):\n    item_width: int = 24\n\nwide = Wide()\n\ndef needy(width): ...\n"


def blocks(page, section, language):
    text = (DOCS / page).read_text().partition(f"# {section}\n")[2].partition("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(page, section):
    return [shlex.split(line)[1:] for line in blocks(page, section, "sh")[0].splitlines()]


@pytest.fixture
def folder(tmp_path, monkeypatch, trained, item_files):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("runs").mkdir()
    Path("runs/shop").symlink_to(trained())
    Path("items.csv").symlink_to(item_files[1])
    yield tmp_path
    sys.modules.pop("scorers", None)


def test_the_service(folder, serving):
    _, serve, (address, _, body) = commands("service.md", "The HTTP service")
    with serving(*serve[1:]) as client:
        answer = client.post(httpx.URL(f"http://{address}").path, content=body).json()
    expected = ncf.load("runs/shop", devices=1).recommend("u17", 3, keep_seen=True)
    assert [row["item"] for row in answer["items"]] == expected["item"]


def test_steering(folder, command):
    names = {"ncf": ncf}
    exec(*blocks("serving.md", "Steering", "python"), names)
    rows = json.loads(command(*commands("serving.md", "Steering")[0], "--json")[1])["recommendations"]
    assert [row["item"] for row in rows] == names["lists"]["item"]
    assert rows[0]["item"] == "i42" != names["model"].recommend("u17")["item"][0]


def test_an_ab_test(folder, serving, monkeypatch):
    (ask, analyse), names = blocks("service.md", "An A/B test", "python"), {}
    with serving(*commands("service.md", "An A/B test")[0][1:]) as client:
        monkeypatch.setattr(httpx, "post", lambda url, **options: client.post(httpx.URL(url).path, **options))
        exec(ask, names)
        answers = {f"u{n}": names["recommend"](f"u{n}") for n in range(20)}
    plain = ncf.load("runs/shop", devices=1)
    # Only those users click whose scores are the model's own.
    clicks = [
        answer["id"]
        for user, answer in answers.items()
        if answer["items"][0]["score"] == pytest.approx(plain.recommend(user)["score"][0], abs=1e-4)
    ]
    pd.DataFrame({"list": clicks}).to_csv("clicks.csv")
    exec(analyse, names)
    assert names["rates"]["mean"].to_dict() == {0: 1, 0.5: 0}


@pytest.mark.filterwarnings("ignore:The model is")
def test_the_example_scorer_is_served_and_only_a_flag_imports_it(folder, serving, command, log):
    (scorer,) = blocks("extending.md", "A scorer", "python")
    Path("scorers.py").write_text("import flax.linen as nn\n" + scorer.partition("ncf.train")[0] + OTHER)
    pairs = log.pairs
    columns = {"user": log.users.ids(pairs.users()), "item": log.items.ids(pairs.items), "time": pairs.times}
    pd.DataFrame(columns).to_csv("orders.csv", index=False)
    train, serve = commands("extending.md", "On the command line")
    assert command(*train, "--devices", 1)[0] == 0

    model = ncf.load("runs/mine", model=sys.modules.pop("scorers").Projected(), devices=1)
    status, _, error = command("recommend", "runs/mine")
    assert (status, "--model MODULE:NAME" in error, "scorers" in sys.modules) == (2, True, False)
    with serving(*serve[1:]) as client:
        for query in (
            {"user": "u1"},
            {"user": "u2", "novelty": 0.5},
            {"user": "new", "history": ["i5", "i9"]},
        ):
            answer, query = client.post("/v1/recommendations", json=query).json(), dict(query)
            expected = model.recommend(query.pop("user"), **query)
            assert [row["item"] for row in answer["items"]] == expected["item"]
            assert [row["score"] for row in answer["items"]] == pytest.approx(expected["score"], abs=1e-4)

    def result(*arguments):
        status, output, error = command(*arguments, "--json", *["--devices", 1] * (arguments[0] != "export"))
        assert status == 0, error
        return json.loads(output)

    own, ndcg = ("runs/mine", "--model", "scorers.py:Projected"), model.evaluate()["ndcg@10"]
    assert result("recommend", *own, "--users", "u1")["recommendations"] == list(model.recommend("u1"))
    assert result("similar", *own, "--items", "i1")["similar"] == list(model.similar_items("i1"))
    assert result("audience", *own, "--items", "i1")["audience"] == list(model.audience("i1"))
    assert result("evaluate", *own)["metrics"]["ndcg@10"] == ndcg
    assert result("export", *own)["items"] == len(model.items)
    offered = "--model", "scorers:wide", "--model", "scorers:Projected"
    table = result("compare", "runs/shop", "runs/mine", "--data", "orders.csv", "--keep-seen", *offered)
    assert [row["run"] for row in table["runs"][:2]] == ["runs/shop", "runs/mine"]
    for name, cause in {
        "scorers:wide": "does not behave",
        "scorers:Other": "there is no Other",
        "scorers:needy": "needs arguments",
        "scorers:nn": "Flax Linen module",
        "absent:Projected": "cannot be imported",
        "Projected": "MODULE:NAME",
    }.items():
        status, _, error = command("evaluate", "runs/mine", "--model", name, "--devices", 1)
        assert (status, cause in error) == (2, True), error
