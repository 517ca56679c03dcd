"""A model: a tower for users, one for items, and a scorer of their vectors."""

import zlib
from collections.abc import Callable, Sequence
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ncf_jax.config.training import ModelConfig
from ncf_jax.data.features import FeatureShape
from ncf_jax.errors import ConfigError
from ncf_jax.models import modules
from ncf_jax.models.encoders import History, PoolEncoder, RecurrentEncoder
from ncf_jax.models.modules import Params
from ncf_jax.models.randomness import bits_of, mix, normal
from ncf_jax.models.scorers import GMFPart, MFScorer, NeuMFScorer
from ncf_jax.models.towers import ENCODER, FEATURES, ITEMS, TABLE, USERS, TableSpec, Tower
from ncf_jax.shapes import Float


class NeuMF(nn.Module):
    """Neural matrix factorisation (He et al. 2017), or its tables under a `scorer` or `user_encoder` of your own.

    >>> net = NeuMF(num_users=100, num_items=50)
    >>> users, items = jnp.array([0, 1]), jnp.array([3, 4])
    >>> net.apply(net.init(jax.random.key(0), users, items), users, items).shape
    (2,)

    `layers=()` gives GMF and `factors=0` the MLP. A scorer of your own is called as `scorer(user, items)`,
    and with `train=` if it takes that. Its vectors are `factors` wide unless it has the attributes `user_width`
    and `item_width`. A `user_encoder` computes the user's vector from a `History` of `max_history` events, in
    place of the user table. With a `temperature`, the first `factors` numbers of a vector get length 1, and a
    user's are then divided by it. `features` takes `split.feature_shapes()`.
    """

    num_users: int
    num_items: int
    factors: int = 8
    layers: Sequence[int] = (64, 32, 16, 8)
    dropout: float = 0.0
    bound_gmf: bool = False
    scorer: nn.Module | None = None
    user_encoder: nn.Module | None = None
    max_history: int = 128
    temperature: float | None = None
    features: tuple[FeatureShape, ...] = ()

    @nn.compact
    def __call__(self, users: Array, items: Array, train: bool = False) -> Array:
        """The logits of `users [n]` with `items [n]` or `[n, m]`. An id out of range gives NaN."""
        if self.user_encoder is not None or self.features:
            raise ConfigError(
                "A model with a user encoder or features needs more than ids. Create its weights with "
                "TrainState.create, and score with Recommender.from_state."
            )
        params = {name: self.param(name, partial(self.init_rows, table=name)) for name in (USERS, ITEMS)}
        scorer = self.param("network", self.init_scorer)
        user_rows = self.tower("users").scale(jnp.take(params[USERS], users, axis=0))
        item_rows = jnp.take(params[ITEMS], jnp.reshape(items, (len(users), -1)), axis=0)
        item_rows = self.tower("items").scale(item_rows)
        keys = jax.random.split(self.make_rng("dropout"), len(users)) if train else None
        return self.score(scorer, user_rows, item_rows, keys).reshape(jnp.shape(items))

    # Shapes

    @nn.nowrap
    def module(self) -> nn.Module:
        if self.scorer is not None:
            return self.scorer.clone()
        return NeuMFScorer(self.factors, tuple(self.layers), self.dropout, self.bound_gmf, parent=None)

    @nn.nowrap
    def widths(self) -> tuple[int, int]:
        """Of a user's vector and of an item's."""
        user, item = (
            modules.declared(self.module(), name, self.factors) for name in ("user_width", "item_width")
        )
        return user, item

    @nn.nowrap
    def width_of(self, side: str) -> int:
        return self.widths()[side == "items"]

    @nn.nowrap
    def tower(self, side: str) -> Tower:
        """Of the "users" or the "items"."""
        encoder = self.user_encoder if side == "users" else None
        return Tower(
            side,
            counts={"users": self.num_users, "items": self.num_items},
            width=self.width_of(side),
            has_table=encoder is None,
            features=next((shape for shape in self.features if shape.of == side), None),
            encoder=encoder,
            factors=self.factors,
            length=self.temperature and (1 / self.temperature if side == "users" else 1.0),
        )

    @nn.nowrap
    def tables(self) -> dict[str, TableSpec]:
        tables = self.tower("items").tables() | self.tower("users").tables()
        return dict(sorted(tables.items(), key=lambda table: table[0] != USERS))  # a stored signature's order

    @nn.nowrap
    def shapes(self) -> dict[str, tuple[int, int]]:
        return {name: (table.rows, table.width) for name, table in self.tables().items()}

    @nn.nowrap
    def outline(self) -> Params:
        """The shapes and types of all weights."""
        return jax.eval_shape(self.init_params, jax.random.key(0))

    @nn.nowrap
    def hidden_units(self) -> int:
        """How many numbers the scorer computes for one pair on the way to its score. A guess for the user's own."""
        if self.scorer is None:
            return sum(self.layers[1:])
        return 0 if self.is_product() else 2 * self.widths()[1]

    @nn.nowrap
    def is_factorisation(self) -> bool:
        """Whether the product of a user's and an item's own factors can be the whole score."""
        is_plain = self.user_encoder is None and not (self.features or self.temperature)
        return is_plain and self.factors > 0 and (self.scorer is None or type(self.scorer) is MFScorer)

    @nn.nowrap
    def simplified(self, network: Params) -> "NeuMF":
        """A model with the same scores under these weights. After least squares alone, it needs no MLP."""
        if self.scorer is not None or not (self.layers and self.factors):
            return self
        gmf = GMFPart(self.factors, tuple(self.layers), bound_gmf=self.bound_gmf, parent=None)
        return self if np.asarray(network["output"])[self.factors :].any() else self.clone(scorer=gmf)

    @nn.nowrap
    def is_product(self) -> bool:
        """Whether the scorer is a built-in one that only multiplies factors."""
        return type(self.scorer) in (MFScorer, GMFPart)

    # First weights

    @nn.nowrap
    def init_params(self, key: Array, held: Callable[[int], Array] = jnp.arange) -> Params:
        """`held` says which of a table's rows to make."""
        keys = dict(zip(("network", USERS, ITEMS), jax.random.split(key, 3), strict=True))

        def key_of(name: str) -> Array:
            return (
                keys[name]
                if name in keys
                else jax.random.fold_in(keys[ITEMS], zlib.crc32(name.encode()) >> 1)
            )

        params: Params = {"network": self.init_scorer(key_of("network"))}
        if self.user_encoder is not None:
            history = self.example_history(jnp.arange(self.max_history))
            shape = (self.max_history, self.widths()[0])
            params[ENCODER] = modules.initial(
                self.user_encoder, "user encoder", key_of(ENCODER), shape, history
            )
        for each in self.features:
            if each.numbers:
                projection = _small_normal(key_of(each.of), jnp.arange(each.numbers), self.width_of(each.of))
                params.setdefault(FEATURES, {})[each.of] = projection
        return params | {
            name: self.init_rows(key_of(name), name, held(table.rows))
            for name, table in self.tables().items()
        }

    @nn.nowrap
    def init_rows(self, key: Array, table: str, rows: Array | None = None) -> Array:
        """Rows from N(0, 0.01). Each follows from its own number, wherever it is made."""
        count, width = self.shapes()[table]
        return _small_normal(key, jnp.arange(count) if rows is None else rows, width)

    @nn.nowrap
    def init_scorer(self, key: Array) -> Params:
        user_width, item_width = self.widths()
        return modules.initial(
            self.module(), "scorer", key, (3,), jnp.zeros(user_width), jnp.zeros((3, item_width))
        )

    @nn.nowrap
    def example_history(self, positions: Array, seeds: Array | None = None) -> History:
        """Arbitrary events, each of which follows from its seed."""
        seeds = jnp.arange(len(positions)) if seeds is None else seeds

        def numbers(ids: Array, width: int) -> Array:
            keys = mix(mix(jnp.uint32(0), seeds).reshape(-1, *[1] * (ids.ndim - 1)), ids)
            return normal(keys[..., None], jnp.arange(width).reshape(*[1] * ids.ndim, -1)) / 4

        history = History(jnp.zeros_like(positions), seeds % 2, jnp.asarray(positions))
        rows = {
            name.removesuffix(TABLE): numbers(ids, self.shapes()[name][1])
            for name, ids in self.tower("users").encoder_lookups(history).items()
        }
        return history._replace(vectors=numbers(seeds, self.widths()[0]), rows=rows)

    # From vectors to scores

    @nn.nowrap
    def score(self, network: Params, users: Array, items: Array, keys: Array | None = None) -> Array:
        """Scores `[n, m]` of `n` users' vectors with their own items `[n, m, width]` or the same `[m, width]`.

        With `keys`, one a user, the scorer runs as in training.
        """
        return self.score_with_losses(network, users, items, keys)[0]

    @nn.nowrap
    def score_with_losses(
        self, network: Params, users: Array, items: Array, keys: Array | None
    ) -> tuple[Float[Array, "users items"], Float[Array, "users"]]:
        call = partial(modules.call, self.module(), network)
        return jax.vmap(call, (0, 0, 0 if items.ndim == 3 else None))(keys, users, items)


def _small_normal(key: Array, rows: Array, width: int) -> Float[Array, "rows width"]:
    return 0.01 * normal(mix(bits_of(key), rows)[:, None], jnp.arange(width)[None])


def build(
    config: ModelConfig,
    num_users: int,
    num_items: int,
    scorer: nn.Module | None = None,
    encoder: nn.Module | None = None,
    *,
    ordered: bool = True,
) -> NeuMF:
    """The model that `config` names, with any `scorer` or `encoder` of the user's own in its place."""
    if scorer is None and config.model == "mf":
        scorer = MFScorer(config.factors, bias=config.item_bias or not config.temperature)
    factors = 0 if config.model == "mlp" and scorer is None else config.factors
    layers = () if config.model == "gmf" else config.layers
    net = NeuMF(num_users, num_items, factors, layers, config.dropout, config.bound_gmf, scorer)
    if encoder is None and config.user_encoder == "pool":
        encoder = PoolEncoder(PoolEncoder.decays if ordered else (1.0,), config.dropout)
    if encoder is None and config.user_encoder == "recurrent":
        encoder = RecurrentEncoder(config.encoder_blocks, config.dropout, config.encoder_rate)
    return net.clone(user_encoder=encoder, max_history=config.max_history, temperature=config.temperature)
