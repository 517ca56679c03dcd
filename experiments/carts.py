"""Carts and audiences on the later part of a log, beside what counting gives.

    python experiments/carts.py LOG --cut 2011-11-25 --days 14 --out FOLDER

The default model is trained on the events before the cut. Without --cut, each user's last basket is held out, or in a
log without times a fifth of the users. Without LOG, a small log is generated.

Carts      One item of each later basket is hidden, and is ranked from 1, 3 or all of the others (HR@10).
Audiences  The share of an item's later buyers who are among the first --mails users, over items drawn by their buyers.
"""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from support.common import Row, make_parser, print_rows

import ncf_jax as ncf

SIZES = {"1 item": 1, "3 items": 3, "All the rest": np.inf}
MOST_CARTS, MOST_ITEMS = 4000, 200


def read(source: str | None, **flags: Any) -> pd.DataFrame:
    """With a number for each basket."""
    data = ncf.read(source, **flags) if source else ncf.demo(300, 150, 9000)
    events = data.events()
    log = pd.DataFrame({"user": data.users.ids(events.users()), "item": data.items.ids(events.items)})
    if events.times is not None:
        log["time"] = pd.to_datetime(events.times, unit="us")
    if not source:
        log["time"] = log["time"].dt.floor("60D")
    return log.assign(cart=log.groupby([name for name in log if name != "item"]).ngroup())


def is_later(log: pd.DataFrame, cut: str | None) -> pd.Series:
    if cut:
        return log["time"] >= cut
    if "time" in log:
        return log["time"] == log.groupby("user")["time"].transform("max")
    return log["cart"] % 5 == 0


def as_matrix(lines: pd.Series, items: pd.Series, all_lines: pd.Index, all_items: pd.Index) -> Any:
    """How often each line has each item."""
    places = all_lines.get_indexer(lines), all_items.get_indexer(items)
    return csr_array((np.ones(len(lines), np.float32), places), (len(all_lines), len(all_items)))


