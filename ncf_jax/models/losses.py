"""Losses. Each takes the score of one positive and the scores `[negatives]` of its negatives.

A negative that does not exist comes with the score `ABSENT`, so low that it adds nothing.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, nn

Loss = Callable[[Array, Array], Array]

ABSENT = -1e9


def log_loss(positive: Array, negatives: Array) -> Array:
    """Binary cross-entropy, averaged over the positive and its negatives."""
    return jnp.mean(nn.softplus(jnp.append(-positive, negatives)))


def bpr(positive: Array, negatives: Array) -> Array:
    """Bayesian personalised ranking: `-log sigmoid(positive - negative)`, averaged over the negatives."""
    return jnp.mean(nn.softplus(negatives - positive))


def softmax(positive: Array, negatives: Array) -> Array:
    """Cross-entropy of picking the positive out from among its negatives."""
    return jnp.logaddexp(positive, nn.logsumexp(negatives)) - positive


def needs_only_logsumexp(loss: Loss) -> bool:
    """Whether the loss is the same for one negative with the logsumexp of them all, as a softmax is."""
    with jax.ensure_compile_time_eval():
        positive, negatives = jnp.float32(0.3), jnp.array([-1.2, 0.1, 2.0])
        merged = jnp.stack([nn.logsumexp(negatives), jnp.float32(ABSENT), jnp.float32(ABSENT)])
        return bool(jnp.isclose(loss(positive, negatives), loss(positive, merged), rtol=1e-4))


LOSSES: dict[str, Loss] = {"log": log_loss, "bpr": bpr, "softmax": softmax}
