"""A trained model with its ids."""

import copy
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TextIO

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ncf_jax import console, files
from ncf_jax.config.data import take_sources
from ncf_jax.config.serving import ListConfig
from ncf_jax.config.settings import refuse_unknown
from ncf_jax.config.training import EvaluationConfig, TrainConfig
from ncf_jax.data.interactions import PARTS
from ncf_jax.data.splits import Split
from ncf_jax.data.vocabulary import Vocabulary
from ncf_jax.errors import ConfigError, warn
from ncf_jax.evaluation import labelled
from ncf_jax.evaluation.queries import HISTORY
from ncf_jax.evaluation.result import Evaluation
from ncf_jax.evaluation.scoring import EVALUATED
from ncf_jax.frame import Frame
from ncf_jax.models.network import NeuMF
from ncf_jax.ranking.model import Model
from ncf_jax.runs import loading
from ncf_jax.runs.custom import Custom
from ncf_jax.runs.protocol import Protocol
from ncf_jax.serving import audience as audiences, blocks, export, output, recommendations, scores
from ncf_jax.serving.blocks import Block
from ncf_jax.serving.ids import Ids, rows_of
from ncf_jax.serving.request import Request
from ncf_jax.serving.rules import Listed, RulesReader, Titles, with_features
from ncf_jax.serving.similar import read_similar
from ncf_jax.training.state import TrainState


