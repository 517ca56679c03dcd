"""Takes an exam, with popularity beside whatever is judged."""

from ncf_jax.ranking.exam import Exam
from ncf_jax.ranking.scoring import Popularity, Scoring
from ncf_jax.results.evaluation import Evaluation


def judge(
    exam: Exam,
    scoring: Scoring,
    popularity: Popularity,
    data: str | None = None,
    checkpoint: str | None = None,
) -> Evaluation:
    model, baseline = exam.grade(scoring, popularity)
    protocol = {"data": data, "split_fingerprint": exam.split.fingerprint(), "checkpoint": checkpoint}
    protocol |= exam.protocol()
    return Evaluation(
        model.means, baseline.means, protocol, exam.split.users, exam.users, model.per_user, baseline.per_user
    )
