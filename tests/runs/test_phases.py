"""What holds for every kind of phase, and for a new one."""

import json
import os
import signal
from dataclasses import replace

import numpy as np
import pytest

import ncf_jax as ncf
from ncf_jax.runs import phases, planning
from ncf_jax.runs.phases.contract import Phase, Weights
from ncf_jax.runs.plan import PhasePlan
from ncf_jax.runs.progress import Progress, Results

SOLVED = {"start": "least-squares", "iterations": 3, "epochs": 2, "learning_rate": 0.01, "refit": True}
RUNS = {
    "least-squares": SOLVED,
    "re-ranker": SOLVED | {"rerank": True, "catch_up": True, "data_memory": 2e-5},
    "popularity": {"preset": "next", "max_history": 8, "shared_negatives": 16, "epochs": 2, "refit": True},
}


def kinds_of(run):
    return [phase["kind"] for phase in json.loads((run / "config.json").read_text())["plan"]["phases"]]


def without_times(history):
    return [{name: value for name, value in line.items() if "seconds" not in name} for line in history]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The lists have collapsed")
@pytest.mark.parametrize("kind", RUNS)
def test_a_run_stopped_in_and_between_all_its_phases_ends_as_an_unbroken_one(
    trained, log, small, tmp_path, monkeypatch, kind
):
    if kind == "re-ranker":  # with a basket for each month, so that carts are learnt too
        month = 30 * 86_400 * 10**6
        log = replace(log, pairs=replace(log.pairs, times=log.pairs.times // month * month))
    whole = (
        ncf.train(log, **small | RUNS[kind])
        if kind == "re-ranker"
        else ncf.load(trained(**RUNS[kind]), devices=1)
    )
    begun = set()

    def killed_once(begin):
        def wrapped(self, params, step):
            if self.plan.name not in begun:
                begun.add(self.plan.name)
                raise KeyboardInterrupt
            return begin(self, params, step)

        return wrapped

    for phase in phases.KINDS.values():
        monkeypatch.setattr(phase, "begin", killed_once(phase.begin))
    for stops in range(30):  # noqa: B007
        try:
            interrupt = lambda _: os.kill(os.getpid(), signal.SIGINT)  # noqa: E731
            broken = ncf.train(log, tmp_path, on_epoch=interrupt, **small | RUNS[kind])
            break
        except KeyboardInterrupt:
            with pytest.raises(ncf.StorageError, match="not finished"):
                ncf.load(tmp_path, devices=1)
    assert kind in kinds_of(tmp_path)
    assert ("carts" in begun) == (kind == "re-ranker")
    assert stops == len(whole.history) + len(begun)
    assert without_times(broken.history) == without_times(whole.history)
    assert [
        json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()
    ] == broken.history
    assert broken.recommend()["score"] == whole.recommend()["score"]


def test_the_suite_covers_every_kind():
    assert {"start", "sgd", "carts", *RUNS} == set(phases.KINDS)


class Reversing(Phase):
    """Each of its steps negates all scores."""

    def advance(self, state, step):
        network = state.params["network"]
        return Weights(state.params | {"network": network | {"output": -network["output"]}}), 1, 0.0


@pytest.mark.filterwarnings("ignore:The lists have collapsed")
@pytest.mark.parametrize("length", [1, 3])
def test_a_new_phase_is_logged_validated_and_saved_and_loses_to_a_better_start(
    trained, log, small, stored, tmp_path, monkeypatch, length
):
    before, listed = ncf.load(trained(), devices=1), planning.Planner._phases
    added = PhasePlan("reversing", "reversed", length=length, after="checkpoints")
    monkeypatch.setitem(phases.KINDS, "reversing", Reversing)
    monkeypatch.setattr(planning.Planner, "_phases", lambda *arguments: (*listed(*arguments), added))

    model = ncf.train(log, tmp_path, **small)
    assert [line["phase"] for line in model.history] == ["sgd"] * 4 + ["reversing"] * length
    assert model.history[4]["validation"]["ndcg@10"] < model.history[3]["validation"]["ndcg@10"] / 2
    assert model.recommend()["score"] == before.recommend()["score"]
    best = max(before.history, key=lambda line: line["validation"]["ndcg@10"])
    expected = stored(tmp_path, step=best["step"])["params/network.output"]
    np.testing.assert_array_equal(stored(tmp_path, "reversed")["params/network.output"], -expected)


@pytest.mark.parametrize(("margin", "winner"), [(0.0, "sgd"), (0.01, "least-squares")])
def test_a_phase_with_a_margin_must_gain_that_much(margin, winner):
    results = Results()
    for plan, ndcg in ((PhasePlan("least-squares", "a"), 0.5), (PhasePlan("sgd", "b", margin=margin), 0.503)):
        results.add(plan, Progress(1, history=[{"epoch": 1, "step": 1, "validation": {"ndcg@10": ndcg}}]))
    assert results.best().phase.kind == winner
