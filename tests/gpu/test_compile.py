"""The real programs, compiled for H100s. This shows what they hold, send and wait for, and never their speed."""

import re
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest

import jax
import numpy as np
import pytest

from ncf_jax.config.derived import resolve
from ncf_jax.config.presets import Size
from ncf_jax.data.features import FeatureShape
from ncf_jax.data.pairs import Pairs
from ncf_jax.models import network, towers
from ncf_jax.models.encoders import History
from ncf_jax.models.losses import LOSSES
from ncf_jax.parallel import traffic
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.placement import Placement
from ncf_jax.parallel.sharded import KINDS, ShardedTables
from ncf_jax.ranking import fold_in
from ncf_jax.ranking.towers import TowerProgram
from ncf_jax.runs.memory import Estimate
from ncf_jax.training import optimizers, solver, windows
from ncf_jax.training.batching import Batching
from ncf_jax.training.feature_slots import FeatureArrays
from ncf_jax.training.least_squares import ROWS_AT_ONCE, Fixed, Problem
from ncf_jax.training.loop import TrainStep
from ncf_jax.training.objective import Objective
from ncf_jax.training.sampler import Sampler
from ncf_jax.training.segments import LENGTHS, LONG_SEGMENT, Chunk
from ncf_jax.training.state import TrainState, first_params

pytestmark = pytest.mark.gpu_compile

NVIDIA = {"factors": 64, "layers": (256, 256, 128, 64), "batch_size": 2**20, "popularity_power": 0}
SLOTS = 8
SIZES = {
    "nvidia": (138_493, 26_744, 20 * 10**6),
    "10M": (10**7, 10**6, 10**8),
    "30M": (3 * 10**7, 3 * 10**6, 3 * 10**8),
}


@dataclass
class Case:
    size: str
    devices: int
    tables: str
    settings: dict = field(default_factory=dict)
    features: tuple = ()

    def __str__(self):
        settings = [f"{value}" for name, value in self.settings.items() if isinstance(value, str)]
        return "-".join(
            [self.size, str(self.devices), self.tables, *settings, *["features"] * bool(self.features)]
        )

    def made(self, h100):
        config = resolve({"start": "random"} | self.settings, size=Size(*SIZES[self.size]))
        users, items, _ = SIZES[self.size]
        kind = (
            ShardedTables(config.train.exchange_precision) if self.tables == "sharded" else KINDS[self.tables]
        )
        return (
            config,
            network.build(config.model, users, items).clone(features=self.features),
            Placement(h100(self.devices), kind),
        )

    def state(self, config, net, placement):
        """Its shapes, which virtual CPU devices can give."""
        optimizer, on_cpu = (
            optimizers.named(config.train, 1000),
            Placement(Devices.take(self.devices), placement.tables),
        )
        state = jax.eval_shape(lambda: TrainState.of(first_params(on_cpu, net, 0), on_cpu, net, optimizer, 0))
        return state.replace(placement=placement)

    def window(self, config, capacity):
        """The shapes of a real window, at this case's size."""
        users, items, _ = SIZES[self.size]
        train = Pairs(np.array([0, 1]), np.zeros(1, np.int32), np.zeros(1, np.int64))
        law = windows.distribution_of(train, items, config.train.popularity_power)
        small = windows.host_window(train, np.zeros(1, int), config.train, law, 2, 7)
        small = small._replace(order=small.items if config.model.user_encoder == "recurrent" else None)
        lengths = {2: users, 3: users + 1, 7: capacity}
        window = jax.tree.map(lambda each: shape(lengths.get(len(each), len(each)), each.dtype), small)
        for each in self.features:
            entries = (shape(items * each.longest, kind) for kind in (np.int32, np.float32))
            numbers = shape((items, each.numbers), np.float32)
            arrays = FeatureArrays(shape(items, bool), shape(items + 1, np.int32), *entries, numbers)
            window = window._replace(features={"items": arrays})
        return window


