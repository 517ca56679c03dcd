"""A model: a table for the users, a table for the items, and a scorer."""

import inspect
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from ncf_jax.config.training import ModelConfig
from ncf_jax.errors import ConfigError
from ncf_jax.models.randomness import bits_of, mix, normal
from ncf_jax.models.scorers import MFScorer, NeuMFScorer

USERS, ITEMS = TABLES = ("user_table", "item_table")
Params = dict[str, Any]


class NeuMF(nn.Module):
    """Neural matrix factorisation (He et al. 2017), or the same two tables under a `scorer` of your own.

    >>> net = NeuMF(num_users=100, num_items=50)
    >>> users, items = jnp.array([0, 1]), jnp.array([3, 4])
    >>> net.apply(net.init(jax.random.key(0), users, items), users, items).shape
    (2,)

    `layers=()` gives GMF and `factors=0` the MLP. A scorer of your own is called as `scorer(user, items)`,
    and with `train=` if it takes that. Its rows are `factors` wide unless it has the attributes `user_width`
    and `item_width`.
    """

    num_users: int
    num_items: int
    factors: int = 8
    layers: Sequence[int] = (64, 32, 16, 8)
    dropout: float = 0.0
    bound_gmf: bool = False
    scorer: nn.Module | None = None

    @nn.compact
    def __call__(self, users: Array, items: Array, train: bool = False) -> Array:
        """The logits of `users [n]` with `items [n]` or `[n, m]`. An id out of range gives NaN."""
        params = {name: self.param(name, lambda key, name=name: self.init_rows(key, name)) for name in TABLES}
        scorer = self.param("network", self.init_scorer)
        user_rows = jnp.take(params[USERS], users, axis=0)
        item_rows = jnp.take(params[ITEMS], jnp.reshape(items, (len(users), -1)), axis=0)
        keys = jax.random.split(self.make_rng("dropout"), len(users)) if train else None
        return self.score(scorer, user_rows, item_rows, keys).reshape(jnp.shape(items))

    @nn.nowrap
    def module(self) -> nn.Module:
        if self.scorer is not None:
            return self.scorer.clone()
        return NeuMFScorer(self.factors, tuple(self.layers), self.dropout, self.bound_gmf, parent=None)

    @nn.nowrap
    def shapes(self) -> dict[str, tuple[int, int]]:
        scorer = self.module()
        return {
            USERS: (self.num_users, getattr(scorer, "user_width", self.factors)),
            ITEMS: (self.num_items, getattr(scorer, "item_width", self.factors)),
        }

    @nn.nowrap
    def outline(self) -> Params:
        """The shapes and types of all weights."""
        tables = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in self.shapes().items()}
        return tables | {"network": jax.eval_shape(self.init_scorer, jax.random.key(0))}

    @nn.nowrap
    def hidden_units(self) -> int:
        """How many numbers the scorer computes for one pair on the way to its score. A guess for the user's own."""
        if self.scorer is None:
            return sum(self.layers[1:])
        return 0 if type(self.scorer) is MFScorer else 2 * self.shapes()[ITEMS][1]

    @nn.nowrap
    def init_rows(self, key: Array, table: str, rows: Array | None = None) -> Array:
        """Rows from N(0, 0.01). Each follows from its own number, wherever it is made."""
        count, width = self.shapes()[table]
        rows = jnp.arange(count) if rows is None else rows
        return 0.01 * normal(mix(bits_of(key), rows)[:, None], jnp.arange(width)[None])

    @nn.nowrap
    def init_scorer(self, key: Array) -> Params:
        (_, user_width), (_, item_width) = self.shapes().values()
        rows = jnp.zeros(user_width), jnp.zeros((3, item_width))
        scores, variables = self.module().init_with_output(key, *rows, **self._mode(train=False))
        if others := sorted(set(variables) - {"params"}):
            raise ConfigError(
                f"The scorer keeps mutable state ({', '.join(others)}), which would depend on how a batch is "
                "divided among devices. Use layers without state, such as LayerNorm in place of BatchNorm."
            )
        if jnp.shape(scores) != (3,):
            raise ConfigError(
                f"A scorer must give one score an item, but for 3 items this one gave shape {jnp.shape(scores)}."
            )
        return dict(variables.get("params", {}))

    @nn.nowrap
    def score(self, network: Params, users: Array, items: Array, keys: Array | None = None) -> Array:
        """Scores `[n, m]` of `n` users' rows with their own items `[n, m, width]` or the same `[m, width]`.

        With `keys`, one a user, the scorer runs as in training.
        """
        scorer, mode = self.module(), self._mode(train=keys is not None)

        def one_user(user: Array, items: Array, key: Array | None) -> Any:
            rngs = None if key is None else {"dropout": key}
            return scorer.apply({"params": network}, user, items, rngs=rngs, **mode)

        return jax.vmap(one_user, (0, 0 if items.ndim == 3 else None, 0))(users, items, keys)

    @nn.nowrap
    def _mode(self, train: bool) -> dict[str, Any]:
        return {"train": train} if "train" in inspect.signature(self.module().__call__).parameters else {}


def build(config: ModelConfig, num_users: int, num_items: int, scorer: nn.Module | None = None) -> NeuMF:
    """The model that `config` names, or the one around the user's own `scorer`."""
    if scorer is None and config.model == "mf":
        scorer = MFScorer(config.factors)
    factors = 0 if config.model == "mlp" and scorer is None else config.factors
    layers = () if config.model == "gmf" else config.layers
    return NeuMF(num_users, num_items, factors, layers, config.dropout, config.bound_gmf, scorer)
