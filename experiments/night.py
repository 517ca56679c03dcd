"""Times a whole night, from a CSV file to everyone's re-ranked top 100 in Parquet, and then the next night's.

    python experiments/night.py --scale 0.1 --als --out runs/night

Scale 1 is 10M users, 1M items and 100M generated events, and needs about 60 GB of disk. The latest hundredth of
the events is the next day's. Each stage is a process, and the same command goes on after the last finished one.
Recall is the share of the next day's events that are in the first night's lists.
"""

import sys
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from support.common import Row, cached, make_parser, ncf_command, print_rows, run_measured

import ncf_jax as ncf

K, KEPT = 100, 0.9
ROWS_PER_BLOCK, USERS_PER_BLOCK = 1_000_000, 10_000
NIGHTS = {
    "The first night": ("prepare", "train", "lists"),
    "Without the re-ranker": ("prepare", "plain-train", "plain-lists"),
    "The next night": ("update", "next-lists"),
}


def generate(out: Path, scale: float) -> None:
    """Writes the log and the next day, in order of time."""
    log = ncf.demo(*(round(scale * size) for size in (10**7, 10**6, 10**8)))
    users, items, times = log.pairs.users(), log.pairs.items, np.asarray(log.pairs.times) // 10**6
    user_ids, item_ids = (pa.array(ids.ids(np.arange(len(ids)))) for ids in (log.users, log.items))
    schema = pa.schema({"user": pa.string(), "item": pa.string(), "time": pa.int64()})
    for name, rows in zip(("log", "day"), np.split(times.argsort(), [len(times) * 99 // 100]), strict=True):
        with pa.csv.CSVWriter(out / f"{name}.csv", schema) as writer:
            for block in np.array_split(rows, len(rows) // ROWS_PER_BLOCK + 1):
                writer.write(
                    pa.table(
                        [user_ids.take(users[block]), item_ids.take(items[block]), times[block]],
                        schema=schema,
                    )
                )


def als(out: Path) -> None:
    """implicit's ALS, untuned, and a Faiss index that is searched widely enough to keep as much as ours."""
    import faiss
    from implicit.cpu.als import AlternatingLeastSquares
    from scipy.sparse import csr_matrix
    from threadpoolctl import threadpool_limits

    log = pa.csv.read_csv(out / "log.csv")
    users, items = (log[name].combine_chunks().dictionary_encode() for name in ("user", "item"))
    seen = csr_matrix((np.ones(len(log), np.float32), (users.indices.to_numpy(), items.indices.to_numpy())))
    with threadpool_limits(1, "blas"):  # it has threads of its own
        model = AlternatingLeastSquares(factors=64, regularization=10, alpha=40, iterations=7, random_state=0)
        model.fit(seen, show_progress=False)

    index = faiss.index_factory(64, f"IVF{int(seen.shape[1] ** 0.5)},Flat", faiss.METRIC_INNER_PRODUCT)
    index.train(model.item_factors)
    index.add(model.item_factors)
    sample = model.user_factors[:: max(seen.shape[0] // 256, 1)]
    exact = faiss.knn(sample, model.item_factors, K, faiss.METRIC_INNER_PRODUCT)[1]
    while (
        index.nprobe < index.nlist
        and (index.search(sample, K)[1][..., None] == exact[:, None]).any(1).mean() < KEPT
    ):
        index.nprobe += index.nprobe // 2 + 1

    schema = pa.schema({"user": pa.string(), "rank": pa.int32(), "item": pa.string(), "score": pa.float32()})
    with pa.parquet.ParquetWriter(out / "als.parquet", schema) as writer:
        for first in range(0, seen.shape[0], USERS_PER_BLOCK):
            block = slice(first, first + USERS_PER_BLOCK)
            own = seen[block]
            scores, found = index.search(model.user_factors[block], K + int(own.getnnz(1).max()))
            rows = np.broadcast_to(np.arange(len(found))[:, None], found.shape)
            is_new = (found >= 0) & (own[rows, found].toarray() == 0)
            ranks = is_new.cumsum(1)
            keep = is_new & (ranks <= K)
            ids = users.dictionary.take(first + rows[keep]), items.dictionary.take(found[keep])
            writer.write_table(pa.table([ids[0], ranks[keep], ids[1], scores[keep]], schema=schema))


def recall(lists: Path, day: Path) -> Row:
    query = """
        SELECT count(*) FILTER (rank <= 10), count(*), (SELECT count(*) FROM read_csv($day))
        FROM read_parquet($lists) JOIN read_csv($day) USING ("user", item)
    """
    [(first, listed, events)] = duckdb.execute(query, {"lists": str(lists), "day": str(day)}).fetchall()
    return {"Recall@10": f"{first / events:.4f}", f"Recall@{K}": f"{listed / events:.4f}"}


def measure(command: list[str], notes: Path) -> Row:
    print(f"Running, with its notes in {notes}: {' '.join(command)}", file=sys.stderr)
    with notes.open("w") as file:
        _, seconds, peak = run_measured(command, stderr=file)
    return {"Seconds": round(seconds), "Peak GB": peak}


def main() -> None:
    parser = make_parser(__doc__, ml_1m=False)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--out", type=Path, default=Path("runs/night"))
    parser.add_argument(
        "--als",
        action="store_true",
        help="also make the lists without the re-ranker, and with implicit's ALS and Faiss",
    )
    parser.add_argument("--only", choices=["generate", "als"], help="do that stage's work in this process")
    parser.add_argument("--until", metavar="STAGE", help="end after this stage")
    arguments = parser.parse_args()
    out = arguments.out / f"scale-{arguments.scale:g}"
    out.mkdir(parents=True, exist_ok=True)
    if arguments.only:
        return generate(out, arguments.scale) if arguments.only == "generate" else als(out)

    def command(name: str, source: str, result: str, *flags: object) -> list[str]:
        return ncf_command(name, out / source, "--out", out / result, "--overwrite", *flags)

    script, lists = [sys.executable, *sys.argv, "--only"], ("-k", K, "--approximate", KEPT)
    stages = {
        "generate": [*script, "generate"],
        "prepare": command("prepare", "log.csv", "store"),
        "train": command("train", "store", "first", "--horizon", "7d"),
        "lists": command("recommend", "first", "lists.parquet", *lists),
    }
    if arguments.als:
        stages["als"] = [*script, "als"]
        stages["plain-train"] = command("train", "store", "plain", "--split", "none", "--no-rerank")
        stages["plain-lists"] = command("recommend", "plain", "plain-lists.parquet", *lists)
    stages["update"] = ncf_command("update", out / "current", out / "day.csv")
    stages["next-lists"] = command("recommend", "current", "next-lists.parquet", *lists)
    if not (out / "current").is_symlink():
        (out / "current").symlink_to("first")
    rows = {}
    for name, stage in stages.items():
        rows[name] = cached(out / f"{name}.json", partial(measure, stage, out / f"{name}.log"))
        if name in ("lists", "plain-lists", "als"):
            judge = partial(recall, out / f"{name}.parquet", out / "day.csv")
            rows[name] |= cached(out / f"{name}-recall.json", judge)
        if name == arguments.until:
            break
    for night, names in NIGHTS.items():
        if rows.keys() >= set(names):
            seconds, peaks = ([rows[name][column] for name in names] for column in ("Seconds", "Peak GB"))
            rows[night] = {"Seconds": sum(seconds), "Peak GB": max(peaks)}
    return print_rows([{"Stage": name} | row for name, row in rows.items()])


if __name__ == "__main__":
    main()