TRAINING = [
    Case("nvidia", 1, "dense", NVIDIA),
    Case("nvidia", 8, "dense", NVIDIA | {"precision": "bfloat16"}),
    Case("nvidia", 8, "sharded", NVIDIA | {"exchange_precision": "bfloat16"}),
    Case("nvidia", 1, "dense", {"preset": "paper"}),
    Case("10M", 1, "sparse", {"batch_size": 65536, "precision": "bfloat16", "optimizer": "adam"}),
    Case("10M", 8, "sparse", {"preset": "paper", "batch_size": 65536}),
    Case("10M", 8, "sharded", {"preset": "best", "batch_size": 2**17}),
    Case("nvidia", 1, "dense", {"preset": "next", "batch_size": 2**16}),
    Case("10M", 8, "sharded", {"preset": "next", "batch_size": 2**19, "precision": "bfloat16"}),
    Case("nvidia", 8, "sparse", {"user_encoder": "pool", "batch_size": 2**19}),
    Case("10M", 8, "sharded", {"batch_size": 2**16}, (FeatureShape("items", 10**6, 32, SLOTS),)),
    Case("30M", 1, "sparse", {"batch_size": 65536}),
    Case("30M", 8, "sharded", {"batch_size": 2**19, "precision": "bfloat16"}),
]


def shape(size, dtype):
    return jax.ShapeDtypeStruct(size if isinstance(size, tuple) else (size,), dtype)


def host_waits(program):
    """The host waits for the device at a branch, and at each turn of a loop whose length is not known."""
    lines = program.as_text().splitlines()
    return sum(
        bool(re.search(r" (while|conditional)\(", line)) and "known_trip_count" not in line for line in lines
    )


def bytes_held(program):
    memory = program.memory_analysis()
    return (
        memory.argument_size_in_bytes
        + memory.temp_size_in_bytes
        + memory.output_size_in_bytes
        - memory.alias_size_in_bytes
    )


def documented_bytes(case, config, net, positives):
    """What docs/scaling.md says that each device sends in a step, less the spare room in buckets."""
    items = positives * (1 + config.train.negatives) + case.devices * config.train.shared_negatives
    ids = {name: items if name == "item_table" else positives for name in net.tables()}
    ids["item_feature_table"] = items * SLOTS
    rows = {
        "dense": lambda count, _: count,
        "sparse": min,
        "sharded": lambda count, ids: min(ids / case.devices, count),
    }[case.tables]
    sizes = [rows(count, ids[name]) * width for name, (count, width) in net.shapes().items()]
    dense = sum(leaf.size for leaf in jax.tree.leaves([net.outline().get(name) for name in towers.DENSE]))
    itemsize = jax.numpy.dtype(config.train.exchange_precision).itemsize
    gathered_ids = sum(ids[name] for name in net.shapes()) if case.tables == "sparse" else 0
    return (case.devices - 1) / case.devices * (2 * (itemsize * sum(sizes) + 4 * dense) + 4 * gathered_ids)


