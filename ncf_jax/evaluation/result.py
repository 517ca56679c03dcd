"""Metrics together with the protocol that gave them."""

import html
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.vocabulary import Vocabulary
from ncf_jax.errors import ConfigError
from ncf_jax.evaluation import statistics
from ncf_jax.frame import Frame, terminal_width


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Mapping[str, float]):
    """The result of an evaluation: a mapping from a metric's name to its mean, as in `evaluation["hr@10"]`.

    It prints as a table with intervals, the popularity baseline and the protocol.

    Attributes:
        metrics: The same means as a plain dict.
        popularity: What ranking by popularity gets under the same protocol.
        protocol: The data, the split, the candidates, how ties count and what chose the checkpoint.
    """

    metrics: dict[str, float]
    popularity: dict[str, float]
    protocol: dict[str, Any]
    _vocabulary: Vocabulary
    _users: NDArray[np.int64]
    _values: dict[str, NDArray[np.float64]]
    _popularity_values: dict[str, NDArray[np.float64]]

    def __getitem__(self, name: str) -> float:
        return self.metrics[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.metrics)

    def __len__(self) -> int:
        return len(self.metrics)

    def per_user(self) -> Frame:
        """A row for each evaluated user, with their id in the column `user` and a column for each metric."""
        columns = {name: values.tolist() for name, values in self._values.items()}
        return Frame({"user": self._vocabulary.ids(self._users)} | columns)

    def intervals(self, level: float = 0.95) -> dict[str, tuple[float, float]]:
        """The bootstrap interval of each metric over users. It says nothing of how another seed would train."""
        if not 0 < level < 1:
            raise ConfigError(f"level must lie between 0 and 1, not {level}.")
        return {name: statistics.interval(values, level) for name, values in self._values.items()}

    def to_dict(self) -> dict[str, Any]:
        """`metrics`, `intervals`, `popularity` and `protocol` as plain values, as `--json` prints them."""
        figures = {"metrics": self.metrics, "intervals": self._intervals, "popularity": self.popularity}
        return figures | {"protocol": self.protocol}

    def __repr__(self) -> str:
        # Coverage has no interval. On a line of its own, it lets the table fit 80 columns.
        coverage = [
            f"{name}: {value:.4f} (popularity {self.popularity[name]:.4f})"
            for name, value in self.metrics.items()
            if name not in self._values
        ]
        table = self._table(self._values).to_text(width=terminal_width())
        return "\n\n".join(filter(None, [table, "\n".join(coverage), describe(self.protocol)]))

    def _repr_html_(self) -> str:
        return f"{self._table(self.metrics)._repr_html_()}<pre>{html.escape(describe(self.protocol))}</pre>"

    @cached_property
    def _intervals(self) -> dict[str, tuple[float, float]]:
        return self.intervals()

    def _table(self, names: Iterable[str]) -> Frame:
        columns = {
            name: [self[name], *self._intervals.get(name, (None, None)), self.popularity[name]]
            for name in names
        }
        return Frame({"": ["model", "  95% from", "  to", "popularity"]} | columns)


def describe(protocol: Mapping[str, Any]) -> str:
    """A protocol in a few lines, for people."""
    asked, having = protocol["users"], protocol["users_with_held_out_items"]
    users = f"{asked:,} users" if asked == having else f"a fixed sample of {asked:,} of {having:,} users"
    lines = {
        "Data": "; ".join(filter(None, [protocol["data"], protocol["split"]])),
        protocol["on"].capitalize(): f"{users}, ranked against {protocol['ranked_against']}",
        "Left out": protocol["on"] == "later"
        and f"{protocol['unknown_users']:,} unknown users, {protocol['trained_pairs']:,} pairs that were trained "
        f"on, {protocol['repeated_pairs']:,} others that were seen before",
        "Unknown items": protocol["on"] == "later"
        and f"{protocol['unknown_items']:,}, whose {protocol['pairs_with_unknown_items']:,} of the "
        f"{protocol['pairs']:,} pairs count as misses",
        "Ties": protocol["ties"],
        "Model": protocol.get("checkpoint"),
    }
    return "\n".join(f"{label}: {text}" for label, text in lines.items() if text)
