"""Whether a new model may replace the old one."""

from collections.abc import Mapping, Sequence

import numpy as np

from ncf_jax.config.serving import GateConfig
from ncf_jax.errors import ConfigError, DataError
from ncf_jax.evaluation.result import Evaluation

FEWEST_USERS, FEWEST_HITS = 20, 3


def judge(gate: GateConfig, rows: Mapping[str, Sequence[Evaluation]], metric: str) -> tuple[list[str], str]:
    """The rows that fail, and the verdict in words. The first row is the old model, and the last the newest."""
    if gate == GateConfig():
        return [], ""
    if gate.max_drop is not None and len(rows) < 2:
        raise ConfigError("--max-drop needs two runs: first the old one, and then the new one.")
    _require_evidence([evaluation for row in rows.values() for evaluation in row], metric)
    means = {name: np.mean([evaluation[metric] for evaluation in row]) for name, row in rows.items()}
    failed, findings, (first, *_), (*_, last) = [], [], rows, rows
    if gate.max_drop is not None:
        failed = [name for name, mean in means.items() if mean < (1 - gate.max_drop) * means[first]]
        drop = f"more than {100 * gate.max_drop:g}% below the first row"
        findings.append(f"In {metric}, {', '.join(failed) or 'no row'} is {drop}")
    if gate.beat_baselines:
        shortfall = rows[last][0]._shortfall()
        failed += [last] * bool(shortfall and last not in failed)
        findings.append(f"{last} is {shortfall or 'not clearly below any baseline'}")
    return failed, f"Gate: {'failed' if failed else 'passed'}. {'. '.join(findings)}"


def _require_evidence(evaluations: Sequence[Evaluation], metric: str) -> None:
    protocol = evaluations[0].protocol
    hits = max(int(np.count_nonzero(evaluation._values[metric])) for evaluation in evaluations)
    if protocol["users"] < FEWEST_USERS or hits < FEWEST_HITS:
        unknown = protocol.get("pairs_with_unknown_items")
        cause = (
            f" {unknown:,} of the {protocol['pairs']:,} pairs have items that a model lacks: check the ids."
            if unknown
            else ""
        )
        raise DataError(
            f"The gate has too little evidence: {protocol['users']:,} users were evaluated, and no model has a hit for "
            f"more than {hits}. It needs {FEWEST_USERS} and {FEWEST_HITS}.{cause} Give it more rows, or a larger -k."
        )
