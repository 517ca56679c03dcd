"""What --novelty costs in NDCG@10 and gains in coverage, on the Online Retail log.

    python experiments/novelty.py ONLINE-RETAIL.csv --plot novelty.png

The models are trained without the last 14 days, with and without the re-ranker. The lists hold only items that are
new to each customer, and are judged on the new items that the customer bought in those days.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from support.common import Row, make_parser, new_figure, print_rows

import ncf_jax as ncf

K, DAYS = 10, 14
NOVELTIES = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1)
MODELS = {"re-ranked": True, "first stage": False}
COLUMNS = {"CustomerID": "user", "StockCode": "item", "InvoiceDate": "time"}


def read_periods(path: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The earlier purchases, and the later pairs that are new for a known customer."""
    log = pd.read_csv(path, dtype={"CustomerID": str, "StockCode": str}, parse_dates=["InvoiceDate"])
    log = log[log.CustomerID.notna() & (log.Quantity > 0)].rename(columns=COLUMNS)[list(COLUMNS.values())]
    is_later = log.time > log.time.max() - pd.Timedelta(days=DAYS)
    earlier, firsts = log[~is_later], log.sort_values("time").drop_duplicates(["user", "item"])
    return earlier, firsts[is_later[firsts.index] & firsts.user.isin(earlier.user)][["user", "item"]]


def judge(model: ncf.Recommender, later: pd.DataFrame, novelty: float) -> Row:
    bought = later.groupby("user").size()
    lists = model.recommend(bought.index, K, novelty=novelty, quiet=True).to_pandas()
    gains, hits = 1 / np.log2(np.arange(K) + 2), lists.merge(later)
    found = pd.Series(gains[hits["rank"] - 1]).groupby(hits.user).sum().reindex(bought.index, fill_value=0)
    ndcg = found / gains.cumsum()[bought.clip(upper=K) - 1]
    return {
        "Novelty": float(novelty),
        "NDCG@10": ndcg.mean(),
        "Standard error": ndcg.sem(),
        "Items listed": lists.item.nunique(),
    }


def plot(rows: list[Row], title: str, path: Path) -> None:
    figure, axes = new_figure()
    for name, line in pd.DataFrame(rows).groupby("Model", sort=False):
        axes.errorbar(
            line["Items listed"],
            line["NDCG@10"],
            line["Standard error"],
            marker="o",
            elinewidth=0.6,
            label=name,
        )
        for row in line[line.Novelty.isin([0, 0.3, 1])].to_dict("records"):
            point = row["Items listed"], row["NDCG@10"]
            axes.annotate(f"{row['Novelty']:g}", point, xytext=(5, 4), textcoords="offset points")
    axes.set(xlabel="Items in any list", ylabel="NDCG@10 on new items", ylim=(0, None), title=title)
    axes.legend(title="The numbers are --novelty", frameon=False, loc="lower left")
    figure.savefig(path)


def main() -> None:
    parser = make_parser(__doc__, ml_1m=False)
    parser.add_argument("log", type=Path, help="the invoices, with the UCI file's columns")
    parser.add_argument("--out", type=Path, default=Path("runs/novelty"))
    parser.add_argument("--plot", type=Path)
    arguments, rows = parser.parse_args(), []
    earlier, later = read_periods(arguments.log)
    for name, rerank in MODELS.items():
        model = ncf.train(earlier, arguments.out / name, horizon=f"{DAYS}d", rerank=rerank, quiet=True)
        rows += [{"Model": name} | judge(model, later, novelty) for novelty in NOVELTIES]
    print_rows(rows)
    if arguments.plot:
        plot(rows, f"{later.user.nunique():,} customers, {earlier.item.nunique():,} items", arguments.plot)


if __name__ == "__main__":
    main()
