"""The order of each user's pairs in time."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.hashing import id_hashes, mix
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.vocabulary import Vocabulary


@dataclass(frozen=True)
class Chronology:
    """Equal times are ordered by a hash of the two ids, so the order depends on the data and a seed alone."""

    user_hashes: NDArray[np.uint64]
    item_hashes: NDArray[np.uint64]

    @classmethod
    def of(cls, users: Vocabulary, items: Vocabulary, seed: int) -> "Chronology":
        return cls(mix(id_hashes(users, seed)), id_hashes(items, seed))

    def draws(self, users: NDArray[np.integer], items: NDArray[np.integer]) -> NDArray[np.uint64]:
        """A random number for each pair of rows. Of two pairs with equal times, the higher one is the later."""
        return mix(self.user_hashes[users] ^ self.item_hashes[items])

    def order(self, pairs: Pairs, users: NDArray[np.integer]) -> NDArray[np.int64]:
        """The indices of `pairs` by user and then oldest first. Their user `n` has the row `users[n]`."""
        members = pairs.users()
        times = () if pairs.times is None else (pairs.times,)
        return np.lexsort((self.draws(users[members], pairs.items), *times, members))
