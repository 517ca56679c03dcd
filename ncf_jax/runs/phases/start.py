"""The first weights: random, those of an earlier run, or a GMF and an MLP fused as in the paper."""

from ncf_jax.models.modules import Params
from ncf_jax.runs.phases.contract import Phase, Weights
from ncf_jax.runs.phases.sgd import Sgd
from ncf_jax.training.state import first_params


class Start(Phase):
    """They are not stored, since making them again costs less than reading them.

    The option `shrinks` says whether the rows of an earlier run shrink for the gradient steps that follow.
    """

    def begin(self, params: Params, step: int) -> Weights:
        job = self.job
        params = first_params(job.placement, job.net, job.run.config.train.seed)
        match job.transfers:
            case [old]:
                params = old.copy(params, scale=self._shrinking() if self.plan.options["shrinks"] else 1.0)
            case [gmf, mlp]:
                params = gmf.fuse(mlp, params)
        return Weights(params)

    def _shrinking(self) -> float:
        following = next(phase for phase in self.job.run.plan.phases if phase.after == self.plan.name)
        return Sgd(self.job, following, self.results).shrinking()
