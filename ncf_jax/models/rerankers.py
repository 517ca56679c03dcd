"""The built-in re-ranker, and how any is fitted.

A re-ranker is any Flax module from the standardised inputs of some candidates `[n, inputs]` to their scores `[n]`.
Each candidate's score must depend on its own inputs alone.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from ncf_jax.models import modules
from ncf_jax.models.modules import Params
from ncf_jax.shapes import AnyArray, Bool, Float

USERS_PER_STEP, STEPS_PER_ROUND, MOST_ROUNDS, MOST_EPOCHS = 32, 25, 32, 40
RATE, HELD_OUT = 0.012, 0.1
# The weight decay falls with the number of users, as a prior counts less beside more data.
DECAY_TIMES_USERS = 750


class Reranker(nn.Module):
    """A linear term plus one hidden layer."""

    hidden: int = 32

    @nn.compact
    def __call__(self, inputs: Float[Array, "candidates inputs"]) -> Float[Array, "candidates"]:
        hidden = nn.relu(nn.Dense(self.hidden, name="hidden")(inputs))
        output = nn.Dense(1, use_bias=False, kernel_init=nn.initializers.zeros, name="output")
        return output(jnp.concatenate([inputs, hidden], axis=-1))[:, 0]

    @staticmethod
    def layers(params: Params) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A kernel, a bias and an output, in which the linear term is a last hidden unit without a ReLU."""
        hidden, output = params["hidden"], np.asarray(params["output"]["kernel"])
        linear, rest = np.split(output, [len(hidden["kernel"])])
        one = np.ones(1, np.float32)
        return np.hstack([hidden["kernel"], linear]), np.append(hidden["bias"], 0 * one), np.append(rest, one)


class Examples(NamedTuple):
    """Each user's candidates, padded."""

    inputs: Float[AnyArray, "users candidates inputs"]
    is_real: Bool[AnyArray, "users candidates"]
    is_new: Bool[AnyArray, "users candidates"]
    is_target: Bool[AnyArray, "users candidates"]


class Scaling(NamedTuple):
    """Of each input, as it was in fitting. Later values are clipped to that range, where the network is sound."""

    mean: Float[np.ndarray, "1 inputs"]
    spread: Float[np.ndarray, "1 inputs"]
    low: Float[np.ndarray, "1 inputs"]
    high: Float[np.ndarray, "1 inputs"]

    @classmethod
    def of(cls, examples: Examples) -> "Scaling":
        step = len(examples.inputs) // 2048 + 1
        rows = examples.inputs[::step][examples.is_real[::step]].astype(np.float64)
        found = rows.mean(0), np.maximum(rows.std(0), 0.01), rows.min(0), rows.max(0)
        return cls(*(row[None].astype(np.float32) for row in found))

    def standardise(self, inputs: Float[Array, "candidates inputs"]) -> Float[Array, "candidates inputs"]:
        return (jnp.clip(inputs.astype(jnp.float32), self.low, self.high) - self.mean) / self.spread


def loss(module: nn.Module, scaling: Scaling, params: Params, examples: Examples, key: Array | None) -> Array:
    """Softmax cross-entropy over all candidates, plus that over the new ones, which repeats would drown."""
    inputs = scaling.standardise(examples.inputs.reshape(-1, examples.inputs.shape[-1]))
    scores, total = modules.call(module, params, key, inputs)
    for among in (examples.is_real, examples.is_new):
        log_p = nn.log_softmax(jnp.where(among, scores.reshape(among.shape), -1e9))
        targets = examples.is_target & among
        total -= (jnp.where(targets, log_p, 0).sum(1) / jnp.maximum(targets.sum(1), 1)).mean()
    return total


def fit(module: nn.Module, scaling: Scaling, examples: Examples, seed: int) -> Params:
    """AdamW on a cosine schedule. Some users are held out, and their loss chooses among the rounds of steps."""
    count, key = len(examples.inputs), jax.random.key(seed)
    order = np.random.RandomState(seed).permutation(count)
    held_out = order[: min(max(int(HELD_OUT * count), 1), 2048)]
    trained = order[min(int(HELD_OUT * count), 2048) :]
    rounds = int(np.clip(MOST_EPOCHS * len(trained) // (USERS_PER_STEP * STEPS_PER_ROUND), 8, MOST_ROUNDS))
    optimizer = optax.adamw(
        optax.cosine_decay_schedule(RATE, rounds * STEPS_PER_ROUND),
        weight_decay=min(DECAY_TIMES_USERS / count, 3.0),
    )

    def step(state: Any, batch: tuple[Examples, Array]) -> tuple[Any, None]:
        params, moments = state
        updates, moments = optimizer.update(
            jax.grad(loss, 2)(module, scaling, params, *batch), moments, params
        )
        return (optax.apply_updates(params, updates), moments), None

    @jax.jit
    def one_round(state: Any, batches: Examples, check: Examples, key: Array) -> tuple[Any, Array]:
        state, _ = lax.scan(step, state, (batches, jax.random.split(key, STEPS_PER_ROUND)))
        return state, loss(module, scaling, state[0], check, None)

    params = modules.initial(module, "re-ranker", key, (3,), jnp.zeros((3, examples.inputs.shape[-1])))
    state = (params, optimizer.init(params))
    check = jax.tree.map(lambda array: jnp.asarray(array[held_out]), examples)
    draws = np.random.RandomState(seed).choice(trained, (rounds, STEPS_PER_ROUND, USERS_PER_STEP))
    best = np.inf
    for number, users in enumerate(draws):
        batches = Examples(*(array[users] for array in examples))
        state, found = one_round(state, batches, check, jax.random.fold_in(key, number))
        if found < best:
            best, params = float(found), state[0]
    return jax.device_get(params)