class Recommender:
    """A trained model, as `ncf.train` and `ncf.load` give it.

    Its methods take the ids that the data had, as text or whole numbers, and give them back as text.
    """

    def __init__(self, model: Model, run: loading.RunInfo) -> None:
        self._model, self._run = model, run
        self._rules = RulesReader(model, run.config)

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
        return Recommender(with_features(self._model, sources, encoding), self._run)

    def __repr__(self) -> str:
        sizes = f"{len(self.users):,} users, {len(self.items):,} items"
        origin = f" of {self._run.path}" if self._run.path else ""
        return f"<Recommender{origin}: {'; '.join(filter(None, [sizes, self._run.describe(self._model)]))}>"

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

    @property
    def tested(self) -> "Recommender":
        """The model that `evaluate` uses. Where a run has caught up, this one has not learnt the test."""
        return Recommender(self._model.tested, self._run)

    def evaluate(
        self,
        k: int | Iterable[int] | None = None,
        candidates: str | int | None = None,
        *,
        on: Literal["test", "validation"] = "test",
        quick: bool = False,
        items: Literal["all", "cold", "warm"] | None = None,
        data: Any = None,
        keep_seen: bool = False,
        successive: int | None = None,
        **settings: Any,
    ) -> Evaluation:
        """Ranks each user's held-out items, and gives the metrics beside those of the baselines.

        It warns if the model is clearly below one of them.

        Args:
            k: The length of the lists, or several lengths. The default is the run's.
            candidates: What the held-out items are ranked against: "all", "given", or a number of sampled
                items. The default is the run's.
            on: Which held-out items to rank.
            quick: Cap the users as validation does, and without a re-ranker the candidates. The protocol says so.
            items: Rank only the items without earlier interactions, or only the others. The default is the run's.
            data: A later log to evaluate on, in place of the held-out items, in any form that `ncf.read` takes.
                `candidates` and `items` then default to "all".
            keep_seen: Also rank and count the items that a user has had before.
            successive: Rank each held-out event that has so many events or more before it, from those events. True
                stands for 1. The metrics are then means over the events, and new users count too.
            **settings: Those of `ncf.read` for `data`. Its columns and filters default to the run's.
        """
        protocol = Protocol(k, candidates, on, quick, items, data, keep_seen, successive, settings)
        (evaluation,) = protocol.evaluate([unwrap(self)])
        evaluation._warn_of_shortfall(is_reranked=bool(self._model.reranker))
        if self._run.doubt:
            warn(self._run.doubt)
        return evaluation

    def evaluate_pairs(
        self, users: Ids, items: Ids, labels: ArrayLike, threshold: float = 0.5
    ) -> dict[str, float]:
        """AUC, log loss, accuracy, precision, recall and F1 of pairs labelled 0 or 1.

        All but AUC read the sigmoid of a score as a probability, which holds for the log loss, and for the
        share of negatives that training had. A history encoder reads no held-out part that holds any of the pairs.

        Args:
            users: With `items`, the pairs, as for `score`. Those with an untrained id are left out, with a warning.
            labels: 0 or 1 for each pair.
            threshold: A pair is predicted as 1 where its probability reaches this.
        """
        return labelled.evaluate(self._model.tested, users, items, labels, threshold)

    def recommend(self, users: Ids | None = None, k: int = 10, **options: Any) -> Frame:
        """The `k` best items for each user, with the columns user, item, rank and score.

        The score is the logit or, where the model has a re-ranker, that one's.

        A user whom the model was not trained on is fitted to their `history`, or else gets popular items.
        Where that can happen, a column `source` says "model", "history", "cart" or "popular". A call for one
        user compiles nothing after the first of its kind, and may come from any thread.

        Args:
            users: One id or several. The default is everyone in `history`, or without that all of `self.users`.
            k: The length of each list. A list is shorter where fewer items are eligible.
            **options: Any of the following.

        Keyword Args:
            history: Interactions in any form that `ncf.read` takes, or for one user a bare list of items. They
                follow what the run has stored, in the order of their times and then in the order given. They are
                read with the run's flags, unless settings of `ncf.read` are given. All of their items count as
                seen, also those that are labelled 0 or below `min_value`.
            cart: The items of one cart. The list is what goes into the same basket, for each of `users` or a visitor.
            carts: Many carts, as a log such as `cart,item`, perhaps with users. The lists' `user` is the cart.
            explain: Add the columns `reason` and `because_of`, which names an item of the history.
            refit_users: With a model of ids alone, fit the known users of `history` anew, to all their items.
            keep_seen: Do not leave out what a user has had, in the run's data or in `history`.
            allow: Recommend only these items: ids, or the `Path` of a file with one on each line.
            block: Never recommend these items, given in the same way.
            exclude: Pairs of a user and an item that must not be listed, in any form that `history` takes.
            cap: Such as `{"brand": 2}`, the most items of a list that may share a value of an item feature. It is
                one of the model's, or a column of `item_features`.
            where: Such as `{"brand": ["a", "b"]}`, only the items that have one of these values, in each feature.
            pin: Items to put first, in this order and without a score, for each user whom the rules let see them.
            boost: Such as `{"brand": {"a": 1.5}}`, factors for the odds of the items with these values.
            novelty: From 0, as trained, to 1, far into the long tail.
            titles: An item file or a mapping from id to title, for a column `title`.
            item_features: With `user_features`, new items and users, as for `with_features`.
            encoding: The encoding of all these files.
            approximate: Search an index, widely enough to keep this share of the exact lists, or 0.9 for True. The
                first call builds the index and checks it. It needs the extra `ann`.
            retrieve_with: A GMF or MF run, or its model, that picks the candidates which this model ranks.
            retrieve: How many candidates it picks for each user.
            quiet: Show no progress.
        """
        return Frame.joined([block.frame() for block in self._lists(users, k, **options)])

    def recommend_to(
        self,
        out: str | PathLike[str] | TextIO,
        users: Ids | None = None,
        k: int = 10,
        *,
        spreadsheet_safe: bool = False,
        overwrite: bool = False,
        as_json: bool = False,
        escape_formulas: bool = True,
        **options: Any,
    ) -> int:
        """Streams the result of `recommend` into a file, in bounded memory, and gives the number of rows.

        Args:
            out: A .csv, .jsonl or .parquet file, which appears only when it is whole; or an open file, for CSV.
            users: As for `recommend`, like `k` and `**options`.
            overwrite: Replace a file that holds anything but earlier lists, or replace those by empty ones.
            escape_formulas: Put `'` before the CSV cells that a spreadsheet would compute. False writes all exactly.
            spreadsheet_safe: Also escape cells such as `-a` and `@b`, and mark the file as UTF-8, for a spreadsheet.
            as_json: Write one JSON object to the open file, in place of CSV.
        """
        writing = output.Options(spreadsheet_safe, overwrite, as_json, escape_formulas)
        return output.write(self._lists(users, k, **options), out, blocks.COLUMNS, writing)

    def score(self, users: Ids, items: Ids, *, skip_unknown: bool = False) -> NDArray[np.float32]:
        """The logit of each user with the item at the same position, before any re-ranker.

        A single user is paired with all the items, and a single item with all the users. An unknown id is an
        error, or with `skip_unknown` gives NaN and a warning, as an id without a trained vector always does.
        """
        part = EVALUATED.get()
        model, parts = (self._model.before(part), HISTORY[part]) if part else (self._model, PARTS)
        user_rows, item_rows = scores.paired(model, users, items, skip_unknown)
        return scores.scores(model, user_rows, item_rows, parts)

    def similar_items(
        self,
        items: Ids | None,
        k: int = 10,
        *,
        titles: Titles | None = None,
        encoding: str | None = None,
        allow: Listed = None,
        block: Listed = None,
        skip_unknown: bool = False,
        approximate: float | bool | None = None,
        **options: Any,
    ) -> Frame:
        """Each item's `k` nearest others, with the columns item, similar, rank and score. None stands for all.

        The score is the cosine of their GMF or MF embeddings or, where the model has none, of their whole
        vectors. The keywords are as for `recommend`, with the options `where`, `item_features` and `exclude`,
        which takes item ids. The rules apply to the column `similar`.
        An unknown item is an error, or with `skip_unknown` has no rows and gives a warning.
        """
        lists = read_similar(
            self._rules, items, k, titles, encoding, allow, block, skip_unknown, approximate, **options
        )
        return Frame.joined([some.frame() for some in lists])

    def similar_items_to(
        self,
        out: str | PathLike[str] | TextIO,
        items: Ids | None = None,
        k: int = 10,
        *,
        spreadsheet_safe: bool = False,
        overwrite: bool = False,
        as_json: bool = False,
        escape_formulas: bool = True,
        **options: Any,
    ) -> int:
        """Streams the result of `similar_items` into a file, as `recommend_to` does, and gives the number of rows."""
        writing = output.Options(spreadsheet_safe, overwrite, as_json, escape_formulas)
        return output.write(
            read_similar(self._rules, items, k, **options), out, blocks.SIMILAR_COLUMNS, writing
        )

    def audience(self, items: Ids, k: int = audiences.K, **options: Any) -> Frame:
        """The `k` users who are most likely to take each item soon, with the columns item, rank, user and score.

        One item's scores can be compared across users. Those who rejected it are left out, and without the option
        `keep_seen` those who have had it. The option `skip_unknown` is as for `similar_items`.
        """
        return Frame.joined([some.frame() for some in self._audiences(items, k, **options)])

    def audience_to(
        self, out: str | PathLike[str] | TextIO, items: Ids, k: int = audiences.K, **options: Any
    ) -> int:
        """Streams the result of `audience` into a file, with the keywords of `recommend_to`."""
        writing = output.Options(
            **{name: options.pop(name) for name in output.Options._fields if name in options}
        )
        return output.write(self._audiences(items, k, **options), out, audiences.COLUMNS, writing)

    def export(self, out: str | PathLike[str], *, overwrite: bool = False) -> dict[str, Any]:
        """Writes ids, vectors, the scorer and any encoder for use without ncf_jax, and gives `export.json`.

        Args:
            out: The folder to write.
            overwrite: Replace an earlier export there. A folder that holds anything else is never replaced.
        """
        run = self._run
        origin = {
            "run": run.path and str(run.path),
            "run_id": run.id,
            "checkpoint": run.describe(self._model),
        }
        return export.export(self._model, files.local_path(out), origin, overwrite=overwrite)

    def _audiences(
        self, items: Ids, k: int, keep_seen: bool = False, skip_unknown: bool = False
    ) -> Iterator[Block]:
        rows = rows_of(self.items, items, "item", skip_unknown=skip_unknown)
        return audiences.answer(self._model, rows[rows >= 0], ListConfig(k=k).k, keep_seen)

    def _lists(
        self, users: Ids | None, k: int, *, retrieve_with: Any = None, quiet: bool = False, **options: Any
    ) -> Iterator[Block]:
        with console.silenced(quiet):
            retriever = self._retriever(retrieve_with)
            yield from recommendations.answer(Request.read(self._rules, users, k, retriever, **options))

    def _retriever(self, run: "str | PathLike[str] | Recommender | None") -> Model | None:
        if isinstance(run, str | PathLike):
            return loading.load(files.run_path(run), Custom(), self._model.placement.devices)[0]
        if run is not None and not isinstance(run, Recommender):
            raise ConfigError(f"retrieve_with= takes one run folder or one model, not {run!r}.")
        return None if run is None else run._model


def unwrap(recommender: Recommender) -> tuple[Model, loading.RunInfo]:
    """What it was made of, for the rest of the package."""
    return recommender._model, recommender._run
