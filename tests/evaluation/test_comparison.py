import json

import numpy as np
import pytest
import pytrec_eval

import ncf_jax as ncf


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


def test_a_function_is_judged_as_the_model_behind_it(trained, log):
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
