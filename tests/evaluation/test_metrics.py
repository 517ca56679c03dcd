from dataclasses import replace

import flax.linen as nn
import numpy as np
import pytest
from scipy.stats import chisquare

import ncf_jax as ncf
from ncf_jax.config.training import EvaluationConfig, TrainConfig
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split
from ncf_jax.data.vocabulary import Vocabulary
from ncf_jax.evaluation import evaluator
from ncf_jax.evaluation.candidates import sample_unseen
from ncf_jax.evaluation.evaluator import Evaluator
from ncf_jax.evaluation.scoring import FunctionScoring
from ncf_jax.models.network import NeuMF
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.placement import Placement
from ncf_jax.parallel.sharded import KINDS
from ncf_jax.ranking.lists import Popularity
from ncf_jax.ranking.model import Model


def pairs(*lists):
    users = np.repeat(range(len(lists)), [len(each) for each in lists])
    return Pairs.of(users, np.concatenate(lists), len(lists))


SPLIT = Split(
    Vocabulary.of("abc"),
    Vocabulary.of("01234567"),
    train=pairs([0], [0, 1], [0, 1, 3]),
    validation=pairs([1], [], [2]),
    test=pairs([3], [2, 4, 6, 7], []),
    candidates=pairs([6, 7], [3], []),
    method="ready",
    description="by hand",
)


class ItemScore(nn.Module):
    def __call__(self, user, items):
        return items[:, 0]


@pytest.fixture(params=["function", "one device", "three devices"])
def by_item(request):
    """Makes a scoring in which every user gives the items the same scores."""

    def make(scores):
        scores = np.array(scores, np.float32)
        if request.param == "function":
            return FunctionScoring(lambda users: np.tile(scores, (len(users), 1)), 8)
        placement = Placement(Devices.take(1 if request.param == "one device" else 3), KINDS["sharded"])
        items = placement.write(placement.zeros(8, 1), np.arange(8), scores[:, None])
        params = {"network": {}, "user_table": placement.zeros(3, 1), "item_table": items}
        all_trained = replace(SPLIT, train=pairs(*[range(8)] * 3))
        return Model(NeuMF(3, 8, 1, scorer=ItemScore()), params, placement, all_trained, TrainConfig())

    return make


def figures_of(scoring, k, candidates, part="test"):
    return Evaluator.of(SPLIT, part, EvaluationConfig(k=k, candidates=candidates)).figures(scoring)[0]


