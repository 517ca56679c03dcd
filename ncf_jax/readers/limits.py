"""Bounds far above real use, so that a wrong or damaged file is refused before it fills memory or disk."""

from ncf_jax.errors import DataError

LINE_BYTES = 16_000_000
ID_BYTES = 4096
ROWS = 2**31 - 1
COLUMNS = 10_000
SHEET_CELLS = 50_000_000
JSON_OBJECT_BYTES = 256_000_000
PACKING_DEPTH = 3
# A packed file may grow to the floor whatever its size, and beyond that by the ratio, up to the ceiling.
UNPACKED_FLOOR_BYTES = 256_000_000
UNPACKED_RATIO = 250
UNPACKED_CEILING_BYTES = 500_000_000_000


def check_rows(name: str, rows: int) -> None:
    if rows > ROWS:
        raise DataError(f"{name} has more than the limit of {ROWS:,} rows. Read a part of it.")


def check_columns(name: str, columns: int) -> None:
    if columns > COLUMNS:
        raise DataError(
            f"{name} has {columns:,} columns, and the limit is {COLUMNS:,}. Give each interaction a row of "
            "its own; or if each line is a user and then their items, add --layout lists."
        )


def check_unpacked(name: str, packed_bytes: int, unpacked_bytes: int) -> None:
    limit = min(max(UNPACKED_FLOOR_BYTES, UNPACKED_RATIO * packed_bytes), UNPACKED_CEILING_BYTES)
    if unpacked_bytes > limit:
        raise DataError(
            f"{name} unpacks to more than {limit:,} bytes, the limit for a file of its size. "
            "If it is what you expect, unpack it yourself and read the result."
        )
