"""A trained model with its ids."""

import copy
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TextIO

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from ncf_jax import console
from ncf_jax.config.data import ReadConfig
from ncf_jax.config.serving import ListConfig
from ncf_jax.config.settings import refuse_unknown
from ncf_jax.config.training import EvaluationConfig
from ncf_jax.data.splits import Split
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.errors import ConfigError, DataError, StorageError, warn
from ncf_jax.evaluation import metrics
from ncf_jax.evaluation.evaluator import Evaluator
from ncf_jax.evaluation.result import Evaluation
from ncf_jax.frame import Frame
from ncf_jax.parallel import processes
from ncf_jax.readers import item_files, reading
from ncf_jax.runs import loading
from ncf_jax.serving import export, recommendations, writers
from ncf_jax.serving.model import Model
from ncf_jax.serving.query import Ids, Query, as_text, known_rows

Titles = str | PathLike[str] | Mapping[Any, str]


class Recommender:
    """What `ncf.train` and `ncf.load` give. Ids go in and come out as the data had them, as text."""

    def __init__(self, model: Model, run: loading.RunInfo) -> None:
        self._model, self._run = model, run

    def __repr__(self) -> str:
        sizes = f"{len(self.users):,} users, {len(self.items):,} items"
        origin = f" of {self._run.path}" if self._run.path else ""
        return f"<Recommender{origin}: {'; '.join(filter(None, [sizes, self._run.checkpoint]))}>"

    @property
    def users(self) -> Vocabulary:
        """The ids that the model knows, in the order of their rows."""
        return self._model.split.users

    @property
    def items(self) -> Vocabulary:
        return self._model.split.items

    @property
    def split(self) -> Split:
        """The run's train, validation and test pairs."""
        return self._model.split

    @property
    def config(self) -> dict[str, Any]:
        """Every setting of the run, by name."""
        return self._run.config.flat()

    @property
    def history(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`, one an epoch."""
        return copy.deepcopy(self._run.history)

    def evaluate(
        self,
        k: int | None = None,
        candidates: str | int | None = None,
        *,
        on: Literal["test", "validation"] = "test",
        quick: bool = False,
    ) -> Evaluation:
        """Ranks each user's held-out items.

        Args:
            k: The length of the lists. By default the run's, like `candidates`.
            candidates: "all", "given", or a number of sampled ones.
            on: Which held-out items.
            quick: Cap the users and candidates as validation does. The protocol says where that applied.
        """
        model = self._model
        if on in model.trained_on[1:]:
            raise DataError(
                f"This model was refit on the {on} data, so it cannot be evaluated there. "
                "Its validation metrics from before the refit are in metrics.jsonl."
            )
        given = {name: value for name, value in (("k", k), ("candidates", candidates)) if value is not None}
        config = EvaluationConfig.pick(vars(self._run.config.evaluation) | given)
        evaluator = (Evaluator.capped if quick else Evaluator.of)(model.split, on, config)
        return evaluator.evaluate(model, model.popularity, self._run.source, self._run.checkpoint)

    def evaluate_pairs(
        self, users: Ids, items: Ids, labels: ArrayLike, threshold: float = 0.5
    ) -> dict[str, float]:
        """AUC, log loss, accuracy, precision, recall and F1 of pairs labelled 0 or 1.

        All but AUC read the sigmoid of a score as a probability, which holds for the log loss, and for the
        share of negatives that training had.
        """
        return metrics.of_labelled_pairs(self.score(users, items), labels, threshold)

    def recommend(self, users: Ids | None = None, k: int = 10, **options: Any) -> Frame:
        """The `k` best items of one, some or all users, with the columns user, item, rank and score (the logit).

        A user whom the model does not know is fitted to their `history`, or else gets popular items. Where
        that can happen, a column `source` says "model", "history" or "popular".

        Args:
            users: By default everyone in `history`, or without that everyone that the model knows.
            k: A list is shorter where fewer items are eligible.
            history: Interactions, in any form that `ncf.read` takes. Reading settings apply to it.
            keep_seen: Do not leave out what a user has had, in the run's data or in `history`.
            allow: Recommend only these items: ids, or the `Path` of a file with one on each line.
            block: Never recommend these items.
            titles: An item file or a mapping, for a column `title`.
            retrieve_with: A GMF or MF run, or its model. Only its best `retrieve` items a user are ranked.
        """
        return Frame.joined(list(self._frames(users, k, **options)))

    def recommend_to(
        self,
        out: str | PathLike[str] | TextIO,
        users: Ids | None = None,
        k: int = 10,
        *,
        spreadsheet_safe: bool = False,
        overwrite: bool = False,
        **options: Any,
    ) -> int:
        """Streams `recommend` into a .csv, .jsonl or .parquet file, or as CSV into an open one. Gives the rows.

        An earlier file of recommendations is replaced, once the new one is whole; any other needs `overwrite`.
        """
        if isinstance(out, str | PathLike):
            with processes.together():
                writers.check_destination(
                    Path(out), recommendations.COLUMNS, overwrite=overwrite, spreadsheet_safe=spreadsheet_safe
                )
        frames = self._frames(users, k, **options)
        with processes.together():
            if not processes.is_primary():
                return sum(map(len, frames))
            try:
                if isinstance(out, str | PathLike):
                    return writers.write(frames, Path(out), spreadsheet_safe=spreadsheet_safe)
                return writers.write_csv(frames, out, spreadsheet_safe=spreadsheet_safe)
            except StorageError:
                if jax.process_count() > 1:
                    sum(map(len, frames))  # the others cannot hear of it until their exchanges are done
                raise

    def score(self, users: Ids, items: Ids) -> NDArray[np.float32]:
        """The logit of each user with the item beside them. A single user, or item, goes with all the others."""
        user_rows, item_rows = known_rows(self.users, users, "user"), known_rows(self.items, items, "item")
        if len(user_rows) != len(item_rows) and 1 not in (len(user_rows), len(item_rows)):
            raise ConfigError(f"{len(user_rows)} users cannot be paired with {len(item_rows)} items.")
        return self._model.scores(*np.broadcast_arrays(user_rows, item_rows))

    def similar_items(self, items: Ids, k: int = 10, *, titles: Titles | None = None) -> Frame:
        """Each item's nearest others by the cosine of their GMF or MF embeddings, or else of their whole rows."""
        rows = known_rows(self.items, items, "item")
        nearest = self._model.similar_items(rows, ListConfig(k=k).k)
        return recommendations.as_frame(
            "item", self.items.ids(rows), nearest, self.items, _titles(titles, self.items), listed="similar"
        )

    def export(self, out: str | PathLike[str], *, overwrite: bool = False) -> dict[str, Any]:
        """Writes a folder of ids, vectors and the scorer as StableHLO, and gives what its `export.json` says."""
        return export.export(self._model, Path(out), self._run.checkpoint, overwrite=overwrite)

    @property
    def _has_test(self) -> bool:
        return len(self._model.split.test) > 0 and "test" not in self._model.trained_on

    def _frames(
        self,
        users: Ids | None,
        k: int,
        *,
        history: Any = None,
        allow: recommendations.Listed = None,
        block: recommendations.Listed = None,
        titles: Titles | None = None,
        retrieve_with: "str | PathLike[str] | Recommender | None" = None,
        quiet: bool = False,
        **settings: Any,
    ) -> Iterator[Frame]:
        refuse_unknown(settings, ListConfig, ReadConfig)
        model, config = self._model, ListConfig.pick(settings | {"k": k})
        with console.silenced(quiet):
            if history is not None:
                history = reading.read(history, ReadConfig.pick(settings))
                history.verify()
            elif ReadConfig.pick(settings) != ReadConfig():
                raise ConfigError("The reading flags apply to --history, and none was given.")
            if "retrieve" in settings and retrieve_with is None:
                raise ConfigError("--retrieve applies to --retrieve-with, and none was given.")
            retriever = retrieve_with._model if isinstance(retrieve_with, Recommender) else None
            if isinstance(retrieve_with, str | PathLike):
                retriever, _ = loading.load(Path(retrieve_with), None, model.placement.devices)
            eligible = recommendations.eligible_items(self.items, allow, block)
            lister = recommendations.Lister(model, config, eligible, _titles(titles, self.items), retriever)
            yield from lister.frames(Query.of(model, users, history, self._run.config.read.min_value))


def _titles(titles: Titles | None, items: Vocabulary) -> Mapping[str, str] | None:
    if titles is None:
        return None
    named = item_files.read_titles(Path(titles)) if isinstance(titles, str | PathLike) else dict(titles)
    ids = as_text(list(named), "The keys of titles")
    if (items.rows(ids) == UNKNOWN).all():
        warn(f"None of the titles is for an item of this model, whose ids are such as {items[0]!r}.")
    return dict(zip(ids, named.values(), strict=True))
