"""The re-ranker's inputs of some pairs. What pairs have in common, such as their item's counts, is held only once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.models.rerankers import Scaling
from ncf_jax.ranking.counts import Columns
from ncf_jax.shapes import Float

_PAIRS_AT_ONCE = 2048  # whose hidden units stay in the cache


class Shared(NamedTuple):
    """Pair `n` has row `rows[n]` of these `values`."""

    names: tuple[str, ...]
    values: Float[np.ndarray, "rows names"]
    rows: NDArray[Any]

    @classmethod
    def of(cls, columns: Columns, rows: NDArray[Any]) -> "Shared":
        """The row -1 has zeros."""
        values = np.zeros((len(columns), 1 + max(map(len, columns.values()), default=0)), np.float32)
        for row, column in zip(values, columns.values(), strict=True):
            row[:-1] = column
        return cls(tuple(columns), values.T, rows)


@dataclass(frozen=True)
class PairInputs:
    of_items: Shared
    of_users: Shared
    of_own: Shared  # the pairs of a user with an item that they have had
    of_pairs: Columns

    def __len__(self) -> int:
        return len(self.of_items.rows)

    @property
    def names(self) -> tuple[str, ...]:
        return *self.of_pairs, *self.of_own.names, *self.of_users.names, *self.of_items.names

    def matrix(self, names: Sequence[str]) -> Float[np.ndarray, "pairs names"]:
        """A re-ranker may read a type of event, or dates, that a later log lacks. Those are 0."""
        columns = dict(self.of_pairs)
        for shared in (self.of_items, self.of_users, self.of_own):
            columns |= zip(shared.names, shared.values[shared.rows].T, strict=True)
        matrix = np.empty((len(names), len(self)), np.float32)
        for row, name in zip(matrix, names, strict=True):
            row[:] = columns.get(name, 0)
        return matrix.T


class ByParts:
    """The built-in network in NumPy. Its first layer is a sum, so the term of each item and user is worked out once.

    `kernel` and `bias` give the hidden units, and in a last column the linear term. `output` sums those.
    """

    def __init__(
        self,
        names: Sequence[str],
        scaling: Scaling,
        kernel: NDArray[Any],
        bias: NDArray[Any],
        output: NDArray[Any],
    ) -> None:
        self._places, self._low, self._high = (
            {name: n for n, name in enumerate(names)},
            *np.concatenate(scaling[2:]),
        )
        self._kernel, self._output = kernel / scaling.spread.T, output
        self._zeros = np.clip(0, self._low, self._high)
        self._bias = bias + (self._zeros - scaling.mean[0]) @ self._kernel  # as if all inputs were 0
        self._floor = np.append(np.zeros(len(output) - 1), -np.inf).astype(np.float32)[None]
        self._of_items: dict[int, tuple[Any, Any]] = {}  # by the id of their counts, which are kept with them

    def __call__(self, inputs: PairInputs) -> Float[np.ndarray, "pairs"]:
        items, users, own = inputs.of_items, inputs.of_users, inputs.of_own
        if not (kept := self._of_items.get(id(items.values))):
            kept = items.values, self._terms(items.names, items.values)
            self._of_items = dict([*self._of_items.items()][-1:]) | {id(items.values): kept}
        of_users = self._terms(users.names, users.values) + self._bias[None]
        of_own = self._terms(own.names, own.values)
        of_pairs, kernel = self._changes(tuple(inputs.of_pairs), np.array([*inputs.of_pairs.values()], "f").T)
        scores = np.empty(len(inputs), np.float32)
        for first in range(0, len(inputs), _PAIRS_AT_ONCE):
            some = slice(first, first + _PAIRS_AT_ONCE)
            hidden = of_pairs[some] @ kernel
            hidden += kept[1].take(items.rows[some], 0)
            hidden += of_users.take(users.rows[some], 0)
            if own.names:
                hidden += of_own.take(own.rows[some], 0)
            scores[some] = np.maximum(hidden, self._floor, out=hidden) @ self._output
        return scores

    def _terms(self, names: tuple[str, ...], values: NDArray[Any]) -> Float[np.ndarray, "rows hidden+1"]:
        return np.matmul(*self._changes(names, values))

    def _changes(self, names: tuple[str, ...], values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """How far the clipped inputs are from what 0 would be clipped to, and their rows of the kernel."""
        places = [self._places.get(name, 0) for name in names]
        is_read = np.array([name in self._places for name in names], np.float32)
        changes = values.clip(self._low[None, places], self._high[None, places]) - self._zeros[None, places]
        return changes, self._kernel[places] * is_read[:, None]
