"""Computes the vectors of all items or users from their features, exactly and a block at a time."""

import numpy as np
from jax import Array

from ncf_jax.data.features import Features
from ncf_jax.data.vocabulary import Vocabulary
from ncf_jax.models.features import feature_table
from ncf_jax.models.network import FEATURES, OWN_TABLES, NeuMF, Params
from ncf_jax.parallel.placement import Placement
from ncf_jax.shapes import Bool

IDS_AT_ONCE = 1 << 16


def encoded_table(
    net: NeuMF, params: Params, placement: Placement, features: Features, trained: Bool[np.ndarray, "ids"]
) -> Array:
    """A table with each id's whole vector. The row of an id that was not `trained` is noise, and is left out."""
    from scipy.sparse import csr_matrix

    side, count = features.of, len(features.ids)
    table = placement.zeros(count, width := net.width_of(side))
    for first in range(0, count, IDS_AT_ONCE):
        rows = np.arange(first, min(first + IDS_AT_ONCE, count))
        vectors, entries = np.zeros((len(rows), width), np.float32), features.entries.of_users(rows)
        if OWN_TABLES[side] in params:
            vectors[trained[rows]] = placement.read(params[OWN_TABLES[side]], rows[trained[rows]])
        if len(entries):
            used = np.bincount(entries.items) > 0
            columns = (np.cumsum(used) - 1)[entries.items]
            pooling = csr_matrix((entries.values, columns, entries.offsets), (len(rows), used.sum()))
            vectors += pooling @ placement.read(params[feature_table(side)], np.flatnonzero(used))
        if features.numbers.size:
            vectors += features.numbers[rows] @ np.asarray(params[FEATURES][side])
        table = placement.write(table, rows, vectors)
    return table


def regrown(table: Array, placement: Placement, old: Vocabulary, new: Vocabulary) -> Array:
    """A table with a row for each of the ids `old`, rearranged for the larger set `new`. Added rows are zero."""
    places, grown = new.rows(old), placement.zeros(len(new), *placement.row_shape(table))
    for first in range(0, len(old), IDS_AT_ONCE):
        rows = np.arange(first, min(first + IDS_AT_ONCE, len(old)))
        grown = placement.write(grown, places[rows], placement.read(table, rows))
    return grown