def compiled(case, config, net, placement):
    """The batching, the steps of a call, its state and window, and its programs: the call, the draw and any router."""
    train, state = config.train, case.state(config, net, placement)
    length = 0 if net.user_encoder is None else net.max_history
    batching = Batching.of(np.full(1000, SIZES[case.size][2] // 1000), train, length=length)
    steps, window = batching.steps_per_call(net, train, placement), case.window(config, batching.capacity)
    sampler = Sampler(
        net.num_items, train.negatives, train.shared_negatives, 10_000, 10, {"items": SLOTS}, 0.5
    )
    draw = placement.devices.pmap(partial(sampler.draw, batching, steps), (None, 0, None), 0)
    arguments = window, shape(case.devices, np.uint32), state.step
    batches = jax.eval_shape(draw, *arguments)
    objective = Objective(
        net, LOSSES[train.loss], train.l2, train.precision, train.embedding_dropout, batching.group
    )
    step = TrainStep(objective, jax.lax.pmean)
    lowered = [step.lower(state, batches, steps), draw.lower(*arguments)]
    lowered += [step.router(state).lower(batches)] if case.tables == "sharded" else []
    return batching, steps, state, window, [each.compile() for each in lowered]


@pytest.mark.parametrize("case", TRAINING, ids=str)
def test_a_training_call(h100, case):
    config, net, placement = case.made(h100)
    batching, steps, state, window, programs = compiled(case, config, net, placement)
    train, (call, drawing, *_) = config.train, programs

    assert sum(map(host_waits, programs)) == 0

    share = case.devices if case.tables == "sharded" else 1
    tables = sum(4 * rows * width for rows, width in net.shapes().values()) / share
    memory = call.memory_analysis()
    copies = 1 if train.optimizer == "rowwise-adagrad" else 3  # the weights, and Adam's two moments
    assert memory.alias_size_in_bytes >= copies * tables
    if (
        case.size != "nvidia" and net.user_encoder is None
    ):  # only then are the tables much larger than a batch
        assert memory.temp_size_in_bytes < tables / 2, "a table is copied"

    data = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(window))
    needed = max(bytes_held(call) + data, memory.alias_size_in_bytes + bytes_held(drawing))
    estimate = Estimate.of(net, state.optimizer, train, batching, placement, np.inf).with_data(data)
    assert needed <= estimate.total < 2 * needed + 2e8

    exchanges = traffic.collectives(call.as_text(), steps)
    sent = traffic.bytes_sent(exchanges, case.devices)
    spare = 0.2 if case.tables == "sharded" else 0.03
    documented = documented_bytes(case, config, net, batching.positives)
    assert 0.97 * documented <= sent <= (1 + spare) * documented
    if case.tables == "sharded":  # and one for the ids of the whole call
        assert sorted(each.kind for each in exchanges) == ["all-reduce", *["all-to-all"] * 3]


def solving(case, h100, with_start=False):
    """The programs of an iteration and perhaps of the start, the collectives of an iteration, and the model."""
    _, net, placement = case.made(h100)
    (users, items, _), devices, problem = SIZES[case.size], case.devices, Problem(1.0)
    programs, factors = solver.Programs(placement.devices, net.factors, (users, items)), net.factors

    def floats(*lengths):
        return shape((devices, *lengths), np.float32)

    def stack(length):
        slots = devices, 1, placement.devices.hardware.pairs_per_chunk // length, length
        return Chunk(*[shape(slots[:3], np.int32)] * 2, shape(slots, np.int32), shape(slots, np.float32))

    shares = [-(-rows // devices) for rows in (users, items)]
    tables = [floats(share, net.widths()[0]) for share in shares]
    fixed = [Fixed(floats(devices, share, factors), *[floats(factors, factors)] * 2) for share in shares]
    equations, (short, longer) = floats(100, factors + 1, factors), map(stack, LENGTHS.values())
    lowered = [
        *(programs.whiten.lower(*side, 1.0) for side in zip(fixed, tables, strict=True)),
        programs.improve.lower((tables[0], floats()), fixed[1], short, problem),
        programs.improve.lower((tables[1], floats()), fixed[0], longer, problem),
        programs.accumulate.lower(equations, fixed[0], stack(LONG_SEGMENT)),
        programs.finish.lower((tables[1], floats()), fixed[0], equations, shape(100, np.int32), problem),
    ]
    of_iteration = len(lowered)
    if with_start:
        lowered += [
            programs.multiply.lower(tables[0], fixed[1], short),
            programs.share_users.lower(fixed[0], tables[0], floats(shares[0])),
            programs.shift_items.lower((tables[1], floats()), fixed[1], floats(shares[1]), 0.5, 0.0),
        ]
    compiled, exchanges = [program.compile() for program in lowered], []
    for program, share in zip_longest(compiled[:of_iteration], shares, fillvalue=1):
        for found in traffic.collectives(program.as_text()):  # `whiten` gathers a block at a time
            exchanges += [found] * (-(-share // ROWS_AT_ONCE) if found.kind == "all-gather" else 1)
    return compiled, exchanges, net, placement


@pytest.mark.parametrize("case", [Case("10M", 1, "sparse"), Case("10M", 8, "sharded")], ids=str)
def test_least_squares(h100, case):
    programs, exchanges, net, placement = solving(case, h100, with_start=True)
    assert sum(map(host_waits, programs)) == 0

    # Each row's factors go to every other device once, and nothing else is of that order.
    factors = 4 * net.factors * (net.num_users + net.num_items) * (case.devices - 1) / case.devices
    assert factors <= traffic.bytes_sent(exchanges, case.devices) <= 1.01 * factors

    estimate = Estimate({}, {}, np.inf, placement.devices, np.inf).for_least_squares(net, placement)
    assert max(map(bytes_held, programs)) <= estimate.total < 2 * max(map(bytes_held, programs))


SERVING = [
    Case("nvidia", 1, "dense", NVIDIA),
    Case("10M", 1, "dense", {"preset": "best"}),
    Case("30M", 8, "sharded"),
]


def require_lean(program, most_bytes=2e9):
    assert host_waits(program) == 0
    assert program.memory_analysis().temp_size_in_bytes < most_bytes


@pytest.mark.parametrize("case", SERVING, ids=str)
@pytest.mark.parametrize("name", ["top_k", "competitors", "pair_scores"])
def test_ranking(h100, case, name, ranking_programs):
    _, net, placement = case.made(h100)
    require_lean(ranking_programs(net, placement, k=100)[name].compile())


@pytest.mark.parametrize("case", [Case("10M", 1, "dense"), SERVING[-1]], ids=str)
def test_search_by_bounds(h100, case, ranking_programs):
    _, net, placement = case.made(h100)
    require_lean(ranking_programs(net, placement, k=100)["bounds"].compile(), most_bytes=3e9)


@pytest.mark.parametrize("case", SERVING[::2], ids=str)
def test_fold_in(h100, case):
    config, net, placement = case.made(h100)
    (width, item_width), (positives, negatives, steps) = net.widths(), fold_in.LONG
    prior = fold_in.Prior(shape(width, np.float32), shape((width, width), np.float32))
    items = shape((positives + negatives, item_width), np.float32), shape(positives + negatives, np.float32)
    arguments = net.outline()["network"], prior, *items, shape(positives, np.float32), 0.01, 0.1
    one = jax.sharding.NamedSharding(
        jax.sharding.Mesh(np.array(placement.devices.members[:1]), "one"), jax.P()
    )
    fit = jax.jit(partial(fold_in.fit, net, config.train.loss, 4, steps), in_shardings=one)
    program = fit.lower(*arguments).compile()
    assert host_waits(program) <= steps  # in the conjugate gradients
    assert program.memory_analysis().temp_size_in_bytes < 1e8


@pytest.mark.parametrize(
    "case",
    [Case("10M", 8, "sharded", {"preset": "next"}), Case("nvidia", 1, "dense", {"user_encoder": "pool"})],
    ids=str,
)
def test_encoding_histories(h100, case):
    config, net, placement = case.made(h100)
    params = dict(case.state(config, net, placement).params)
    encoder = TowerProgram(net.tower("users").precomputed(), placement)
    history = History(*[shape((encoder.size // net.max_history, net.max_history), np.int32)] * 3)
    dense = {name: params.pop(name) for name in ("user_encoder", "network")}
    inputs = towers.Inputs(shape(encoder.size, np.int32), histories=history)
    require_lean(encoder.program.lower(dense, params, inputs).compile())
