"""The legend of the axis names in array annotations such as `Float[Array, "positives width"]`.

devices     the devices of this process, over which `pmap` maps
steps       the train steps of one call
positives   the interactions in a batch
negatives   the negatives of one positive
shared      the negatives that a whole batch shares
sequences   the sequences of a batch
length      the events of a sequence
users       some users, or all
items       some items, or all
pairs       (user, item) pairs
ids         the table rows that a batch asks for, with repeats
rows        the rows of a table
width       the numbers in a row or a vector
k           the entries of a ranked list
"""

from typing import Any, TypeAlias

from jaxtyping import Bool, Float, Int, UInt32

AnyArray: TypeAlias = Any  # NumPy's on the host, and JAX's on a device

# An id beyond every table. Scatters drop it, so it touches no row.
PADDING = 2**31 - 1

__all__ = ["PADDING", "AnyArray", "Bool", "Float", "Int", "UInt32"]
