"""Draws batches on the devices: shuffled positives, and negatives that the user has certainly not seen."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ncf_jax.models.randomness import below, mix, shuffle
from ncf_jax.parallel.devices import AXIS
from ncf_jax.parallel.tables import PADDING
from ncf_jax.training.batch import Batch
from ncf_jax.training.plan import Plan

TICKETS = 2**30  # at most


class Tickets(NamedTuple):
    starts: Any  # [items + 1]
    signposts: Any  # the holders of evenly spaced tickets from 0 to TICKETS, which shorten the search for one


class Window(NamedTuple):
    """Whole users with their histories, in device memory, padded to a shape that all windows share.

    Negatives are drawn as tickets. Each item holds one, or with `tickets` the range `starts[i : i + 2]`.
    """

    users: Any  # [members] each member's row in the user table
    offsets: Any  # [members + 1] where each member's pairs start; the last is the number of pairs
    members: Any  # [pairs] whose each pair is
    items: Any  # [pairs] rising within a member
    weights: Any  # [pairs]
    tickets: Tickets | None
    free_tickets: Any  # [pairs] how many tickets before this item's belong to items that the member lacks


@dataclass(frozen=True)
class Sampler:
    num_items: int
    negatives: int
    shared: int

    def draw(self, plan: Plan, window: Window, seed: Array, first_step: Array, steps: int) -> Batch:
        """This device's part of `steps` batches of one window, stacked. Those beyond its end are padding."""
        visit, first = jnp.divmod(first_step, plan.steps_per_window)
        key = mix(mix(jnp.uint32(0), seed), visit)

        per_device = -(-plan.positives // lax.axis_size(AXIS))
        step = first + jnp.arange(steps)[:, None]
        seat = lax.axis_index(AXIS) * per_device + jnp.arange(per_device)[None]
        seated = (seat < plan.positives) & (step < plan.steps_per_window)
        # The window's spare seats are shuffled along with its pairs, so that no batch is much the smallest.
        seats = plan.steps_per_window * plan.positives
        pair = shuffle(jnp.where(seated, step * plan.positives + seat, 0), seats, mix(key, 0))
        real = seated & (pair < window.offsets[-1])
        pair = jnp.where(real, pair, 0)

        member = _at(window.members, pair)
        negatives = self.unseen(window, member, mix(key, 1), pair)
        items = jnp.concatenate([_at(window.items, pair)[..., None], negatives], axis=-1)
        shared = self._anything(window, mix(key, 2), step) if self.shared else None
        return Batch(
            users=jnp.where(real, _at(window.users, member), PADDING),
            items=jnp.where(real[..., None], items, PADDING),
            weights=jnp.where(real, 1.0 if window.weights is None else _at(window.weights, pair), 0.0),
            shared=shared,
            log_q=self.log_q(window, items),
            shared_log_q=self.log_q(window, shared),
        )

    def unseen(self, window: Window, member: Array, key: Array, pair: Array) -> Array:
        """Picks `r` below the number of tickets that the user's items do not hold, and finds the r-th such."""
        start, stop = (_at(window.offsets, member + end)[..., None] for end in (0, 1))

        def free_before(position: Array) -> Array:
            if window.tickets is None:
                return _at(window.items, position) - (position - start)
            return _at(window.free_tickets, position)

        def held_before(position: Array) -> Array:
            if window.tickets is None:
                return position - start
            reached = _at(window.tickets.starts, _at(window.items, position - 1) + 1)
            return jnp.where(position > start, reached - free_before(position - 1), 0)

        free = self._ticket_count(window) - held_before(stop)
        rank = below(free, mix(key, jnp.arange(self.negatives))[None, None], pair[..., None])
        passed = _bisect(lambda position: free_before(position) <= rank, start + jnp.zeros_like(rank), stop)
        return jnp.where(free > 0, self._holder(window, rank + held_before(passed)), PADDING)

    def _anything(self, window: Window, key: Array, step: Array) -> Array:
        tickets = below(self._ticket_count(window), mix(key, step), jnp.arange(self.shared)[None])
        return self._holder(window, tickets)

    def _ticket_count(self, window: Window) -> Array:
        return jnp.int32(self.num_items) if window.tickets is None else window.tickets.starts[-1]

    def _holder(self, window: Window, ticket: Array) -> Array:
        if (tickets := window.tickets) is None:
            return ticket
        post = lax.div(ticket, TICKETS // (len(tickets.signposts) - 1))
        start, stop = (_at(tickets.signposts, post + end) for end in (0, 1))
        return _bisect(lambda item: _at(tickets.starts, item + 1) <= ticket, start, stop)

    def log_q(self, window: Window, items: Array | None) -> Array | None:
        if window.tickets is None or items is None:
            return None
        items = jnp.minimum(items, self.num_items - 1)  # for padding
        starts = window.tickets.starts
        held = _at(starts, items + 1) - _at(starts, items)
        return jnp.log(held.astype(jnp.float32) / starts[-1].astype(jnp.float32) * self.num_items)


def _at(array: Array, index: Array) -> Array:
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def _bisect(holds: Callable[[Array], Array], start: Array, stop: Array) -> Array:
    """The first position in `[start, stop]` from which on `holds` is false."""
    depth = 32 - lax.clz(jnp.max(stop - start, initial=0))

    def narrow(level: Array, position: Array) -> Array:
        further = position + (1 << (depth - 1 - level))
        # Probing no further than the range's end spares short histories the cache misses of long ones.
        return jnp.where((further <= stop) & holds(jnp.minimum(further, stop) - 1), further, position)

    return lax.fori_loop(0, depth, narrow, start)
