"""Inner products of given pairs on the host. With few pairs a user, a call of a compiled program would cost more."""

from typing import NamedTuple

import numpy as np

from ncf_jax.data.pairs import Pairs
from ncf_jax.ranking.lists import Rows, UserVectors
from ncf_jax.shapes import PADDING, Float, Int

_PAIRS_PER_LINE, _PAIRS_AT_ONCE = 32, 768  # whose rows stay in the cache


class HostScorer(NamedTuple):
    """A score that is the product of an item's vector with `user @ matrix + offset`, plus `bias`."""

    items: Float[np.ndarray, "items width"]
    matrix: Float[np.ndarray, "user_width width"]
    offset: Float[np.ndarray, "1 width"]
    bias: Float[np.ndarray, ""]

    def pair_scores(self, users: UserVectors, pairs: Pairs) -> Float[np.ndarray, "pairs"]:
        return products(self.items, self._queries(users)[..., None], pairs)[:, 0] + self.bias

    def scores(self, user: Float[np.ndarray, "width"], items: Rows | None) -> Float[np.ndarray, "items"]:
        """Of these items, or of all."""
        rows = self.items if items is None else self.items.take(items, 0)
        return rows @ self._queries(user[None])[0] + self.bias

    def _queries(self, users: UserVectors) -> Float[np.ndarray, "users width"]:
        return users @ self.matrix + self.offset


def products(
    table: Float[np.ndarray, "items width"], vectors: Float[np.ndarray, "users width n"], pairs: Pairs
) -> Float[np.ndarray, "pairs n"]:
    """Of each pair's row of the table with each of its user's `n` vectors."""
    width = _PAIRS_PER_LINE if len(pairs) >= 8 * pairs.num_users else 1
    lines, owners, cells = in_lines(pairs, width)
    results, step = np.empty((*lines.shape, vectors.shape[2]), np.float32), _PAIRS_AT_ONCE // width
    for first in range(0, len(lines), step):
        some = slice(first, first + step)
        np.matmul(table.take(lines[some], 0, mode="clip"), vectors[owners[some]], out=results[some])
    return results.reshape(-1, vectors.shape[2]).take(cells, 0)


def in_lines(pairs: Pairs, width: int) -> tuple[Int[np.ndarray, "lines width"], Rows, Rows]:
    """Lines of one user's items each, their users, and each pair's place among all their cells."""
    lines = -(-pairs.counts() // width)
    cells = np.arange(len(pairs)) + np.repeat(
        (np.cumsum(lines) - lines) * width - pairs.offsets[:-1], pairs.counts()
    )
    matrix = np.full(lines.sum() * width, PADDING, np.int32)
    matrix[cells] = pairs.items
    return matrix.reshape(-1, width), np.repeat(np.arange(pairs.num_users), lines), cells
