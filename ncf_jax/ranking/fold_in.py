"""Fits a vector for a user that the model has not seen, against its frozen items and network."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.sparse.linalg import cg
from numpy.typing import NDArray

from ncf_jax.config.training import TrainConfig
from ncf_jax.data.events import Events
from ncf_jax.data.pairs import Pairs
from ncf_jax.models.losses import LOSSES
from ncf_jax.models.modules import Params
from ncf_jax.models.network import NeuMF
from ncf_jax.ranking.lists import Rows
from ncf_jax.shapes import AnyArray, Float
from ncf_jax.training.confidence import Confidence, weights_of
from ncf_jax.training.least_squares import TARGET


class FitSize(NamedTuple):
    positives: int
    negatives: int
    steps: int


SHORT, LONG = FitSize(32, 256, 2), FitSize(512, 2048, 3)  # by the length of the history
ITEMS_AT_ONCE = 2**16
MOST_NEGATIVES = 16  # for one positive
# The prior's weight beside one positive. A softmax is a log-likelihood, and the others are means of several.
PRIOR_WEIGHTS = {"log": 0.1, "bpr": 0.03, "softmax": 1.0}
_STEP_SIZES = np.array([0.1, 0.5, 1, 2], np.float32)


class LeastSquaresFoldIn:
    """Solves a user's equations of `training.least_squares` exactly. The rest of the vector is the trained users' mean.

    `read_all` and `read_some` both give the vectors of the items with these rows.
    """

    def __init__(
        self,
        net: NeuMF,
        confidence: Confidence,
        trained: Float[np.ndarray, "users width"],
        read_all: Callable[[Rows], NDArray[Any]],
        read_some: Callable[[Rows], NDArray[Any]],
    ) -> None:
        self._confidence = confidence
        self._mean = trained.mean(0)
        self._factors = net.factors
        self._read = read_some
        self._base = TARGET * (confidence.config.ridge or 1.0) * np.eye(net.factors)
        for rows in np.array_split(np.arange(net.num_items), net.num_items // ITEMS_AT_ONCE + 1):
            factors = read_all(rows)[:, : net.factors]
            self._base += factors.T @ factors
        self._inverse = np.linalg.inv(self._base).astype(np.float32)

    def __call__(self, histories: Events) -> Float[np.ndarray, "users width"]:
        """A user without items gets the mean of the trained vectors."""
        pairs, vectors = self._confidence.of_events(histories), np.tile(self._mean, (histories.num_users, 1))
        for user in np.flatnonzero(pairs.counts())[:, None]:
            own: Any = pairs.of_users(user)
            items, weights = self._read(own.items)[:, : self._factors], own.values
            vectors[user, : self._factors] = self._solve(
                items, weights, TARGET * (1 + weights) * (weights > 0)
            )
        return vectors

    def _solve(self, items: NDArray[Any], weights: NDArray[Any], wanted: NDArray[Any]) -> NDArray[Any]:
        """By an equation for each factor or, through the Woodbury identity, for each item of a shorter history."""
        if len(items) > self._factors:
            return np.linalg.solve(self._base + items.T * weights @ items, wanted @ items)
        directions = items @ self._inverse
        system = np.eye(len(items)) + weights[:, None] * (directions @ items.T)
        return np.asarray(np.linalg.solve(system, wanted) @ directions)


class Prior(NamedTuple):
    """A normal distribution like that of the trained rows."""

    mean: Float[AnyArray, "width"]
    precision: Float[AnyArray, "width width"]

    @classmethod
    def of(cls, rows: Float[np.ndarray, "users width"]) -> "Prior":
        covariance = np.atleast_2d(np.cov(rows.T, bias=True))
        covariance += (0.05 * covariance.diagonal().mean() + 1e-6) * np.eye(len(covariance))
        return cls(rows.mean(0), np.linalg.inv(covariance).astype(np.float32))


class FoldIn:
    """Fits each user alone, on one device, so any thread may call it.

    Args:
        program: `fit` for the model.
        trained: Some of the trained users' vectors.
        counts: How many users had each item, by which negatives are drawn as in training.
        vectors_of: Gives the vectors of the items with these rows.
    """

    def __init__(
        self,
        program: Callable[..., Array],
        network: Params,
        config: TrainConfig,
        trained: Float[np.ndarray, "users width"],
        counts: Float[np.ndarray, "items"],
        vectors_of: Callable[[Rows], NDArray[Any]],
    ) -> None:
        self._config, self._vectors_of, self._mean = config, vectors_of, trained.mean(0)
        self._weights = jax.device_put(jax.device_get((network, Prior.of(trained))))
        self._program = partial(
            program, config.loss, min(config.negatives + config.shared_negatives, MOST_NEGATIVES)
        )
        mass = (counts + 1.0) ** config.popularity_power
        self._log_q = np.log(mass / mass.mean()).astype(np.float32)
        # Multiples of the golden ratio, so that each beginning of this sample is spread evenly over the mass.
        order, points = np.argsort(mass, kind="stable"), np.arange(4 * LONG.negatives) * (5**0.5 - 1) / 2 % 1
        self._negatives = order[np.cumsum(mass[order]).searchsorted(points * mass.sum())]
        for size in (SHORT, LONG):  # so that no later history waits for the compiler
            self._fitted(np.zeros(1, np.int32), np.ones(1), size)

    def __call__(self, histories: Pairs) -> Float[np.ndarray, "users width"]:
        """A user without items gets the mean of the trained vectors."""
        vectors = np.tile(self._mean, (histories.num_users, 1))
        for user in np.flatnonzero(histories.counts())[:, None]:
            own = histories.of_users(user)
            weights = weights_of(own, self._config)
            weights = np.ones(len(own)) if weights is None else weights
            vectors[user] = self._fitted(own.items, weights, SHORT if len(own) <= SHORT.positives else LONG)
        return vectors

    def _fitted(self, items: Rows, weights: NDArray[Any], size: FitSize) -> NDArray[Any]:
        """A short history is repeated to fill its places, and a long one is thinned."""
        positives, negatives, steps = size
        places = np.arange(positives) * len(items) // positives
        shares = weights[places] / np.bincount(places)[places] / min(len(items), positives)
        drawn = self._negatives[: 4 * negatives]
        unseen = drawn[~np.isin(drawn, items, kind="table")]
        rows = np.append(items[places], np.resize(unseen, negatives))
        arguments = self._vectors_of(rows), self._log_q[rows], shares.astype(np.float32)
        strengths = self._config.l2, PRIOR_WEIGHTS[self._config.loss] / len(items)
        return np.asarray(self._program(steps, *self._weights, *arguments, *strengths))


@jax.default_matmul_precision("highest")
def fit(
    net: NeuMF,
    loss_name: str,
    per_positive: int,
    steps: int,
    network: Params,
    prior: Prior,
    items: Float[Array, "positives+negatives width"],
    log_q: Float[Array, "positives+negatives"],
    weights: Float[Array, "positives"],
    l2: float | Array,
    strength: float,
) -> Float[Array, "width"]:
    """Minimises the run's loss and the prior's penalty by Gauss-Newton steps with a line search.

    A cosine model's vector gets its length only at the end, since the prior's most likely ones are shorter.
    A positive meets `per_positive` negatives at a time, and `strength` weighs the prior.
    """
    count, l2 = len(weights), l2 * weights.sum() * (not net.temperature)
    rounds = -(-(len(items) - count) // (count * per_positive))  # in which the positives meet all negatives

    def score(user: Array, item: Array) -> Array:
        return net.score(network, user[None], item[None])[0, 0]

    def loss(scores: Array) -> Array:
        positives, negatives = jnp.split(scores - log_q, [count])
        negatives = jnp.resize(negatives, (count, rounds, per_positive))
        losses = jax.vmap(jax.vmap(LOSSES[loss_name], (None, 0)))(positives, negatives)
        return weights @ losses.mean(1)

    def penalty(user: Array) -> Array:
        return l2 * user @ user + strength / 2 * (user - prior.mean) @ prior.precision @ (user - prior.mean)

    def step(_: Array, user: Array) -> Array:
        scores, jacobian = jax.vmap(jax.value_and_grad(score), (None, 0))(user, items)
        slopes = jax.grad(loss)(scores)
        gradient = slopes @ jacobian + jax.grad(penalty)(user)
        # In all built-in losses, the size of the slope in a score bounds the curvature in it.
        hessian = (jacobian.T * abs(slopes)[None]) @ jacobian + jax.hessian(penalty)(user)
        direction, _ = cg(hessian, -gradient, tol=1e-4, maxiter=len(user))
        tried = user[None] + _STEP_SIZES[:, None] * direction[None]
        totals = jax.vmap(loss)(net.score(network, tried, items)) + jax.vmap(penalty)(tried)
        return tried[totals.argmin()]

    return net.tower("users").scale(lax.fori_loop(0, steps, step, prior.mean))
