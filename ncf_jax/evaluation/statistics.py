"""How sure a mean over users is. Resampling counts of the distinct values costs the same for any number."""

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 10_000
_DRAWS_AT_ONCE = 1 << 22


def interval(values: NDArray[np.float64], level: float = 0.95) -> tuple[float, float]:
    """The percentile bootstrap interval of the mean."""
    distinct, counts = np.unique(values.round(4), return_counts=True)
    random, shares = np.random.default_rng(0), counts / len(values)
    sums = [random.multinomial(len(values), shares, size) @ distinct for size in _rounds(len(distinct))]
    low, high = np.quantile(np.concatenate(sums) / len(values), [(1 - level) / 2, (1 + level) / 2])
    return float(low), float(high)


def p_value(differences: NDArray[np.float64]) -> float:
    """Of the two-sided randomisation test that paired differences are as likely to have either sign."""
    differences = differences.round(4)
    sizes, counts = np.unique(np.abs(differences), return_counts=True)
    random = np.random.default_rng(0)
    positives = (random.binomial(counts, 0.5, (size, len(sizes))) for size in _rounds(len(sizes)))
    sums = np.concatenate([(2 * each - counts) @ sizes for each in positives])
    return float((1 + np.count_nonzero(np.abs(sums) >= abs(differences.sum()) - 1e-6)) / (1 + RESAMPLES))


def _rounds(width: int) -> list[int]:
    size = max(_DRAWS_AT_ONCE // width, 1)
    return [min(size, RESAMPLES - first) for first in range(0, RESAMPLES, size)]
