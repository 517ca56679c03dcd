import csv
import json
import re
import statistics

import numpy as np
import pytest
import pytrec_eval

import ncf_jax as ncf
from ncf_jax.cli import parser


def test_metrics_agree_with_pytrec_eval(log):
    split = ncf.split(log, split="random", test_share=0.3)
    test, earlier = split.matrix("test").toarray(), split.matrix("train", "validation").toarray()
    scores = np.random.default_rng(0).normal(size=test.shape) + test
    users = np.flatnonzero(test.any(1))
    truth = {f"u{user}": {str(item): 1 for item in np.flatnonzero(test[user])} for user in users}
    lists = np.argsort(np.where(earlier, np.inf, -scores))[:, :5]
    listed = {f"u{user}": {str(item): float(scores[user, item]) for item in lists[user]} for user in users}
    names = {"hr": "success_5", "ndcg": "ndcg_cut_5", "recall": "recall_5", "precision": "P_5"}
    names |= {"mrr": "recip_rank", "map": "map_cut_5"}
    expected = pytrec_eval.RelevanceEvaluator(truth, set(names.values())).evaluate(listed)

    rows = list(ncf.evaluate(scores.__getitem__, split, k=5).per_user())
    assert [row["user"] for row in rows] == list(truth)
    for row in rows:
        relevant = len(truth[row["user"]])
        row["map@5"] *= min(relevant, 5) / relevant  # trec_eval divides by all that is relevant
        for ours, theirs in names.items():
            assert row[f"{ours}@5"] == pytest.approx(expected[row["user"]][theirs])


def test_a_function_is_evaluated_as_the_model_behind_it(trained, log):
    model = ncf.load(trained(), devices=1)
    scores = model.score(np.repeat(list(log.users), 120), list(log.items) * 200).reshape(200, 120)
    for candidates in ("all", 20):
        own, function = (
            model.evaluate(5, candidates),
            ncf.evaluate(scores.__getitem__, ncf.split(log), 5, candidates),
        )
        table = ncf.compare({"model": own, "function": function})
        assert (table["ndcg_difference"][1], table["p"][1]) == (0, 1)
    low, high = own.intervals()["hr@5"]
    assert low < own["hr@5"] < high
    pairs = model.evaluate_pairs("u1", log.items, scores[1] > np.median(scores[1]))
    assert pairs["auc"] == 1


def test_runs_are_compared_with_the_first_and_drawn(trained, command, tmp_path):
    runs = trained(), trained(learning_rate=0.03)
    status, output, _ = command("compare", *runs, "--json", "--plot", tmp_path / "curves.svg")
    first, second, popularity = json.loads(output)["runs"]
    assert (status, first["run"], popularity["run"]) == (0, str(runs[0]), "popularity")
    assert second["ndcg_difference"] == pytest.approx(second["ndcg@10"] - first["ndcg@10"])
    assert second["low"] < second["ndcg_difference"] < second["high"]
    assert "validation ndcg@10" in (tmp_path / "curves.svg").read_text()
    assert "--overwrite" in command("compare", *runs, "--plot", tmp_path / "curves.svg")[2]


def test_other_splits_and_protocols_are_refused(trained):
    model, other = (ncf.load(run, devices=1) for run in (trained(), trained(validation_share=0)))
    with pytest.raises(ncf.DataError, match="different data or splits"):
        ncf.compare([model, other])
    with pytest.raises(ncf.ConfigError, match="differ in candidates"):
        ncf.compare({"all": model, "sampled": model.evaluate(candidates=20)})


