"""Metrics together with the protocol that gave them."""

import html
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.vocabulary import Vocabulary
from ncf_jax.errors import ConfigError, warn
from ncf_jax.evaluation import statistics
from ncf_jax.frame import Frame, terminal_width


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Mapping[str, float]):
    """The result of an evaluation: a mapping from a metric's name to its mean, as in `evaluation["hr@10"]`.

    It prints as a table with intervals, the baselines and the protocol.

    Attributes:
        metrics: The same means as a plain dict.
        popularity: What ranking by popularity gets under the same protocol.
        protocol: The data, the split, the candidates, how ties count and what chose the checkpoint.
        baselines: The same for "recent_popularity" and, where a user's own items are ranked, "own_history".
        breakdown: Where the targets are of both kinds, an evaluation of the "repeat" items and one of the "new".
        first_stage: In the table that `ncf train` ends with, the means of the model without its re-ranker.
    """

    metrics: dict[str, float]
    popularity: dict[str, float]
    protocol: dict[str, Any]
    _vocabulary: Vocabulary
    _users: NDArray[np.int64]
    _values: dict[str, NDArray[np.float64]]
    _baseline_values: dict[str, dict[str, NDArray[np.float64]]]
    baselines: dict[str, dict[str, float]]
    breakdown: dict[str, "Evaluation"]
    _lists: NDArray[np.int32]
    first_stage: dict[str, float] | None = None

    def __getitem__(self, name: str) -> float:
        return self.metrics[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.metrics)

    def __len__(self) -> int:
        return len(self.metrics)

    def per_user(self) -> Frame:
        """A row for each evaluated user or event, with their id in the column `user` and a column for each metric."""
        columns = {name: values.tolist() for name, values in self._values.items()}
        return Frame({"user": self._vocabulary.ids(self._users)} | columns)

    def intervals(self, level: float = 0.95) -> dict[str, tuple[float, float]]:
        """The bootstrap interval of each metric over users. It says nothing of how another seed would train."""
        if not 0 < level < 1:
            raise ConfigError(f"level must lie between 0 and 1, not {level}.")
        return {name: statistics.interval(values, level) for name, values in self._values.items()}

    def to_dict(self) -> dict[str, Any]:
        """The attributes and the `intervals` as plain values, as `--json` prints them."""
        figures = {"metrics": self.metrics, "intervals": self._intervals, "popularity": self.popularity}
        figures |= {"first_stage": self.first_stage} if self.first_stage else {}
        kinds = {name: kind.to_dict() for name, kind in self.breakdown.items()}
        return figures | {"baselines": self.baselines, "breakdown": kinds, "protocol": self.protocol}

    def __repr__(self) -> str:
        # Coverage has no interval. On a line of its own, it lets the table fit 80 columns.
        coverage = [
            f"{name}: {value:.4f} (popularity {self.popularity[name]:.4f})"
            for name, value in self.metrics.items()
            if name not in self._values
        ]
        width, counts = terminal_width(), "events" if self.protocol["successive"] else "users"
        kinds = [
            kind._table(
                self._values, f"{name} ({kind.protocol['users']:,} {counts})", intervals=False
            ).to_text(width=width)
            for name, kind in self.breakdown.items()
        ]
        table = self._table(self._values).to_text(width=width)
        return "\n\n".join(filter(None, [table, *kinds, "\n".join(coverage), describe(self.protocol)]))

    def _repr_html_(self) -> str:
        tables = [
            self._table(self.metrics),
            *(kind._table(self._values, name) for name, kind in self.breakdown.items()),
        ]
        return f"{''.join(table._repr_html_() for table in tables)}<pre>{html.escape(describe(self.protocol))}</pre>"

    @cached_property
    def _intervals(self) -> dict[str, tuple[float, float]]:
        return self.intervals()

    def _shortfall(self) -> str | None:
        """Says so if the 95% interval of the paired difference from the best baseline lies below zero."""
        metric = next(name for name in self if name.startswith("ndcg@"))
        name, best = max(self._baseline_values.items(), key=lambda baseline: baseline[1][metric].mean())
        differences = self._values[metric] - best[metric]
        if differences.mean() >= 0 or statistics.interval(differences)[1] >= 0:
            return None
        return f"clearly below {name.replace('_', ' ')} ({metric} {self[metric]:.4f} against {best[metric].mean():.4f})"

    def _warn_of_shortfall(self, is_reranked: bool) -> None:
        if shortfall := self._shortfall():
            remedy = (
                "" if is_reranked else " A model with --horizon, or with --rerank, builds on such counts."
            )
            warn(f"The model is {shortfall}.{remedy}")

    def _table(self, names: Iterable[str], title: str = "", intervals: bool = True) -> Frame:
        rows: dict[str, Mapping[str, Any]] = {"model": self.metrics}
        for end, label in enumerate(["  95% from", "  to"] * intervals):
            rows[label] = {name: interval[end] for name, interval in self._intervals.items()}
        rows |= {"first stage": self.first_stage} if self.first_stage else {}
        rows["popularity"] = self.popularity
        rows |= {name.replace("_", " "): means for name, means in self.baselines.items()}
        return Frame({title: list(rows)} | {name: [row.get(name) for row in rows.values()] for name in names})


def describe(protocol: Mapping[str, Any]) -> str:
    """A protocol in a few lines, for people."""
    asked, having = protocol["users"], protocol["users_with_held_out_items"]
    noun = f"events, each after {protocol['successive']} or more" if protocol["successive"] else "users"
    users = f"{asked:,} {noun}" if asked == having else f"a fixed sample of {asked:,} of {having:,} {noun}"
    decays = (f"{name.replace('_', ' ')} has {decay}" for name, decay in protocol["decays"].items())
    lines = {
        "Data": "; ".join(filter(None, [protocol["data"], protocol["split"]])),
        protocol["on"].capitalize(): f"{users}, ranked against {protocol['ranked_against']}",
        "Left out": protocol["on"] == "later"
        and f"{protocol['unknown_users']:,} unknown users, {protocol['trained_pairs']:,} pairs that were trained "
        f"on, {protocol['repeated_pairs']:,} others that were seen before",
        "Unknown items": protocol["on"] == "later"
        and f"{protocol['unknown_items']:,}, whose {protocol['pairs_with_unknown_items']:,} of the "
        f"{protocol['pairs']:,} pairs count as misses",
        "Without a history": protocol.get("users_without_history")
        and f"{protocol['users_without_history']:,} more users, whom only --successive can rank",
        "Baselines": "; ".join(decays),
        "Ties": protocol["ties"],
        "Model": protocol.get("checkpoint"),
    }
    return "\n".join(f"{label}: {text}" for label, text in lines.items() if text)
