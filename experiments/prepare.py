"""Measures the time and peak memory of `ncf prepare` on generated logs of growing size.

    python experiments/prepare.py --rows 10_000_000 100_000_000

Each log is a CSV in no order, with a text user id for every 10 rows and an item for every 100. Some pairs
repeat, so the store keeps the events too, unless --no-repeats is given.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from support.common import make_parser, ncf_command, print_rows, run_measured

ROWS_PER_BLOCK = 500_000
DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


def spelled(numbers: NDArray[np.int64], width: int, base: int = 10) -> NDArray[np.uint8]:
    return np.stack([DIGITS[numbers // base**place % base] for place in reversed(range(width))], axis=1)


def generate(path: Path, rows: int, repeats: bool) -> None:
    """Writes lines like `user-03f9a1c2e4b7,sku-0001234,4,1704153600`."""
    random = np.random.default_rng(0)
    users, items = max(rows // 10, 1), max(rows // 100, 1)
    unfinished = path.with_suffix(".unfinished")
    with unfinished.open("wb") as file:
        file.write(b"user_id,item_id,rating,timestamp\n")
        for first in range(0, rows, ROWS_PER_BLOCK):
            row = np.arange(first, min(first + ROWS_PER_BLOCK, rows))
            # One row in ten walks through the users, so that each of them occurs.
            user = np.where(row % 10 == 0, row // 10 % users, random.integers(users, size=len(row)))
            item = (items * random.random(len(row)) ** 3).astype(np.int64)
            if not repeats:
                user = row % users
                item = (user * 7919 + row // users) % items
            fields = {
                b"user-": spelled(user * 0x9E3779B97 % 16**12, 12, base=16),
                b",sku-": spelled(item, 7),
                b",": spelled(random.integers(1, 6, len(row)), 1),
                b",17": spelled(random.integers(30_000_000, size=len(row)), 8),
                b"\n": np.empty((len(row), 0), np.uint8),
            }
            columns = []
            for before, field in fields.items():
                columns += [np.broadcast_to(np.frombuffer(before, np.uint8), (len(row), len(before))), field]
            file.write(np.hstack(columns).tobytes())
    unfinished.rename(path)


def main() -> None:
    parser = make_parser(__doc__, ml_1m=False)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000_000, 100_000_000])
    parser.add_argument("--no-repeats", dest="repeats", action="store_false", help="let no pair occur twice")
    parser.add_argument("--logs", type=Path, help="a folder to keep the generated logs in, for the next time")
    parser.add_argument("--generate-only", action="store_true", help="write the logs and measure nothing")
    arguments = parser.parse_args()

    results = []
    with tempfile.TemporaryDirectory() as scratch:
        folder, store = arguments.logs or Path(scratch), Path(scratch) / "store"
        folder.mkdir(parents=True, exist_ok=True)
        for rows in arguments.rows:
            log = folder / f"{'log' if arguments.repeats else 'pairs'}-{rows}.csv"
            if not log.exists():
                generate(log, rows, arguments.repeats)
            if not arguments.generate_only:
                _, seconds, peak = run_measured(ncf_command("prepare", log, "--out", store))
                results.append(
                    {
                        "Rows": rows,
                        "CSV, GB": log.stat().st_size / 1e9,
                        "Seconds": seconds,
                        "Peak resident, GB": peak,
                    }
                )
                shutil.rmtree(store)
    if results:
        print_rows([row | {"Times the first": row["Seconds"] / results[0]["Seconds"]} for row in results])


if __name__ == "__main__":
    main()
