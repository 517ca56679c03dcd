"""The learning curves of several runs in one picture."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, cycle, product
from pathlib import Path
from typing import Any

import numpy as np

from ncf_jax import files

PICTURES = (".png", ".svg", ".pdf")

Curve = Sequence[Mapping[str, Any]]


def plot(groups: Mapping[str, Sequence[Curve]], path: Path) -> None:
    """Training loss by epoch, and validation NDCG by epoch and by time, in one colour for each group of runs."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4), layout="constrained")
    losses, by_epoch, by_time = figure.subplots(1, 3)
    styles = cycle(product(("-", "--", ":"), (f"C{number}" for number in range(10))))
    label, legend, marks, baselines = "validation NDCG", {}, dict[str, Any](), dict[str, float]()
    for (name, histories), (dashes, colour) in zip(groups.items(), styles, strict=False):
        style: dict[str, Any] = {"color": colour, "linestyle": dashes, "marker": ".", "alpha": 0.8}
        for history in filter(None, histories):
            epochs = [epoch for epoch in history if not epoch.get("refit")]  # a refit has no validation
            # The start ends at epoch 0, and has another kind of loss.
            steps = [epoch for epoch in epochs if epoch["phase"] == "sgd"]
            numbers = range(len(steps) - len(epochs) + 1, len(steps) + 1)
            (legend[name],) = losses.plot(
                range(1, len(steps) + 1), [epoch["loss"] for epoch in steps], **style
            )
            metrics = [epoch.get("validation", {}) for epoch in epochs]
            if ndcg := next((key for each in metrics for key in each if key.startswith("ndcg@")), None):
                label, values = f"validation {ndcg}", [each.get(ndcg, float("nan")) for each in metrics]
                by_epoch.plot(numbers, values, **style)
                by_time.plot(list(accumulate(epoch["train_seconds"] for epoch in epochs)), values, **style)
                chosen = int(np.nanargmax(values)) if epochs[-1].get("chooses", True) else -1
                marks["chosen epoch"] = by_epoch.scatter(
                    numbers[chosen], values[chosen], 90, "none", edgecolors="black"
                )
                baselines |= epochs[-1].get("baseline", {})
    if baselines:
        best = max(baselines, key=baselines.__getitem__)
        for axes in (by_epoch, by_time):
            marks[best.replace("_", " ")] = axes.axhline(baselines[best], color="grey", linestyle="--")
    losses.set(xlabel="epoch", ylabel="training loss")
    by_epoch.set(xlabel="epoch", ylabel=label)
    by_time.set(xlabel="seconds of training", ylabel=label)
    for axes in (losses, by_epoch):
        axes.locator_params("x", integer=True)
    if legend:
        names = [name + f" ({len(groups[name])} seeds)" * (len(groups[name]) > 1) for name in legend]
        for text in figure.legend(
            [*legend.values(), *marks.values()], [*names, *marks], loc="outside upper center", ncols=4
        ).get_texts():
            text.set_parse_math(False)  # a run's name is text
    with files.atomic(path) as partial:
        figure.savefig(partial, format=path.suffix.lower()[1:], dpi=120)