def test_runs_that_differ_only_in_the_seed_share_a_row_and_a_colour(trained, command, tmp_path):
    runs = [str(run) for run in (trained(), trained(learning_rate=0.03), trained(seed=1))]
    flags = "--json", "--devices", 1
    result = json.loads(command("compare", "-k", 10, 5, *runs, *flags, "--plot", tmp_path / "curves.svg")[1])
    assert result["groups"] == {runs[0]: [runs[0], runs[2]], runs[1]: [runs[1]]}
    group, other, _ = result["runs"]
    first, second, third, _ = json.loads(command("compare", *runs, "--no-group-seeds", *flags)[1])["runs"]
    seeds = [first["ndcg@10"], third["ndcg@10"]]
    assert (group["seeds"], other["seeds"], other["ndcg@10_std"]) == (2, 1, None)
    assert group["ndcg@10"] == pytest.approx(statistics.mean(seeds))
    assert group["ndcg@10_std"] == pytest.approx(statistics.stdev(seeds))
    assert other["ndcg_difference"] == pytest.approx(second["ndcg@10"] - statistics.mean(seeds))
    assert group["hr@5"] < group["hr@10"]
    blue, orange, green = "#1f77b4", "#ff7f0e", "#2ca02c"
    picture = (tmp_path / "curves.svg").read_text()
    assert picture.count(blue) > picture.count(orange) > picture.count(green) == 0


@pytest.mark.parametrize(
    ("line", "k", "runs"),
    [("-k 5 a b", [5], "a b"), ("a b -k 5 7", [5, 7], "a b"), ("-k 5 20 7 a", [5, 20], "7 a")],
)
def test_k_may_stand_before_the_runs(tmp_path, monkeypatch, line, k, runs):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "7").mkdir()
    flags = parser.build().parse_args(["compare", *line.split()])
    assert (flags.k, flags.runs) == (k, runs.split())


@pytest.fixture(scope="module")
def evaluations(log):
    split = ncf.split(log)
    scores = np.random.default_rng(0).normal(size=(3, 200, 120))
    return [ncf.evaluate(each.__getitem__, split, [5, 100]) for each in scores]


def test_names_stay_text_in_every_format(evaluations, tmp_path):
    name = "=a|b_c & <i>\\input 5%\n"
    with pytest.warns(ncf.NcfWarning, match="--no-escape-formulas"):
        table = ncf.compare({name: evaluations[:2], "[other]": evaluations[2]}, out=tmp_path / "table.csv")
    table.save(tmp_path / "exact.csv", escape_formulas=False)
    assert f'\n"{name}",' in (tmp_path / "exact.csv").read_text()
    mean = f"{(evaluations[0]['hr@5'] + evaluations[1]['hr@5']) / 2:.4f}"
    with (tmp_path / "table.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["run"] for row in rows] == [f"'{name}", "[other]", "popularity"]
    assert [float(row["ndcg@5"]) for row in rows] == table["ndcg@5"]
    assert "whole catalogue" in rows[0]["protocol"]
    assert rf"| =a\|b\_c \& \<i\>\\\\input 5%\\n | 2 | {mean} ± " in table.to_markdown()
    table.save(tmp_path / "table.tex")
    lines = [line for line in (tmp_path / "table.tex").read_text().splitlines() if not line.startswith("%")]
    assert lines[0].startswith(r"\begin{tabular}")
    assert lines[4].startswith(r"{=a\textbar{}b\_c \& \textless{}i\textgreater{}\textbackslash{}")
    assert rf"5\%\textbackslash{{}}n}} & 2 & {mean} $\pm$ " in lines[4]
    assert lines[5].startswith("{[other]} & 1 & ")


def test_no_figure_is_cut_at_80_columns(evaluations, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for result in (evaluations[0], ncf.compare({"long" * 30: evaluations[:2], "short": evaluations[2]})):
        lines = [line for line in repr(result).splitlines() if re.search(r"\d\.\d{4}", line)]
        assert max(map(len, lines)) <= 80
        assert all(metric in repr(result) for metric in evaluations[0])


def test_mistakes_say_what_to_do(evaluations, tmp_path):
    for runs, options, advice in [
        ([evaluations[:2], evaluations[2]], {}, "name them"),
        ({"function": len}, {}, "ncf.evaluate"),
        ({"none": []}, {}, "one run or more"),
        (evaluations, {"k": [5, 0]}, "at least 1"),
        (evaluations, {"out": tmp_path / "table.xlsx"}, ".md, .csv, .tex"),
        (evaluations, {"out": "gs://bucket/table.md"}, "URL"),
    ]:
        with pytest.raises(ncf.ConfigError, match=advice):
            ncf.compare(runs, **options)
