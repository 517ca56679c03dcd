import numpy as np
import pytest
from scipy import stats

from ncf_jax.errors import DataError
from ncf_jax.evaluation import metrics, statistics


@pytest.mark.parametrize("level", [0.5, 0.95])
def test_intervals_match_scipys_bootstrap(level):
    values = np.random.default_rng(0).choice([0, 0, 0, 1 / 3, 0.5, 1], 400)
    expected = stats.bootstrap([values], np.mean, confidence_level=level, method="percentile", random_state=1)
    assert statistics.interval(values, level) == pytest.approx(expected.confidence_interval, abs=0.002)


def test_p_values_match_scipys_exact_test():
    differences = np.array([0.5, 0.5, -0.5, 1, 0, 0.25, 1, -0.25, 0.5, 0.37])
    expected = stats.permutation_test([differences], np.mean, permutation_type="samples").pvalue
    assert statistics.p_value(differences) == pytest.approx(expected, abs=0.01)
    assert statistics.p_value(np.zeros(5)) == 1


def test_labelled_pairs_by_hand():
    chances, labels = np.array([0.9, 0.6, 0.4, 0.6, 0.7, 0.1]), [1, 1, 1, 0, 0, 0]
    found = metrics.of_labelled_pairs(np.log(chances / (1 - chances)), labels, 0.5)
    log_loss = -np.log([0.9, 0.6, 0.4, 0.4, 0.3, 0.9]).mean()
    assert found == pytest.approx(
        {
            "auc": 5.5 / 9,
            "log_loss": log_loss,
            "accuracy": 0.5,
            "precision": 0.5,
            "recall": 2 / 3,
            "f1": 4 / 7,
        }
    )
    assert metrics.of_labelled_pairs(np.log(chances / (1 - chances)), labels, 0.8)["precision"] == 1
    assert metrics.of_labelled_pairs(np.full(6, np.nan), labels, 0.5)["auc"] == 0


@pytest.mark.parametrize("labels", [[1, 1], [0, 2], [0, 1, 1], ["0", "1"]])
def test_unusable_labels_are_refused(labels):
    with pytest.raises(DataError, match="labels"):
        metrics.of_labelled_pairs(np.zeros(2), labels, 0.5)