def test_a_hand_worked_case(by_item):
    # User a's list is 2 [3] 4, and user b's is [2] 3 [4] with two more items held out.
    figures = figures_of(by_item([8, 7, 6, 5, 4, 3, 2, 1]), 3, "all")
    second = 1 / np.log2(3)
    expected = {
        "hr@3": [1, 1],
        "ndcg@3": [second, (1 + 0.5) / (1 + second + 0.5)],
        "recall@3": [1, 2 / 4],
        "precision@3": [1 / 3, 2 / 3],
        "mrr@3": [1 / 2, 1],
        "map@3": [1 / 2, (1 + 2 / 3) / 3],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(figures.per_user[name], values)
        assert figures.means[name] == pytest.approx(np.mean(values))
    assert figures.means["coverage@3"] == 3 / 8


def test_given_candidates_are_the_only_competitors(by_item):
    # User a's list is 6 [3] 7, and user b's is [2] [6] 3.
    figures = figures_of(by_item([9, 9, 9, 5, 1, 9, 6, 0]), 3, "given")
    np.testing.assert_allclose(figures.per_user["mrr@3"], [1 / 2, 1])
    np.testing.assert_allclose(figures.per_user["map@3"], [1 / 2, 2 / 3])


def test_validation_does_not_exclude_the_test_items(by_item):
    assert figures_of(by_item([0, 5, 0, 9, 0, 0, 0, 0]), 2, "all", "validation").per_user["mrr@2"][0] == 1 / 2


@pytest.mark.parametrize("candidates", ["all", "given", 1])
@pytest.mark.parametrize(
    "scores", [[1] * 8, [np.nan] * 8, [np.inf] * 8, [0, 0, 1, np.nan, 1, np.nan, 1, 1]], ids=str
)
def test_ties_and_nan_count_against_the_model(by_item, scores, candidates):
    assert figures_of(by_item(scores), 1, candidates).means["hr@1"] == 0


def test_nan_is_no_hit_even_in_a_list_that_holds_everything(by_item):
    assert figures_of(by_item([np.nan] * 8), 20, "all").means["hr@20"] == 0
    assert figures_of(by_item([1] * 8), 20, "all").means["precision@20"] == pytest.approx((1 + 4) / 2 / 20)


@pytest.mark.parametrize("candidates", ["all", "given", 2])
def test_popularity_is_the_train_count(candidates):
    expected = figures_of(
        FunctionScoring(lambda users: np.tile([3, 2, 0, 1, 0, 0, 0, 0], (len(users), 1)), 8), 3, candidates
    )
    found = figures_of(Popularity.of(8, SPLIT.train), 3, candidates)
    assert {name: list(values) for name, values in found.per_user.items()} == {
        name: list(values) for name, values in expected.per_user.items()
    }


@pytest.mark.parametrize("count", [2, 12])
def test_sampled_candidates_are_distinct_unseen_and_uniform(count):
    users, history = np.arange(3000), [0, 3, 4, 19]
    sampled = sample_unseen(users, pairs(*[history] * 3000), 20, count, 0)
    assert set(sampled.counts()) == {count}
    counts = np.bincount(sampled.items, minlength=20)
    assert not counts[history].any()
    assert chisquare(np.delete(counts, history)).pvalue > 1e-3
    alone = sample_unseen(users[7:8], pairs(history), 20, count, 0)
    np.testing.assert_array_equal(alone.items, sampled.of_users(users[7:8]).items)


def test_a_user_with_few_unseen_items_gets_them_all():
    sampled = sample_unseen(np.arange(2), pairs([0, 2], [0, 1, 2, 3]), 4, 99, 0)
    assert (list(sampled.counts()), list(sampled.items)) == ([2, 0], [1, 3])


def test_a_capped_evaluator_says_what_it_capped(monkeypatch):
    config = EvaluationConfig(candidates="all")
    monkeypatch.setattr(evaluator, "MOST_PAIRS", 8)
    assert (
        Evaluator.of(SPLIT, "test", config).capped().protocol()["candidates"] == evaluator.SAMPLED_CANDIDATES
    )
    monkeypatch.setattr(evaluator, "FEWEST_USERS", 1)
    protocol = Evaluator.of(SPLIT, "test", config).capped().protocol()
    assert (protocol["candidates"], protocol["users"], protocol["users_with_held_out_items"]) == ("all", 1, 2)


@pytest.mark.parametrize(
    ("count", "expected"),
    [
        (2, "2 sampled unseen items"),
        (4, "4 sampled unseen items (fewer for 1 user, who had no more)"),
        (99, "all of each user's unseen items, which are at most 5"),
    ],
)
def test_the_protocol_says_how_many_candidates_there_really_are(count, expected):
    # User a has 5 unseen items, and user b has 2.
    assert (
        Evaluator.of(SPLIT, "test", EvaluationConfig(candidates=count)).protocol()["ranked_against"]
        == expected
    )


def test_several_cutoffs_give_what_each_gives_alone():
    def score(users):
        return np.tile([8, 7, 6, 5, 5, 3, 2, 1], (len(users), 1))

    cutoffs = [3, 1, 10**18]
    alone = [ncf.evaluate(score, SPLIT, k, "all").metrics for k in cutoffs]
    assert ncf.evaluate(score, SPLIT, cutoffs, "all").metrics == alone[0] | alone[1] | alone[2]
    assert alone[2][f"recall@{10**18}"] == 1


@pytest.mark.parametrize(("part", "known"), [("validation", ("train",)), ("test", ("train", "validation"))])
def test_the_model_is_told_only_the_earlier_parts(part, known):
    class Listening(Popularity):
        def user_vectors(self, users):
            told.append(users.parts)
            return users.rows

    told = []
    Evaluator.of(SPLIT, part, EvaluationConfig()).metrics(Listening.of(8, SPLIT.train))
    assert told == [known]
