"""The feature encoder: a vector is its id's row, plus the pooled rows of its values, plus its projected numbers."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ncf_jax.shapes import AnyArray, Bool, Float, Int


class FeatureRows(NamedTuple):
    """The features of the items or the users of a batch. A part that these features lack is None."""

    has_row: Bool[AnyArray, "ids"]  # whether the id's own row counts
    values: Int[AnyArray, "ids slots"]  # rows of the feature table
    weights: Float[AnyArray, "ids slots"]
    numbers: Float[AnyArray, "ids numbers"]


def feature_table(side: str) -> str:
    """The name of the table with a row for each value of the "users" or the "items"."""
    return f"{side.removesuffix('s')}_feature_table"


def encoded(
    own: Float[Array, "ids width"],
    features: FeatureRows,
    rows: Float[Array, "ids*slots width"] | None,
    projection: Float[Array, "numbers width"] | None,
) -> Float[Array, "ids width"]:
    """`own` is what each id has without features, and `rows` are those that `features.values` names."""
    own = jnp.where(features.has_row[:, None], own, 0)
    if rows is not None:
        # On a CPU this takes a third of the time of a product and a sum.
        own += jnp.einsum("is,isw->iw", features.weights, rows.reshape(*features.weights.shape, -1))
    return own if projection is None else own + features.numbers @ projection
