"""Draws batches on the devices: shuffled positives, and negatives that the user has certainly not seen.

Negatives are drawn by inverse transform sampling in whole numbers. Each item has a mass, which is 1 or follows its
popularity. The sampler picks a number below the mass of the items that the user lacks, and finds the item at it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ncf_jax.models.randomness import below, mix, shuffle, shuffle_each
from ncf_jax.parallel.devices import AXIS
from ncf_jax.parallel.tables import PADDING
from ncf_jax.shapes import AnyArray, Bool, Float, Int
from ncf_jax.training import feature_slots
from ncf_jax.training.batch import Batch, Sequences, all_items
from ncf_jax.training.batching import Batching
from ncf_jax.training.feature_slots import FeatureArrays

TOTAL_MASS = 2**30  # at most


class Distribution(NamedTuple):
    """Of the negatives over the items."""

    cdf: Int[AnyArray, "items+1"]  # the mass of the items before each
    guide: Int[AnyArray, "_"]  # the items at evenly spaced masses up to TOTAL_MASS, which shorten the search


class Window(NamedTuple):
    """Whole users with their histories, in device memory, padded to a shape that all windows share."""

    users: Int[AnyArray, "users"]  # each member's row in the user table
    offsets: Int[AnyArray, "users+1"]  # where each member's pairs start; the last is the number of pairs
    members: Int[AnyArray, "pairs"]  # whose each pair is
    items: Int[AnyArray, "pairs"]  # rising within a member
    weights: Float[AnyArray, "pairs"] | None
    distribution: Distribution | None  # None is uniform
    unseen_mass: Int[AnyArray, "pairs"] | None  # of the items before this one that the member lacks
    order: Int[AnyArray, "pairs"] | None = None  # the pairs by member and oldest first, for sequences
    features: dict[str, FeatureArrays] | None = None  # of all ids, and the same in every window
    whole: "Window | None" = None  # where this one holds a sample: the same members with all their pairs


@dataclass(frozen=True)
class Sampler:
    """The two lengths bound the bisections, whose depth must be known when they are compiled."""

    num_items: int
    negatives: int
    shared: int
    longest_history: int
    longest_guide_gap: int
    feature_slots: Mapping[str, int] = field(default_factory=dict)
    id_dropout: float = 0.0
    microbatches: int = 1

    def draw(self, batching: Batching, steps: int, window: Window, seed: Array, first_step: Array) -> Batch:
        """This device's microbatches for `steps` steps, stacked. Those beyond the end of the window are padding.

        Drawing for a whole call at once turns thousands of tiny operations into a few long ones.
        """
        window_index, first = jnp.divmod(first_step, batching.steps_per_window)
        key = mix(mix(jnp.uint32(0), seed), window_index)
        step, microbatch = jnp.divmod(jnp.arange(steps * self.microbatches)[:, None], self.microbatches)
        step += first

        # A batch consists of units: single pairs, groups of one user's pairs, or sequences.
        length, units = batching.unit, batching.positives // batching.unit
        size = -(-units // (lax.axis_size(AXIS) * self.microbatches))
        position = (lax.axis_index(AXIS) * self.microbatches + microbatch) * size + jnp.arange(size)[None]
        in_batch = (step < batching.steps_per_window) & (position < units)
        # The window's padding is shuffled along with its pairs, so that no batch is much the smallest.
        unit = shuffle(
            jnp.where(in_batch, step * units + position, 0), batching.capacity // length, mix(key, 0)
        )
        pair, sequences = unit, None
        real = counts = in_batch & (unit < window.offsets[-1])
        if batching.length:
            pair, real, counts, sequences = _sequences(window, batching, unit, in_batch, mix(key, 3))
        elif batching.group > 1:
            pair, real = _groups(window, batching.group, unit, in_batch, mix(key, 3))
            counts = real
        pair = jnp.where(real, pair, 0)

        member = _at(window.members, pair)
        negatives = self.unseen(window.whole or window, member, mix(key, 1), pair)
        items = jnp.concatenate([_at(window.items, pair)[..., None], negatives], axis=-1)
        shared = self._any(window, mix(key, 2), step) if self.shared else None
        weights = jnp.where(real, 1.0 if window.weights is None else _at(window.weights, pair), 0.0)
        batch = Batch(
            users=jnp.where(real, _at(window.users, member), PADDING),
            items=jnp.where(real[..., None], items, PADDING),
            weights=weights * counts,
            shared=shared,
            log_q=self.log_q(window, items),
            shared_log_q=self.log_q(window, shared),
            sequences=sequences,
        )
        if not window.features:
            return batch
        drawn = {}
        for side, arrays in window.features.items():
            ids = batch.users if side == "users" else jax.vmap(all_items)(batch)
            keys = mix(mix(key, 4 + (side == "users")), step)
            dropout = 0.0 if side == "users" and sequences else self.id_dropout  # a history is no row
            drawn[side] = feature_slots.draw(arrays, ids, keys, self.feature_slots[side], dropout)
        return batch._replace(features=drawn)

    def unseen(
        self, window: Window, member: Int[Array, "steps positives"], key: Array, pair: Array
    ) -> Int[Array, "steps positives negatives"]:
        """Draws from the items that each member lacks, exactly and without rejection."""
        start, stop = (_at(window.offsets, member + end)[..., None] for end in (0, 1))

        def unseen_before(position: Array) -> Array:
            if window.unseen_mass is None:
                return _at(window.items, position) - (position - start)
            return _at(window.unseen_mass, position)

        def seen_before(position: Array) -> Array:
            if window.distribution is None:
                return position - start
            reached = _at(window.distribution.cdf, _at(window.items, position - 1) + 1)
            return jnp.where(position > start, reached - unseen_before(position - 1), 0)

        unseen = self._total_mass(window) - seen_before(stop)
        mass = below(unseen, mix(key, jnp.arange(self.negatives))[None, None], pair[..., None])
        first = start + jnp.zeros_like(mass)
        passed = _bisect(lambda position: unseen_before(position) <= mass, first, stop, self.longest_history)
        return jnp.where(unseen > 0, self.item_at(window.distribution, mass + seen_before(passed)), PADDING)

    def item_at(self, distribution: Distribution | None, mass: Array) -> Array:
        """The inverse of the CDF."""
        if distribution is None:
            return mass
        cdf, guide = distribution
        entry = lax.div(mass, TOTAL_MASS // (len(guide) - 1))
        start, stop = (_at(guide, entry + end) for end in (0, 1))
        return _bisect(lambda item: _at(cdf, item + 1) <= mass, start, stop, self.longest_guide_gap)

    def log_q(self, window: Window, items: Array | None) -> Array | None:
        if window.distribution is None or items is None:
            return None
        items, cdf = jnp.minimum(items, self.num_items - 1), window.distribution.cdf  # for padding
        mass = jnp.maximum(_at(cdf, items + 1) - _at(cdf, items), 1)  # padding may meet an item without any
        return jnp.log(mass.astype(jnp.float32) / cdf[-1].astype(jnp.float32) * self.num_items)

    def _any(self, window: Window, key: Array, step: Array) -> Int[Array, "steps shared"]:
        mass = below(self._total_mass(window), mix(key, step), jnp.arange(self.shared)[None])
        return self.item_at(window.distribution, mass)

    def _total_mass(self, window: Window) -> Array:
        return jnp.asarray(self.num_items if window.distribution is None else window.distribution.cdf[-1])


def _groups(
    window: Window, size: int, units: Int[Array, "steps groups"], in_batch: Array, key: Array
) -> tuple[Int[Array, "steps positives"], Bool[Array, "steps positives"]]:
    """The pair of each positive, and whether it is no padding. Each epoch deals a user's pairs to their groups anew."""
    counts = jnp.diff(window.offsets)
    groups = -(-counts // size)
    ends = jnp.cumsum(groups)
    members = _bisect(lambda member: _at(ends, member) <= units, 0 * units, 0 * units + len(ends), len(ends))
    count, group_count, end = (_at(each, members)[..., None] for each in (counts, groups, ends))
    places = units[..., None] - (end - group_count) + group_count * jnp.arange(size)[None, None]
    real = (in_batch & (units < ends[-1]))[..., None] & (places < count)
    places = shuffle_each(jnp.where(real, places, 0), jnp.maximum(count, 1), mix(key, members)[..., None])
    return (_at(window.offsets, members)[..., None] + places).reshape(len(units), -1), real.reshape(
        len(units), -1
    )


def _sequences(
    window: Window, batching: Batching, units: Int[Array, "steps sequences"], in_batch: Array, key: Array
) -> tuple[
    Int[Array, "steps positives"], Bool[Array, "steps positives"], Bool[Array, "steps positives"], Sequences
]:
    """The pair of each positive, whether it is no padding, whether it has a history, and the events before them.

    The histories lie end to end, oldest first, and are cut into sequences at other places in each epoch.
    """
    length, capacity = batching.length, batching.capacity
    start = units * length + below(jnp.int32(capacity), mix(key, 0), jnp.int32(0))
    events = (start[..., None] + jnp.arange(length + 1)[None, None]) % capacity
    real = in_batch[..., None] & (events < window.offsets[-1])
    members = _at(window.members, jnp.where(real, events, 0))
    first, stop = (_at(window.offsets, members + end) for end in (0, 1))
    age = jnp.where(real, events - first, 0)
    if window.order is None:  # histories without times are sets, in a new order each epoch
        pairs = first + shuffle_each(age, jnp.maximum(stop - first, 1), mix(mix(key, 1), members))
    else:
        pairs = _at(window.order, events)
    before = Sequences(
        first=jnp.where(real, _at(window.items, pairs), PADDING)[..., 0],
        users=jnp.where(real, _at(window.users, members), PADDING)[..., :-1],
        positions=jnp.minimum(age, jnp.arange(length + 1)[None, None])[..., :-1],
    )
    pairs, real, has_history = (each[..., 1:].reshape(len(units), -1) for each in (pairs, real, age > 0))
    return pairs, real, has_history, before


def _at(array: AnyArray, index: Array) -> Array:
    return jnp.asarray(array).at[index].get(mode="clip", wrap_negative_indices=False)


def _bisect(holds: Callable[[Array], Array], start: Array, stop: Array, longest: int) -> Array:
    """The first position in `[start, stop]`, a range of at most `longest`, from which on `holds` is false."""
    depth = longest.bit_length()

    def narrow(level: Array, position: Array) -> Array:
        further = position + (1 << (depth - 1 - level))
        # Probing no further than the range's end spares short histories the cache misses of long ones.
        return jnp.where((further <= stop) & holds(jnp.minimum(further, stop) - 1), further, position)

    return lax.fori_loop(0, depth, narrow, start)
