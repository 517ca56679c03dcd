"""The arguments of an evaluation, and how runs are evaluated on a later log under them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ncf_jax.config.data import ReadConfig
from ncf_jax.config.settings import flag, refuse_unknown
from ncf_jax.config.training import EvaluationConfig
from ncf_jax.errors import ConfigError
from ncf_jax.evaluation import later
from ncf_jax.evaluation.evaluator import cutoffs_of
from ncf_jax.evaluation.result import Evaluation
from ncf_jax.readers import reading
from ncf_jax.runs.loading import RunInfo
from ncf_jax.serving.model import Model


@dataclass(frozen=True)
class Protocol:
    """As `Recommender.evaluate` takes them."""

    k: int | Iterable[int] | None
    candidates: str | int | None
    on: str
    quick: bool
    items: str | None
    data: Any
    keep_seen: bool
    reading: Mapping[str, Any]

    def __post_init__(self) -> None:
        refuse_unknown(self.reading, ReadConfig)
        if self.data is None and (given := [*self.reading, *["keep_seen"] * self.keep_seen]):
            raise ConfigError(
                f"{flag(given[0])} applies to a later log. Name one with --data, or leave it out."
            )
        if self.data is not None and self.on != "test":
            raise ConfigError("--data takes the place of the held-out items. Leave out --on.")

    def on_later_log(self, runs: Sequence[tuple[Model, RunInfo]]) -> list[Evaluation]:
        """The first run sets the defaults."""
        stored = runs[0][1].config
        config = EvaluationConfig.pick(
            {
                "candidates": "all" if self.candidates is None else self.candidates,
                "items": self.items or "all",
            }
        )
        cutoffs = cutoffs_of(stored.evaluation.k if self.k is None else self.k)
        # A pair is later if any of its rows is.
        last = {} if reading.is_read(self.data) else {"repeat_time": "last"}
        log = reading.read(self.data, stored.read.further({**last, **self.reading}))
        log.verify()
        models = [(model, info.checkpoint) for model, info in runs]
        return later.evaluate(models, log, config, cutoffs, keep_seen=self.keep_seen, quick=self.quick)
