"""NeuMF's scores of some users with all of some items, laid out for a CPU.

The scorer keeps a pair's few activations side by side. Here the items lie side by side, a few hundred at a time,
so every layer works on long rows that stay in the core's own cache. That takes about half the time.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax, nn

from ncf_jax.models.network import Params
from ncf_jax.models.scorers import NeuMFScorer, gmf_weights
from ncf_jax.shapes import Float

ACTIVATIONS_AT_ONCE = 2**15


def all_pairs(
    scorer: NeuMFScorer,
    network: Params,
    users: Float[Array, "users width"],
    items: Float[Array, "items width"],
) -> Float[Array, "users items"]:
    factors, output = scorer.factors, network["output"][:, 0]
    user_kernel, item_kernel = jnp.split(network["kernel_0"], 2)
    user_halves = users[:, factors:] @ user_kernel + network["bias_0"][None]

    pieces = -(-len(items) * scorer.layers[1] // ACTIVATIONS_AT_ONCE)
    item_halves = jnp.pad(items[:, factors:], [(0, -len(items) % (8 * pieces)), (0, 0)]) @ item_kernel
    item_halves = item_halves.reshape(pieces, -1, scorer.layers[1]).swapaxes(1, 2)

    # Transposed inside the loop, they would be folded into products of a slower kind.
    deeper = [(network[f"kernel_{n}"].T, network[f"bias_{n}"]) for n in range(1, len(scorer.layers) - 1)]

    def mlp(piece: Float[Array, "hidden items"], user: Float[Array, "hidden"]) -> Float[Array, "items"]:
        hidden = nn.relu(user[:, None] + piece)
        for kernel, bias in deeper:
            hidden = nn.relu(kernel @ hidden + bias[:, None])
        return output[factors:] @ hidden

    scores = lax.map(lambda piece: lax.map(partial(mlp, piece), user_halves), item_halves)
    scores = scores.swapaxes(0, 1).reshape(len(users), -1)[:, : len(items)]
    weighted = users[:, :factors] * gmf_weights(output[:factors], scorer.bound_gmf)[None]
    return scores + weighted @ items[:, :factors].T + network["bias"]
