"""Whether a link may move: the new rows are judged before training, and the new run after it."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from ncf_jax import console
from ncf_jax.config.training import EvaluationConfig
from ncf_jax.data.interactions import Interactions
from ncf_jax.data.splits import Split
from ncf_jax.errors import GateError, warn
from ncf_jax.nightly import quality, record
from ncf_jax.nightly.chain import Chain
from ncf_jax.nightly.days import Batch
from ncf_jax.nightly.quality import HeldOut
from ncf_jax.nightly.record import Day
from ncf_jax.parallel.devices import Devices
from ncf_jax.ranking.model import Model
from ncf_jax.runs import loading
from ncf_jax.runs.custom import Custom

_SHOWN = ("date", "rows", "users", "known_users", "known_items", "foresight")


@dataclass
class Gate:
    """It collects what it measures for the record. With `force`, its objections become warnings."""

    chain: Chain
    custom: Custom
    devices: Devices
    force: bool
    _earlier: list[Day] = field(default_factory=list)
    _days: list[Day] = field(default_factory=list)
    _remarks: list[str] = field(default_factory=list)
    _batch: Batch | None = None

    def judge_rows(self, log: Interactions | None, split: Split, sources: int) -> None:
        """The cheap checks come first. On a chain's first night, what its first run held out shows what is usual."""
        self._earlier, old = self.chain.record.days, self.chain.run.path
        if log is not None:
            self._batch = Batch(log, split, self._earlier, sources)
            self._object(self._batch.objections())
            if gap := self._batch.gap():
                warn(f"{gap} If an export is missing, add it, and the next update will take it.")
                self._remarks.append(gap)
        if self._earlier:
            if self._batch and self._batch.days:
                self._judge_foresight(self._load(old, split)[0])
            return
        model, config = self._load(old, split)
        held_out = HeldOut.of(model, config)
        self._earlier = [Day(run=old.name, foresight=held_out and quality.mean(held_out.foresee()))]
        self._judge_foresight(model)
        if held_out:
            self._earlier = [replace(self._earlier[0], **held_out.judge([])[0])]

    def judge_run(self, path: Path) -> None:
        """The model that is served has no data that it has not learnt, so it need only fit the new rows."""
        model, config = self._load(path)
        objections: list[str] = []
        *self._days, last = self._days or [Day()]
        if held_out := HeldOut.of(model, config):
            figures, objections = held_out.judge(self._earlier)
            last = replace(last, **figures)
            console.note(
                f"New model: NDCG {last.ndcg:.4f} on {last.protocol}, best baseline {last.baseline:.4f}"
            )
        self._days.append(last)
        if batch := self._batch:
            foresight = quality.foresee(model, batch.rows.of_split(batch.log, model.split))
            if how := quality.blindness(foresight, self._earlier):
                objections.append(f"The new model has {how} on the new rows.")
        self._object(objections, f" The new run waits in {path}.")

    @property
    def last_date(self) -> str | None:
        return max((day.date for day in self._earlier + self._days if day.date), default=None)

    def record(self, run: str) -> list[Day]:
        *days, last = (replace(day, run=run) for day in self._days)
        return [*self._earlier, *days, replace(last, remarks=" ".join(self._remarks))]

    def _judge_foresight(self, model: Model) -> None:
        if not ((batch := self._batch) and batch.days):
            return
        rows, objections = batch.rows.of_split(batch.log, model.split), []
        for date, day in batch.days.items():
            foresight = quality.foresee(model, rows.where(rows.dates == date))
            self._days.append(replace(day, foresight=quality.mean(foresight)))
            if how := quality.blindness(foresight, self._earlier):
                objections.append(
                    f"On the rows of {day.date or batch.log.source}, the model has {how}. Check that the items "
                    "belong to these users, and are numbered as before."
                )
        console.note(record.table(self._days, *_SHOWN).to_text())
        self._object(objections)

    def _load(self, path: Path, split: Split | None = None) -> tuple[Model, EvaluationConfig]:
        model, info = loading.load(path, self.custom, self.devices, split=split)
        return model, info.config.evaluation

    def _object(self, objections: list[str], more: str = "") -> None:
        if objections and not self.force:
            lines = [
                f"The gate refused, so nothing was added or erased. {self.chain.link} stays at {self.chain.run.path}.",
                *(f"- {objection}" for objection in objections),
                f"Mend or remove the export and update again, or if it is right, add --force.{more}",
            ]
            raise GateError("\n".join(lines), objections)
        for objection in objections:
            warn(f"Let through by --force: {objection}")
            self._remarks.append(f"Forced: {objection}")