def counted_hits(baskets: Any, carts: Any, hidden: np.ndarray, power: float) -> float:
    """By the sum of the co-occurrences, or for a `power` of 0.5 of their cosines. Ties go to the more popular."""
    sold, hits = baskets.sum(0).astype(float), 0  # float32 would lose the term that breaks ties
    for some in np.array_split(np.arange(len(hidden)), len(hidden) // 200 + 1):
        scores = ((carts[some] / sold**power) @ baskets.T @ baskets).toarray() / sold**power + 1e-12 * sold
        scores[carts[some].nonzero()] = -np.inf
        ranks = (scores > scores[np.arange(len(some)), hidden[some], None]).sum(1)
        hits += int(np.count_nonzero((ranks < 10) & (hidden[some] >= 0)))
    return hits / len(hidden)


def carts(model: ncf.Recommender, earlier: pd.DataFrame, later: pd.DataFrame) -> list[Row]:
    """Each basket is drawn several times if there are few. A hidden item that is new to the log is a miss."""
    later = later.drop_duplicates(["cart", "item"])
    later = later[later.groupby("cart")["item"].transform("size") > 1]
    count = later["cart"].nunique()
    draws = [
        later.assign(cart=later["cart"].astype(str) + f"-{n}") for n in range(min(-(-MOST_CARTS // count), 5))
    ]
    later = pd.concat(draws, ignore_index=True).sample(frac=1, random_state=0)
    place = later.groupby("cart").cumcount()
    hidden = later[place == 0].sample(frac=1, random_state=0)[:MOST_CARTS].set_index("cart")["item"]

    items, earlier = pd.Index(earlier["item"].unique()), earlier.drop_duplicates(["cart", "item"])
    baskets = as_matrix(earlier["cart"], earlier["item"], pd.Index(earlier["cart"].unique()), items)

    def hits(lists: Any) -> float:
        found = pd.DataFrame(lists.to_dict())
        return float((found["item"] == found["user"].map(hidden)).sum() / len(hidden))

    table: dict[str, Row] = {}
    for size, most in SIZES.items():
        given = later[(place > 0) & (place <= most) & later["cart"].isin(hidden.index)]
        known = given[given["item"].isin(items)]
        counted = (
            baskets,
            as_matrix(known["cart"], known["item"], hidden.index, items),
            items.get_indexer(hidden),
        )
        figures = {
            "Co-occurrence": counted_hits(*counted, power=0),
            "Its cosine": counted_hits(*counted, power=0.5),
            "ncf_jax": hits(model.recommend(carts=given[["cart", "item"]])),
            "With the user": hits(model.recommend(carts=given[["cart", "user", "item"]], keep_seen=True)),
        }
        for method, figure in figures.items():
            table.setdefault(method, {f"HR@10, {min(count, MOST_CARTS):,} baskets": method})[size] = figure
    return list(table.values())


def audiences(model: ncf.Recommender, earlier: pd.DataFrame, later: pd.DataFrame, mails: int) -> list[Row]:
    """Counts rank by how often a user had the item, and then by their number of events."""
    users, items = pd.Index(earlier["user"].unique()), pd.Index(earlier["item"].unique())
    later = later[later["user"].isin(users) & later["item"].isin(items)].drop_duplicates(["user", "item"])
    if later.empty:
        return []
    wanted = later["item"].sample(frac=1, random_state=0).unique()[:MOST_ITEMS].tolist()
    had, bought = (
        as_matrix(log["user"], log["item"], users, items)[:, items.get_indexer(wanted)].toarray().T
        for log in (earlier, later)
    )
    activity = earlier["user"].value_counts()[users].to_numpy() / len(earlier)
    scores = np.array([model.score(users, item) for item in wanted])

    table: dict[str, Row] = {}
    for column, keep_seen in {"All buyers": True, "First-time buyers": False}.items():
        found = pd.DataFrame(model.audience(wanted, mails, keep_seen=keep_seen).to_dict())
        ours, is_allowed = np.full(had.shape, -np.inf), keep_seen | (had == 0)
        ours[pd.Index(wanted).get_indexer(found["item"]), users.get_indexer(found["user"])] = -found["rank"]
        for method, values in {"Counts": had + activity, "`model.score`": scores, "ncf_jax": ours}.items():
            best = np.argsort(-np.where(is_allowed, values, -np.inf), axis=1)[:, :mails]
            reached = np.take_along_axis(bought * is_allowed, best, 1).sum() / max(
                (bought * is_allowed).sum(), 1
            )
            table.setdefault(method, {f"{mails:,} of {len(users):,} users": method})[column] = float(reached)
    return list(table.values())


def main() -> None:
    parser = make_parser(__doc__, ml_1m=False)
    parser.add_argument("log", metavar="LOG", nargs="?")
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="for the run")
    parser.add_argument("--cut", metavar="DATE")
    parser.add_argument("--days", type=float, default=14, help="after the cut, that are judged")
    parser.add_argument("--mails", type=int, default=1000)
    for name in ("--user-col", "--time-col", "--basket-col"):
        parser.add_argument(name, metavar="COL")
    arguments = parser.parse_args()

    log = read(arguments.log, **{name: value for name, value in vars(arguments).items() if "_col" in name})
    if arguments.cut:
        log = log[log["time"] < pd.Timestamp(arguments.cut) + pd.Timedelta(days=arguments.days)]
    earlier, later = log[~(held_out := is_later(log, arguments.cut))], log[held_out]
    given = earlier.drop(columns="cart")
    if "time" in given:  # as Unix seconds, so that positions stay positions
        given["time"] = (given["time"] - pd.Timestamp(0)).dt.total_seconds()
    model = ncf.train(given, arguments.out)
    warnings.simplefilter("ignore", ncf.NcfWarning)  # of later items and users that the model lacks
    print_rows(carts(model, earlier, later))
    if rows := audiences(model, earlier, later, arguments.mails):
        print_rows(rows)


if __name__ == "__main__":
    main()
