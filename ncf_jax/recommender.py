"""A trained model with its ids."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TextIO

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from ncf_jax import console, files
from ncf_jax.config.data import ReadConfig
from ncf_jax.config.features import SOURCES, take_sources
from ncf_jax.config.serving import ListConfig
from ncf_jax.config.settings import flag, refuse_unknown
from ncf_jax.config.training import EvaluationConfig, TrainConfig
from ncf_jax.data.splits import Split
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.errors import ConfigError, DataError, StorageError, warn
from ncf_jax.evaluation import metrics
from ncf_jax.evaluation.evaluator import Evaluator, cutoffs_of
from ncf_jax.evaluation.result import Evaluation
from ncf_jax.frame import Frame
from ncf_jax.models.network import NeuMF
from ncf_jax.parallel import processes
from ncf_jax.readers import item_files, reading
from ncf_jax.readers.features.reading import further
from ncf_jax.runs import loading
from ncf_jax.runs.custom import Custom
from ncf_jax.serving import export, recommendations, writers
from ncf_jax.serving.model import Model
from ncf_jax.serving.query import GivenHistory, Ids, as_text, known_rows, warn_of_untrained
from ncf_jax.training.state import TrainState

Titles = str | PathLike[str] | Mapping[Any, str]


class Recommender:
    """A trained model, as `ncf.train` and `ncf.load` give it.

    Its methods take the ids that the data had, as text or whole numbers, and give them back as text.
    """

    def __init__(self, model: Model, run: loading.RunInfo) -> None:
        self._model, self._run = model, run

    @classmethod
    def from_state(cls, net: NeuMF, state: TrainState, split: Split, **settings: Any) -> "Recommender":
        """The model of a training loop of your own, with a copy of the state's weights.

        Args:
            net: The model that the state was created for.
            state: It stays usable.
            split: The split that it was trained on, whose `train` part the `Loader` drew from.
            **settings: How it was trained (`loss`, `l2`, `negatives` and so on), which new users are fitted
                by, and the default `k` and `candidates` of its evaluation.
        """
        refuse_unknown(settings, TrainConfig, EvaluationConfig)
        return cls(*loading.of_state(net, state, split, settings))

    def save(self, out: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Writes the model and its split to a folder that `ncf.load`, the command and `--init-from` take.

        It holds no optimizer state, so it cannot resume. `overwrite` replaces a model that was saved earlier.
        """
        loading.save(self._model, self._run, Path(out), overwrite=overwrite)

    def with_features(
        self, item_features: Any = None, user_features: Any = None, *, encoding: str | None = None
    ) -> "Recommender":
        """A model that also has the items or users of these files or frames, with no training.

        They need the columns that this model was trained with. An id that it has already gets the new features.
        """
        sources = take_sources({"item_features": item_features, "user_features": user_features})
        return Recommender(_with_features(self._model, sources, encoding), self._run)

    def __repr__(self) -> str:
        sizes = f"{len(self.users):,} users, {len(self.items):,} items"
        origin = f" of {self._run.path}" if self._run.path else ""
        return f"<Recommender{origin}: {'; '.join(filter(None, [sizes, self._run.checkpoint]))}>"

    @property
    def users(self) -> Vocabulary:
        """The user ids of the run's data, as a sequence in the order of their rows."""
        return self._model.split.users

    @property
    def items(self) -> Vocabulary:
        """The item ids of the run's data, as a sequence in the order of their rows."""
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
        """The lines of `metrics.jsonl`: for each epoch, its loss, time and validation metrics."""
        return copy.deepcopy(self._run.history)

    def evaluate(
        self,
        k: int | Iterable[int] | None = None,
        candidates: str | int | None = None,
        *,
        on: Literal["test", "validation"] = "test",
        quick: bool = False,
        items: Literal["all", "cold", "warm"] | None = None,
    ) -> Evaluation:
        """Ranks each user's held-out items, and gives the metrics beside those of popularity.

        Args:
            k: The length of the lists, or several lengths. The default is the run's.
            candidates: What the held-out items are ranked against: "all", "given", or a number of sampled
                items. The default is the run's.
            on: Which held-out items to rank.
            quick: Cap the users and candidates as validation does. The protocol says where that applied.
            items: Rank only the items without earlier interactions, or only the others. The default is the run's.
        """
        model, stored = self._model, self._run.config.evaluation
        if on in model.trained_on[1:]:
            raise DataError(
                f"This model was refit on the {on} data, so it cannot be evaluated there. "
                "Its validation metrics from before the refit are in metrics.jsonl."
            )
        given: dict[str, Any] = {"candidates": candidates, "items": items}
        config = replace(stored, **{name: value for name, value in given.items() if value is not None})
        evaluator = (Evaluator.capped if quick else Evaluator.of)(model.split, on, config)
        evaluator = evaluator.at(cutoffs_of(stored.k if k is None else k))
        return evaluator.evaluate(model, model.popularity, self._run.source, self._run.checkpoint)

    def evaluate_pairs(
        self, users: Ids, items: Ids, labels: ArrayLike, threshold: float = 0.5
    ) -> dict[str, float]:
        """AUC, log loss, accuracy, precision, recall and F1 of pairs labelled 0 or 1.

        All but AUC read the sigmoid of a score as a probability, which holds for the log loss, and for the
        share of negatives that training had.

        Args:
            users: With `items`, the pairs, as for `score`.
            labels: 0 or 1 for each pair.
            threshold: A pair is predicted as 1 where its probability reaches this.
        """
        return metrics.of_labelled_pairs(self.score(users, items), labels, threshold)

    def recommend(self, users: Ids | None = None, k: int = 10, **options: Any) -> Frame:
        """The `k` best items for each user, with the columns user, item, rank and score (the logit).

        A user whom the model was not trained on is fitted to their `history`, or else gets popular items.
        Where that can happen, a column `source` says "model", "history" or "popular".

        Args:
            users: One id or several. The default is everyone in `history`, or without that all of `self.users`.
            k: The length of each list. A list is shorter where fewer items are eligible.
            **options: Any of the following.

        Keyword Args:
            history: Interactions, in any form that `ncf.read` takes. The reading settings of `ncf.read` apply
                to it. All of its items count as seen, also those that are labelled 0 or below `min_value`.
            keep_seen: Do not leave out what a user has had, in the run's data or in `history`.
            allow: Recommend only these items: ids, or the `Path` of a file with one on each line.
            block: Never recommend these items, given in the same way.
            titles: An item file or a mapping from id to title, for a column `title`.
            item_features: With `user_features`, new items and users, as for `with_features`.
            encoding: The encoding of the files of `history`, `titles` and features.
            retrieve_with: A GMF or MF run, or its model, that picks the candidates which this model ranks.
            retrieve: How many candidates it picks for each user.
            quiet: Show no progress.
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
        """Streams the result of `recommend` into a file, in bounded memory, and gives the number of rows.

        Args:
            out: A .csv, .jsonl or .parquet file, which appears only when it is whole; or an open file, for CSV.
            users: As for `recommend`, like `k` and `**options`.
            spreadsheet_safe: Put `'` before the cells of a CSV file that a spreadsheet would run as formulas.
            overwrite: Replace a file that holds something else. Earlier recommendations are always replaced.
        """
        frames = self._frames(users, k, **options)
        if not isinstance(out, str | PathLike):
            return _write(frames, partial(writers.write_csv, file=out, spreadsheet_safe=spreadsheet_safe))
        path = files.local_path(out)
        with processes.together():
            writers.check_destination(
                path, recommendations.COLUMNS, overwrite=overwrite, spreadsheet_safe=spreadsheet_safe
            )
        return _write(frames, partial(writers.write, path=path, spreadsheet_safe=spreadsheet_safe))

    def score(self, users: Ids, items: Ids) -> NDArray[np.float32]:
        """The logit of each user with the item at the same position. Unknown ids are an error.

        A single user is paired with all the items, and a single item with all the users.
        """
        user_rows, item_rows = known_rows(self.users, users, "user"), known_rows(self.items, items, "item")
        if len(user_rows) != len(item_rows) and 1 not in (len(user_rows), len(item_rows)):
            raise ConfigError(f"{len(user_rows)} users cannot be paired with {len(item_rows)} items.")
        warn_of_untrained(self._model, user_rows)
        return self._model.scores(*np.broadcast_arrays(user_rows, item_rows))

    def similar_items(
        self, items: Ids, k: int = 10, *, titles: Titles | None = None, encoding: str | None = None
    ) -> Frame:
        """Each item's `k` nearest others, with the columns item, similar, rank and score.

        The score is the cosine of their GMF or MF embeddings or, where the model has none, of their whole
        vectors. `titles` and `encoding` are as for `recommend`.
        """
        rows, named = known_rows(self.items, items, "item"), _titles(titles, encoding, self.items)
        nearest = self._model.similar_items(rows, ListConfig(k=k).k)
        return recommendations.as_frame(
            "item", self.items.ids(rows), nearest, self.items, named, listed="similar"
        )

    def export(self, out: str | PathLike[str], *, overwrite: bool = False) -> dict[str, Any]:
        """Writes ids, vectors and the scorer for use without ncf_jax, and gives the content of `export.json`.

        Args:
            out: The folder to write.
            overwrite: Replace an earlier export there. A folder that holds anything else is never replaced.
        """
        run = self._run
        origin = {"run": run.path and str(run.path), "run_id": run.id, "checkpoint": run.checkpoint}
        return export.export(self._model, files.local_path(out), origin, overwrite=overwrite)

    @property
    def _has_test(self) -> bool:
        return len(self._model.split.test) > 0 and "test" not in self._model.trained_on

    def _recommend_as_json(self, file: TextIO, users: Ids | None = None, k: int = 10, **options: Any) -> int:
        return _write(self._frames(users, k, **options), partial(writers.write_json, file=file))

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
        described = take_sources(settings)
        refuse_unknown(settings, ListConfig, ReadConfig)
        config, read = ListConfig.pick(settings | {"k": k}), ReadConfig.pick(settings)
        has_files = any(isinstance(each, str | PathLike) for each in (titles, *described.values()))
        if history is None and read != ReadConfig(encoding=read.encoding if has_files else None):
            raise ConfigError(
                "The reading flags apply to --history, and --encoding also to --titles. Leave them out, or add "
                "the file that they are for."
            )
        if "retrieve" in settings and retrieve_with is None:
            raise ConfigError("--retrieve applies to --retrieve-with, and none was given.")
        with console.silenced(quiet):
            history = None if history is None else self._history(history, read)
            model, retriever = (
                each and _with_features(each, described, read.encoding)
                for each in (self._model, self._retriever(retrieve_with))
            )
            assert model is not None
            eligible = recommendations.eligible_items(model.split.items, allow, block)
            named = _titles(titles, read.encoding, model.split.items)
            lister = recommendations.Lister(model, config, eligible, named, retriever)
            yield from lister.frames(users, history)

    def _history(self, source: Any, config: ReadConfig) -> GivenHistory:
        """A row counts in an item's favour if it passes the `min_value` given here, or else the run's."""
        data, positive = reading.read_history(source, config)
        data.verify()
        least = self._run.config.read.min_value
        if config.min_value is None and least is not None and data.pairs.values is not None:
            positive = positive & (data.pairs.values >= np.float32(least))
        return GivenHistory(data, positive)

    def _retriever(self, run: "str | PathLike[str] | Recommender | None") -> Model | None:
        if isinstance(run, str | PathLike):
            return loading.load(files.run_path(run), Custom(), self._model.placement.devices)[0]
        if run is not None and not isinstance(run, Recommender):
            raise ConfigError(f"retrieve_with= takes one run folder or one model, not {run!r}.")
        return None if run is None else run._model


def _with_features(model: Model, sources: Mapping[str, Any], encoding: str | None) -> Model:
    known = model.split.features
    if lacking := [flag(SOURCES[side]) for side in sources if side not in known]:
        raise ConfigError(
            f"{lacking[0]} needs a model that was trained with {lacking[0]}, and this one was not."
        )
    given = {side: further(source, known[side], encoding) for side, source in sources.items()}
    return model.with_features(given) if given else model


def _write(frames: Iterator[Frame], write: Callable[[Iterator[Frame]], int]) -> int:
    """Every process computes the frames, and the primary one writes them. Gives the number of rows."""
    with processes.together():
        if not processes.is_primary():
            return sum(map(len, frames))
        try:
            return write(frames)
        except StorageError:
            if jax.process_count() > 1:
                sum(map(len, frames))  # the others cannot hear of it until their exchanges are done
            raise


def _titles(titles: Titles | None, encoding: str | None, items: Vocabulary) -> Mapping[str, str] | None:
    if titles is None:
        return None
    named = (
        item_files.read_titles(Path(titles), encoding) if isinstance(titles, str | PathLike) else dict(titles)
    )
    ids = as_text(list(named), "The keys of titles")
    if (items.rows(ids) == UNKNOWN).all():
        warn(f"None of the titles is for an item of this model, whose ids are such as {items[0]!r}.")
    return dict(zip(ids, named.values(), strict=True))
