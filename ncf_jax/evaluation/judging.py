"""Takes an exam, with popularity beside whatever is judged."""

from ncf_jax.evaluation.evaluator import Exam
from ncf_jax.evaluation.result import Evaluation
from ncf_jax.evaluation.scoring import Popularity, Scoring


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
