"""Settings of the model, its training and its evaluation."""

from dataclasses import dataclass
from typing import Literal

from ncf_jax.config.settings import Settings, setting
from ncf_jax.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Settings):
    """Model"""

    model: Literal["neumf", "gmf", "mlp", "mf"] = setting("neumf", "the scorer")
    factors: int = setting(64, "width of the GMF or MF embedding", least=1)
    layers: tuple[int, ...] = setting(
        (32, 16, 8), "MLP widths; the first is that of its two embeddings together", least=1
    )
    dropout: float = setting(
        0.5, "share dropped in training, in the MLP and the user encoder", least=0, below=1
    )
    bound_gmf: bool = setting(True, "keep GMF's output weights within 1, so that they cannot undo --l2")
    temperature: float | None = setting(
        None, "score by the cosine of the factors, divided by this", above=0, metavar="T"
    )
    item_bias: bool = setting(False, "keep the item bias of --model mf under a --temperature too")
    user_encoder: Literal["id", "pool", "recurrent"] = setting(
        "id", "what a user's vector is made from: a row of its own, or the user's history"
    )
    max_history: int = setting(
        128, "latest items of a user that a history encoder sees", least=1, below=2**16
    )
    encoder_blocks: int = setting(2, "blocks of the recurrent encoder", least=1, below=2**8)
    encoder_rate: float = setting(
        0.2, "the learning rate of an encoder's matrices, as a share of --learning-rate", above=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature and self.model == "mlp":
            raise ConfigError(
                "--temperature applies to the factors, and --model mlp has none. Leave one out."
            )
        if self.model in ("neumf", "mlp") and (len(self.layers) < 2 or self.layers[0] % 2):
            raise ConfigError(
                "--layers needs two widths or more, and the first must be even, since a user's and an item's "
                "embedding share it. For example: --layers 64 32 16 8"
            )


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Settings):
    """Training"""

    preset: Literal["auto", "fast", "paper", "best", "next"] = setting(
        "auto",
        "sets the defaults of the other flags. auto: chooses the horizon, the target and the re-ranker for the log; "
        "fast: the same model without those choices; best: slower, for somewhat better lists; "
        "next: the next item of a sequence or session; paper: He et al. 2017",
    )
    start: Literal["least-squares", "random"] = setting(
        "least-squares",
        "solve the factors before the gradient steps, where they are those of ids in a built-in model",
    )
    iterations: int | None = setting(
        None, "of least squares, each of which is then validated; by default 3 to 5", least=1
    )
    alpha: float | None = setting(
        None, "mean confidence of a pair in least squares; by default it follows the density", above=0
    )
    ridge: float | None = setting(None, "penalty of least squares; by default it follows the data", above=0)
    loss: Literal["log", "bpr", "softmax"] = setting("log", "what is minimised")
    negatives: int = setting(4, "unseen items drawn for each positive", least=0)
    shared_negatives: int = setting(0, "further negatives that a whole batch shares", least=0)
    group_size: int = setting(
        1, "positives of one user that are scored against the shared negatives together", least=1, below=2**16
    )
    popularity_power: float = setting(
        0.75, "draw negatives by their count in train to this power; 0 is uniform", least=0, below=4
    )
    value_weights: Literal["none", "log", "linear"] = setting(
        "none", "weigh each positive by its value, such as a play count, or by log(1 + value)"
    )
    recency: float = setting(
        0.0,
        "weigh each positive by 1 / (1 + age / N), age being how many the user had after it; 0 is off",
        least=0,
        alone=5.0,
    )
    id_dropout: float = setting(
        0.1, "with features, how often an id's own row is left out in training", least=0, below=1
    )
    feature_slots: int = setting(
        16, "most feature values of one id in a step; a longer list is sampled", least=1, below=2**15
    )
    l2: float = setting(0.0035, "penalty on the squares of the rows in use", least=0)
    embedding_dropout: float = setting(
        0.0, "share of the numbers in the gathered rows that is dropped", least=0, below=1
    )
    optimizer: Literal["adam", "adamw", "adagrad", "rowwise-adagrad", "rmsprop", "momentum", "sgd"] = setting(
        "adam", "rowwise-adagrad keeps one number for each row of the tables, and Adam for the network"
    )
    weight_decay: float = setting(0.0001, "of --optimizer adamw", least=0)
    beta2: float = setting(0.999, "decay of the second moment, wherever Adam is used", least=0, below=1)
    learning_rate: float = setting(0.007, "peak rate; unless given, it follows the batch size", above=0)
    schedule: Literal["constant", "cosine"] = setting("cosine", "course of the rate after the warm-up")
    warmup: float = setting(0.0, "share of the steps over which the rate rises", least=0, below=1)
    batch_size: int = setting(
        8192,
        "positives and their own negatives in a step, over all devices; without --learning-rate it follows the data",
        least=1,
    )
    epochs: int = setting(16, "most passes of gradient steps over the training set", least=0)
    epoch_size: int | None = setting(None, "most pairs in an epoch; more are sampled anew for each", least=1)
    patience: int = setting(
        5,
        "stop after this many epochs with no gain on validation; 0, as under a cosine schedule unless given: never",
        least=0,
    )
    refit: Literal["none", "validation", "all"] = setting(
        "none",
        "then train anew for the chosen epochs, on validation too, or on all rows",
        alone="validation",
    )
    catch_up: bool = setting(
        False, "end by learning the held-out events too, for all but evaluation; on unless the split is yours"
    )
    rerank: bool = setting(
        False, "re-rank by the model's score and by counts; on under auto, and with --horizon or --target"
    )
    seed: int = setting(
        0, "of the first weights, the shuffle, the negatives and dropout", least=0, below=2**32
    )
    tables: Literal["auto", "dense", "sparse", "sharded"] = setting(
        "auto", "dense updates every row each step, the others only those in the batch"
    )
    precision: Literal["float32", "bfloat16"] = setting(
        "float32", "of the network's arithmetic in training; tables and optimizer state stay float32"
    )
    exchange_precision: Literal["float32", "bfloat16"] = setting(
        "float32", "of the rows and gradients that sharded tables send between devices"
    )
    init_from: str | None = setting(
        None, "start from this run's weights and settings, keeping its rows by id", metavar="RUN"
    )
    append: bool = setting(False, "with --init-from: DATA holds only the new rows, which join that run's")
    replay: float = setting(
        4.0, "with --append: old pairs drawn in each epoch for each new one", above=0, below=2**31
    )
    hold_out: float = setting(
        0.0, "with --append: leave out this latest share of the new rows, for the gate", least=0, below=1
    )
    pretrained_gmf: str | None = setting(
        None, "start a NeuMF from this GMF run and an MLP run", metavar="RUN"
    )
    pretrained_mlp: str | None = setting(None, "that MLP run", metavar="RUN")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.negatives and not self.shared_negatives:
            raise ConfigError("Training needs negatives: set --negatives or --shared-negatives to 1 or more.")
        if bool(self.pretrained_gmf) != bool(self.pretrained_mlp) or (self.pretrained_gmf and self.init_from):
            raise ConfigError("Give --pretrained-gmf and --pretrained-mlp together, and without --init-from.")
        if self.append and not self.init_from:
            raise ConfigError("--append needs --init-from RUN, the run whose data the new rows join.")
        if self.batch_size <= self.negatives:
            raise ConfigError(
                f"--batch-size {self.batch_size} cannot hold one positive and its {self.negatives} negatives. "
                f"Make it at least {self.negatives + 1}."
            )

    @property
    def refit_parts(self) -> tuple[str, ...]:
        """The parts of the split that the final model is trained on."""
        return ("train", "validation", "test")[: 1 + ("none", "validation", "all").index(self.refit)]

    @property
    def weighted(self) -> bool:
        return bool(self.recency) or self.value_weights != "none"


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig(Settings):
    """Evaluation"""

    k: int = setting(10, "length of the lists that are evaluated", least=1)
    candidates: Literal["auto", "all", "given"] | int = setting(
        "auto",
        "rank against the whole catalogue, the split's given negatives, or N sampled ones",
        least=1,
    )
    items: Literal["all", "cold", "warm"] = setting(
        "all", "rank only the items without earlier interactions (cold), or only the others"
    )
