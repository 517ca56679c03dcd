"""Metrics together with the protocol that gave them."""

import html
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.vocabulary import Vocabulary
from ncf_jax.errors import ConfigError
from ncf_jax.evaluation import statistics
from ncf_jax.frame import Frame


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Mapping[str, float]):
    """Means over users, by name: `evaluation["hr@10"]`.

    Attributes:
        metrics: The same as a dict.
        popularity: What ranking by popularity gets under the same protocol.
        protocol: The split, the candidates, how ties count and what chose the checkpoint.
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
        columns = {name: values.tolist() for name, values in self._values.items()}
        return Frame({"user": self._vocabulary.ids(self._users)} | columns)

    def intervals(self, level: float = 0.95) -> dict[str, tuple[float, float]]:
        """Bootstrap intervals over users. They say nothing of how another seed would have trained."""
        if not 0 < level < 1:
            raise ConfigError(f"level must lie between 0 and 1, not {level}.")
        return {name: statistics.interval(values, level) for name, values in self._values.items()}

    def to_dict(self) -> dict[str, Any]:
        figures = {"metrics": self.metrics, "intervals": self._intervals, "popularity": self.popularity}
        return figures | {"protocol": self.protocol}

    def __repr__(self) -> str:
        return f"{self._table().to_text()}\n\n{describe(self.protocol)}"

    def _repr_html_(self) -> str:
        return f"{self._table()._repr_html_()}<pre>{html.escape(describe(self.protocol))}</pre>"

    @cached_property
    def _intervals(self) -> dict[str, tuple[float, float]]:
        return self.intervals()

    def _table(self) -> Frame:
        columns = {
            name: [value, *self._intervals.get(name, (None, None)), self.popularity[name]]
            for name, value in self.metrics.items()
        }
        return Frame({"": ["model", "  95% from", "  to", "popularity"]} | columns)


def describe(protocol: Mapping[str, Any]) -> str:
    asked, having = protocol["users"], protocol["users_with_held_out_items"]
    users = f"{asked:,} users" if asked == having else f"a fixed sample of {asked:,} of {having:,} users"
    lines = {
        "Data": "; ".join(filter(None, [protocol["data"], protocol["split"]])),
        protocol["on"].capitalize(): f"{users}, ranked against {protocol['ranked_against']}",
        "Ties": protocol["ties"],
        "Model": protocol.get("checkpoint"),
    }
    return "\n".join(f"{label}: {text}" for label, text in lines.items() if text)
