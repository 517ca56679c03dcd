"""Quality against batch size on ML-1M: with the rule for the rate and warm-up, and for large batches without.

    python experiments/batch_size.py ML-1M --out runs/batch-size

The figures are those of validation. The same command again goes on where it was stopped, so after
changing the code choose a new --out.
"""

from functools import partial
from pathlib import Path
from typing import Any

from support.common import Row, cached, make_parser, new_figure, print_rows

import ncf_jax as ncf

SIZES = (256, 2048, 8192, 32_768, 262_144)


def best_epoch(data: ncf.Interactions, **settings: Any) -> Row:
    model = ncf.train(data, preset="fast", catch_up=False, start="random", patience=0, **settings)
    figures = max((epoch["validation"] for epoch in model.history), key=lambda each: each["ndcg@10"])
    return {"rate": model.config["learning_rate"], "warm-up": model.config["warmup"], **figures}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/batch-size"))
    arguments = parser.parse_args()
    data = ncf.read(arguments.ml_1m)

    def result(name: str, size: int, **settings: Any) -> Row:
        compute = partial(best_epoch, data, batch_size=size, **settings)
        return dict(cached(arguments.out / f"{name}-{size}.json", compute))

    ruled = {size: result("rule", size) for size in SIZES}
    rate = ruled[8192]["rate"]
    fixed = {8192: ruled[8192]} | {size: result("fixed", size, learning_rate=rate) for size in SIZES[3:]}
    print_rows(
        [
            {"Batch": size, "Rate": f"{row['rate']:.4f}", "Warm-up": f"{row['warm-up']:.0%}"}
            | {"HR@10": row["hr@10"], f"HR@10 at rate {rate:g}": fixed.get(size, {}).get("hr@10", "")}
            for size, row in ruled.items()
        ]
    )
    figure, axes = new_figure()
    for label, rows in (("rate and warm-up by the rule", ruled), (f"rate {rate:g}, no warm-up", fixed)):
        axes.semilogx(list(rows), [row["hr@10"] for row in rows.values()], "o-", label=label, base=2)
    axes.set_xticks(SIZES, [f"{size:,}" for size in SIZES])
    axes.set(xlabel="samples in a batch", ylabel="validation HR@10, ML-1M")
    axes.legend()
    figure.savefig(arguments.out / "batch-size.png")


if __name__ == "__main__":
    main()
