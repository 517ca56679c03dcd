"""The user tower and the item tower: each names its tables, says which rows it needs, and turns them into vectors.

A vector is an id's own row or its encoded history, plus the pooled rows of its feature values, plus its projected
numbers. Training, batch lists, live requests and the export differ only in how they fetch the rows.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from ncf_jax.data.features import FeatureShape
from ncf_jax.errors import ConfigError
from ncf_jax.models import modules
from ncf_jax.models.encoders import History
from ncf_jax.models.layers import normalise
from ncf_jax.models.modules import Params
from ncf_jax.shapes import PADDING, AnyArray, Bool, Float, Int

# The weights are tables, whose names end alike, and groups of dense weights.
TABLE, USERS, ITEMS = "_table", "user_table", "item_table"
OWN_TABLES = {"users": USERS, "items": ITEMS}
ENCODER, FEATURES = "user_encoder", "features"
DENSE = ("network", ENCODER, FEATURES)


def feature_table(side: str) -> str:
    """The name of the table with a row for each feature value of the "users" or the "items"."""
    return f"{side.removesuffix('s')}_feature{TABLE}"


class TableSpec(NamedTuple):
    rows: int
    width: int
    of: str | None = None  # "users" or "items", where it has a row for each


class FeatureRows(NamedTuple):
    """The features of some items or users. A part that these features lack is None."""

    has_row: Bool[AnyArray, "ids"]  # whether the id's own row counts
    values: Int[AnyArray, "ids slots"]  # rows of the feature table
    weights: Float[AnyArray, "ids slots"]
    numbers: Float[AnyArray, "ids numbers"]


class Inputs(NamedTuple):
    """What a tower makes vectors of. With `histories [sequences, length]`, there is an id for each event."""

    ids: Int[AnyArray, "ids"]
    features: FeatureRows | None = None
    histories: History | None = None


@dataclass(frozen=True)
class Tower:
    """What `NeuMF.tower` gives.

    Attributes:
        side: "users" or "items".
        counts: How many there are of each of the two.
        has_table: Whether an id has a row of its own.
        factors: So many numbers of a vector are scaled to `length`, if there is one.
    """

    side: str
    counts: dict[str, int]
    width: int
    has_table: bool
    features: FeatureShape | None
    encoder: nn.Module | None
    factors: int
    length: float | None

    @property
    def table(self) -> str:
        return OWN_TABLES[self.side]

    def tables(self) -> dict[str, TableSpec]:
        tables = (
            {self.table: TableSpec(self.counts[self.side], self.width, self.side)} if self.has_table else {}
        )
        if self.features and self.features.values:
            tables[feature_table(self.side)] = TableSpec(self.features.values, self.width)
        return tables | self.encoder_tables()

    def encoder_tables(self) -> dict[str, TableSpec]:
        tables = {}
        for name, (rows, width) in modules.declared(self.encoder, "tables", {}).items():
            is_taken = name + TABLE in (USERS, ITEMS, *map(feature_table, OWN_TABLES))
            if is_taken or not name.isidentifier() or not (rows in self.counts or isinstance(rows, int)):
                raise ConfigError(
                    f"The encoder's table {name!r} needs a name of its own, and as its size "
                    '("users", width), ("items", width) or (rows, width).'
                )
            side = rows if rows in self.counts else None
            tables[name + TABLE] = TableSpec(self.counts.get(rows, rows), width, side)
        return tables

    def lookups(self, inputs: Inputs) -> dict[str, Array]:
        """The rows that `vectors` needs from each table, flat."""
        ids = {self.table: inputs.ids} if self.has_table else {}
        if inputs.histories is not None:
            ids |= jax.vmap(self.encoder_lookups)(inputs.histories._replace(vectors=None))
        if self.features and self.features.values and inputs.features:
            ids[feature_table(self.side)] = inputs.features.values
        return {name: rows.ravel() for name, rows in ids.items()}

    def encoder_lookups(self, history: History) -> dict[str, Int[Array, "length ..."]]:
        """For one sequence. Padding, and a row that its table lacks, such as a new user's, are PADDING."""
        named, ids = modules.declared(self.encoder, "lookups", lambda history: {})(history), {}
        for name, table in self.encoder_tables().items():
            rows = named.get(name.removesuffix(TABLE), table.of and getattr(history, table.of))
            if rows is None or jnp.shape(rows)[:1] != history.items.shape:
                raise ConfigError(
                    f"The encoder needs a method lookups(history) that gives the rows [length, ...] of its "
                    f"table {name.removesuffix(TABLE)!r}, in a dict by name."
                )
            is_event = jnp.expand_dims(history.items != PADDING, range(1, rows.ndim))
            ids[name] = jnp.where(is_event & (rows >= 0) & (rows < table.rows), rows, PADDING)
        return ids

    def vectors(
        self, params: Params, inputs: Inputs, keys: Array | None = None, precision: str = "float32"
    ) -> tuple[Float[Array, "ids width"], Float[Array, "sequences"] | None]:
        """The vectors before they are scaled, and the loss that an encoder sowed for each sequence.

        `params` holds the rows that `lookups` asked for in place of the tables. With `keys`, one for each
        sequence, the encoder runs as in training.
        """
        vectors, sown = (
            params[self.table] if self.has_table else jnp.zeros((len(inputs.ids), self.width)),
            None,
        )
        if inputs.histories is not None:
            encoded, sown = self._encode(
                modules.cast(params, precision), modules.cast(inputs.histories, precision), keys
            )
            encoded = jnp.where(inputs.histories.items[..., None] == PADDING, 0, encoded)
            vectors += encoded.reshape(vectors.shape).astype(jnp.float32)
        if self.features and (features := inputs.features):
            vectors = jnp.where(features.has_row[:, None], vectors, 0)
            if self.features.values:
                rows = params[feature_table(self.side)].reshape(*features.weights.shape, -1)
                # On a CPU this takes a third of the time of a product and a sum.
                vectors += jnp.einsum("is,isw->iw", features.weights, rows)
            if self.features.numbers:
                vectors += features.numbers @ params[FEATURES][self.side]
        return vectors, sown

    def scale(self, vectors: Float[AnyArray, "*ids width"]) -> Float[AnyArray, "*ids width"]:
        """The vectors as the scorer takes them."""
        if self.length is None:
            return vectors
        factors, rest = jnp.split(vectors, [self.factors], axis=-1)
        return jnp.concatenate([normalise(factors, self.length), rest], axis=-1)

    def precomputed(self) -> "Tower":
        """For serving, where the tower's own table holds each id's row with its features added already."""
        return replace(self, features=None, has_table=self.has_table or self.features is not None)

    def _encode(self, params: Params, histories: History, keys: Array | None) -> Any:
        assert self.encoder is not None
        assert histories.vectors is not None
        rows = {
            name.removesuffix(TABLE): jnp.where(
                ids[..., None] == PADDING, 0, params[name].reshape(*ids.shape, -1)
            )
            for name, ids in jax.vmap(self.encoder_lookups)(histories._replace(vectors=None)).items()
        }
        vectors = histories.vectors[..., : self.width]
        vectors = jnp.pad(vectors, [(0, 0), (0, 0), (0, self.width - vectors.shape[-1])])
        call = partial(modules.call, self.encoder, params[ENCODER])
        return jax.vmap(call)(keys, histories._replace(vectors=vectors, rows=rows))
