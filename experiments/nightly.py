"""Runs a chain of `ncf update` over some days of a real log, each after corrupted copies of it.

    python experiments/nightly.py FOLDER online-retail

FOLDER holds the sets under the names in SETS. The first run has the default settings. After --nights days, the chain is
compared with a new run on the days that are left, and --through goes on with the chain to the end of the log.
Everything is kept under --out, so the same command again goes on where it was stopped.
"""

import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from support.common import Row, cached, make_parser, print_rows

import ncf_jax as ncf
from ncf_jax import files


class Set(NamedTuple):
    path: str
    columns: tuple[str, str, str]  # of the user, the item and the time
    week: int = 7  # its days with rows


SETS = {
    "online-retail": Set("online-retail/log.csv.gz", ("CustomerID", "StockCode", "InvoiceDate"), 6),
    "complete-journey": Set(
        "complete-journey/transactions.parquet", ("household_id", "product_id", "transaction_timestamp")
    ),
    "deskdrop": Set("deskdrop/log.csv.gz", ("personId", "contentId", "timestamp")),
}


def read(path: Path, columns: tuple[str, str, str]) -> pd.DataFrame:
    log = pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path, dtype=str)
    log = log.rename(columns=dict(zip(columns, ("user", "item", "time"), strict=True)))
    is_seconds = str(log.time.iloc[0]).isdigit()
    return log.assign(
        time=pd.to_datetime(log.time.astype(int), unit="s") if is_seconds else pd.to_datetime(log.time)
    )


def corrupted(day: pd.DataFrame, items: np.ndarray, night: int) -> dict[str, pd.DataFrame]:
    """Renumbered items keep to the ids that the shop has, so that as many stay known."""
    random = np.random.default_rng(night)
    numbers = dict(zip(items, random.permutation(items), strict=True))
    return {
        "Items shuffled": day.assign(item=random.permutation(day.item.to_numpy())),
        "Items renumbered": day.assign(item=day.item.map(numbers).fillna(day.item).astype(day.item.dtype)),
        "Columns swapped": day.assign(user=day.item, item=day.user),
        "Year wrong": day.assign(time=day.time + pd.DateOffset(years=(-1) ** night)),
    }


def refusal(link: Path, data: Path) -> str:
    try:
        ncf.update(link, data, keep=2 if link.name == "current" else None, quiet=True)
    except ncf.GateError as error:
        return " ".join(error.reasons)
    return ""


def try_out(day: pd.DataFrame, out: Path) -> str:
    """Through a link of its own, so that a day which passes does not enter the chain."""
    day.to_csv(out / "corrupted.csv", index=False)
    (link := out / "runs/trial").unlink(missing_ok=True)
    link.symlink_to((out / "runs/current").readlink())
    reason = refusal(link, out / "corrupted.csv")
    link.unlink()
    return reason


def take_in(date: str, out: Path) -> Row:
    """A day that is refused is then forced, as its shop would."""
    started, link = time.process_time(), out / "runs/current"
    if reason := cached(out / f"{date}-refusal.json", partial(refusal, link, out / "exports")):
        ncf.update(link, out / "exports", force=True, quiet=True)
    return {"Refusal": reason, "CPU seconds": round(time.process_time() - started)}


def train(log: pd.DataFrame, run: Path) -> int:
    log.to_csv(history := run.with_suffix(".csv"), index=False)
    started = time.process_time()
    ncf.train(history, run, quiet=True)
    return round(time.process_time() - started)


def against_new_run(log: pd.DataFrame, later: pd.DataFrame, out: Path) -> Row:
    """Both on the same users, with the paired 95% interval of the ratio."""
    seconds = train(log, out / "runs/anew")
    anew, chain, *_ = ncf.compare([out / "runs/anew", out / "runs/current"], data=later, keep_seen=True)
    base = anew["ndcg@10"]
    return {
        "NDCG@10 of a new run": f"{base:.4f}",
        "Of the chain": f"{chain['ndcg@10']:.4f}",
        "Ratio": chain["ndcg@10"] / base,
        "95% interval": f"{1 + chain['low'] / base:.3f} to {1 + chain['high'] / base:.3f}",
        "CPU seconds of the new run": seconds,
    }


def main() -> None:
    parser = make_parser(__doc__, ml_1m=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("set", choices=SETS)
    parser.add_argument("--nights", type=int, default=20)
    parser.add_argument(
        "--every", type=int, default=1, metavar="N", help="catch up with N days in each update"
    )
    parser.add_argument("--until", metavar="DATE", help="leave out the rows from this date on")
    parser.add_argument("--through", action="store_true", help="also update with the last week's days")
    parser.add_argument("--out", type=Path, default=Path("runs/nightly"))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ncf.NcfWarning)
    case, nights = SETS[arguments.set], arguments.nights
    out = arguments.out / "-".join(map(str, filter(None, [arguments.set, nights, arguments.until])))
    log = read(arguments.folder / case.path, case.columns)
    log = log[log.time < arguments.until] if arguments.until else log
    dates = log.time.dt.floor("D")
    days = sorted(dates.unique())[-nights - case.week :]

    def once(name: str, compute: Callable[..., object], *values: object) -> Row:
        result: Row = cached(out / f"{name}.json", partial(compute, *values))
        return result

    for folder in ("exports", "runs"):
        (out / folder).mkdir(parents=True, exist_ok=True)
    once("first", train, log[dates < days[0]], out / "runs/first")
    if not (out / "runs/current").is_symlink():
        (out / "runs/current").symlink_to("first")
    rows, nights_run = [], days if arguments.through else days[:nights]
    for night, start in enumerate(nights_run, 1):
        day, date = log[dates == start], str(start.date())
        copies = corrupted(day, log.item[(dates < start) & log.user.notna()].unique(), night)
        refusals = {name: once(f"{date} {name}", try_out, copy, out) for name, copy in copies.items()}
        rows.append({"Date": date} | {name: "refused" if why else "PASSED" for name, why in refusals.items()})
        if not (export := out / f"exports/{date}.csv").exists():
            with files.atomic(export) as unfinished:
                day.to_csv(unfinished, index=False)
        if (
            night % arguments.every == 0
            or night in (nights, len(nights_run))
            or (out / f"{date}.json").exists()
        ):
            rows[-1] |= once(date, take_in, date, out)
        if night == nights:
            comparison = once("against", against_new_run, log[dates <= start], log[dates > start], out)
    print_rows(rows)
    updates = [row["Refusal"] for row in rows if "Refusal" in row]
    counts = {f"{name}: refused": sum(row[name] == "refused" for row in rows) for name in copies}
    print_rows([{"Days": len(rows), "Updates": len(updates), "Passed": updates.count("")} | counts])
    print_rows([comparison])


if __name__ == "__main__":
    main()
