"""Random numbers that belong to ids and not to rows, so that they survive new data.

Changing anything here changes which pairs every split holds out.
"""

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.pairs import starts_of_runs
from ncf_jax.data.vocabulary import Vocabulary

IDS_PER_BLOCK = 1 << 16


def mix(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The output function of SplitMix64: a bijection in which every bit depends on every bit."""
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ keys >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ keys >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ keys >> np.uint64(31)


def id_hashes(vocabulary: Vocabulary, seed: int) -> NDArray[np.uint64]:
    """A hash of each id's text. Ids of one length lie together, and are taken eight bytes at a time."""
    hashes = np.empty(len(vocabulary), np.uint64)
    lengths = np.diff(vocabulary.offsets)
    starts = starts_of_runs(lengths)
    starts[::IDS_PER_BLOCK] = True
    firsts = np.flatnonzero(starts).tolist()
    for first, stop in zip(firsts, [*firsts[1:], len(vocabulary)], strict=True):
        length = int(lengths[first])
        text = vocabulary.text[vocabulary.offsets[first] : vocabulary.offsets[stop]]
        words = np.pad(text.reshape(stop - first, length), [(0, 0), (0, -length % 8)]).view("<u8")
        state = mix(np.full(stop - first, seed, np.uint64))
        for word in words.T:
            state = mix(state ^ word)
        hashes[first:stop] = state
    return hashes
