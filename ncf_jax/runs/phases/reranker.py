"""Fits the re-ranker to the best result so far."""

from ncf_jax import console, files
from ncf_jax.data.interactions import PARTS
from ncf_jax.errors import warn
from ncf_jax.models.modules import Params
from ncf_jax.parallel import processes
from ncf_jax.runs import reranker, reranker_fit
from ncf_jax.runs.folder import NO_RERANKER, RERANKER
from ncf_jax.runs.phases.contract import Phase


class Reranking(Phase):
    """A run that goes on from another keeps that one's re-ranker, if it has too little to fit its own to."""

    def is_due(self) -> bool:
        return processes.anyone(reranker.origin(self.job.run.path / RERANKER) != self._origin())[0]

    def begin(self, params: Params, step: int) -> None:
        job, run, caps = self.job, self.job.run, self.job.run.plan.validation
        fitted, earlier = None, job.sources["init_from"] if run.config.train.init_from else None
        has_earlier = earlier and (earlier.run.path / RERANKER).exists()
        if caps and (not has_earlier or (caps.chooses and not run.config.train.append)):
            fitted = reranker_fit.fit(job.model(params), job.evaluator(), job.custom.reranker)
        if earlier and has_earlier and not fitted:
            fitted, _ = reranker.load(earlier.run.path / RERANKER, job.custom.reranker)
            console.note(f"Keeping the re-ranker of {earlier.run.path}.")
        if not fitted:
            tell = warn if run.config.asks_for_reranker() else console.note
            tell(
                "There is too little validation data to fit a re-ranker, so the lists will be the model's own."
            )
            with files.writing(run.path):
                (run.path / NO_RERANKER).touch()
            return
        with processes.together():
            if processes.is_primary():
                reranker.save(run.path / RERANKER, fitted, fitted.count(job.split, PARTS), self._origin())

    def _origin(self) -> str:
        best = self.results.best()
        return f"{self.job.run.checkpoints(best.phase.name).run} {best.step}"
