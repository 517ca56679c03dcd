"""Several evaluations in one table, and the learning curves of their runs."""

import html
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ncf_jax import files
from ncf_jax.errors import ConfigError, DataError, require_extra
from ncf_jax.evaluation import statistics
from ncf_jax.evaluation.result import Evaluation, describe
from ncf_jax.frame import Frame

PICTURES = (".png", ".svg", ".pdf")


class Comparison(Frame):
    """A row for each run and one for popularity, under one `protocol`.

    `ndcg_difference` is a row's NDCG less the first's, `low` and `high` are its 95% bootstrap interval over
    users, and `p` is that of a paired randomisation test, not corrected for the number of rows.
    """

    def __init__(self, evaluations: Mapping[str, Evaluation]) -> None:
        first = next(iter(evaluations.values()))
        self.protocol = {name: fact for name, fact in first.protocol.items() if name != "checkpoint"}
        self.checkpoints = {name: each.protocol["checkpoint"] for name, each in evaluations.items()}
        tested = f"ndcg@{first.protocol['k']}"
        rows = [(name, each.metrics, each._values[tested]) for name, each in evaluations.items()]
        rows.append(("popularity", first.popularity, first._popularity_values[tested]))
        differences = [values - first._values[tested] for _, _, values in rows[1:]]
        lows, highs = zip(*map(statistics.interval, differences), strict=True)
        super().__init__(
            {"run": [name for name, _, _ in rows]}
            | {metric: [means[metric] for _, means, _ in rows] for metric in first}
            | {"ndcg_difference": [None, *(float(each.mean()) for each in differences)]}
            | {
                "low": [None, *lows],
                "high": [None, *highs],
                "p": [None, *map(statistics.p_value, differences)],
            }
        )

    def __repr__(self) -> str:
        return f"{self.to_text()}\n\n{self._notes()}"

    def _repr_html_(self) -> str:
        return f"{super()._repr_html_()}<pre>{html.escape(self._notes())}</pre>"

    def _notes(self) -> str:
        tests = "Differences: from the first row, user by user, with a 95% interval and a randomisation test"
        chosen = [f"{name}: {reason}" for name, reason in self.checkpoints.items() if reason]
        return "\n".join([describe(self.protocol), tests, *chosen])


def require_alike(evaluations: Mapping[str, Evaluation]) -> None:
    (first_name, first), *others = ((name, each.protocol) for name, each in evaluations.items())
    for name, protocol in others:
        if protocol["split_fingerprint"] != first["split_fingerprint"]:
            raise DataError(
                f"{first_name} and {name} have different data or splits, so their figures cannot be "
                "compared. Train both on the same data, with the same splitting flags."
            )
        for fact in ("on", "k", "candidates", "users"):
            if protocol[fact] != first[fact]:
                raise ConfigError(
                    f"The protocols differ in {fact}: {first[fact]} for {first_name}, {protocol[fact]} for "
                    f"{name}. Give one -k and --candidates for all."
                )


def check_picture(path: Path, *, overwrite: bool) -> None:
    require_extra("matplotlib", "plot")
    if path.suffix.lower() not in PICTURES:
        raise ConfigError(f"The name {path} does not say the format. End it in {', '.join(PICTURES)}.")
    if path.exists() and not overwrite:
        raise ConfigError(f"{path} exists. Choose another --plot, or add --overwrite.")


def plot_curves(histories: Mapping[str, Sequence[Mapping[str, Any]]], path: Path) -> None:
    """Training loss by epoch, and validation NDCG by epoch and by time. A refit has no validation."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4), layout="constrained")
    losses, by_epoch, by_time = figure.subplots(1, 3)
    label, lines = "validation NDCG", []
    for history in histories.values():
        epochs = [epoch for epoch in history if not epoch.get("refit")]
        lines += losses.plot([each["epoch"] for each in epochs], [each["loss"] for each in epochs], ".-")
        points, seconds = [], 0.0
        for epoch in epochs:
            seconds += epoch["train_seconds"]
            for metric, value in epoch.get("validation", {}).items():
                if metric.startswith("ndcg@"):
                    label = f"validation {metric}"
                    points.append((epoch["epoch"], seconds, value))
        for column, axes in enumerate((by_epoch, by_time)):
            axes.plot([point[column] for point in points], [point[2] for point in points], ".-")
    losses.set(xlabel="epoch", ylabel="training loss")
    by_epoch.set(xlabel="epoch", ylabel=label)
    by_time.set(xlabel="seconds of training", ylabel=label)
    for axes in (losses, by_epoch):
        axes.locator_params("x", integer=True)
    for text in figure.legend(lines, list(histories), loc="outside upper center", ncols=4).get_texts():
        text.set_parse_math(False)  # a run's name is text
    with files.atomic(path) as partial:
        figure.savefig(partial, format=path.suffix.lower()[1:], dpi=120)
