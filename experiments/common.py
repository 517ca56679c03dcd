"""What the experiments share: where ML-1M is, and how a table is printed."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ncf_jax as ncf


def make_parser(description: str | None, *, needs_ml_1m: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    shared = os.getenv("NCF_SHARED")
    parser.add_argument(
        "--ml-1m",
        metavar="FOLDER",
        default=shared and str(Path(shared, "data", "ml-1m-he")),
        required=needs_ml_1m and not shared,
        help="He's split of MovieLens-1M (default: $NCF_SHARED/data/ml-1m-he)",
    )
    return parser


def print_rows(rows: Sequence[dict[str, Any]]) -> None:
    print(ncf.Frame({name: [row[name] for row in rows] for name in rows[0]}).to_text(), flush=True)
