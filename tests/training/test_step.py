"""The public step against plain NumPy, and the same on any number of devices."""

from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.stats import kstest

import ncf_jax as ncf
from ncf_jax.training.optimizers import ROW_RATE, rowwise_adagrad

USERS, ITEMS, FACTORS = 23, 17, 3
NET = ncf.NeuMF(USERS, ITEMS, factors=FACTORS, layers=(8, 5, 4))


def batch_of(seed, size=13):
    """Few enough rows that ids repeat, and some rows that no batch touches."""
    random = np.random.default_rng(seed)
    users, items = random.integers(seed, seed + 8, size), random.integers(seed, seed + 9, (size, 3))
    return ncf.Batch(users, items, random.uniform(0.5, 2, size))


def off_the_kinks(optimizer, **options):
    """A fresh state has biases of zero, which can leave a ReLU just where it has no derivative."""
    state = ncf.TrainState.create(NET, optimizer, **options)
    return state.replace(params=jax.tree.map(lambda leaf: leaf + 0.05, state.params))


def logical(state, net=NET):
    params = jax.tree.map(lambda leaf: np.array(leaf, np.float64), state.params)
    for name, (rows, width) in net.shapes().items():
        if params[name].ndim == 3:
            params[name] = params[name].swapaxes(0, 1).reshape(-1, width)[:rows]
    return params


def numpy_scores(params, users, items):
    """He et al.'s equations, with the concatenation written out."""
    network = params["network"]
    user, item = np.broadcast_arrays(params["user_table"][users, None], params["item_table"][items])
    hidden = np.concatenate([user[..., FACTORS:], item[..., FACTORS:]], axis=-1)
    for depth in range(2):
        hidden = np.maximum(hidden @ network[f"kernel_{depth}"] + network[f"bias_{depth}"], 0)
    features = np.concatenate([user[..., :FACTORS] * item[..., :FACTORS], hidden], axis=-1)
    return features @ network["output"][:, 0] + network["bias"]


def numpy_loss(params, batch, l2=0.0, kind="log"):
    scores = numpy_scores(params, batch.users, batch.items)
    if batch.log_q is not None:
        scores = scores - batch.log_q
    if batch.shared is not None:
        shared = (
            numpy_scores(params, batch.users, np.tile(batch.shared, (len(scores), 1))) - batch.shared_log_q
        )
        scores = np.hstack([scores, np.where(batch.shared == batch.items[:, :1], -np.inf, shared)])
    chances = 1 / (1 + np.exp(-scores))
    losses = {
        "log": lambda: -(np.log(chances[:, 0]) + np.log(1 - chances[:, 1:]).sum(1)) / scores.shape[1],
        "bpr": lambda: np.log1p(np.exp(scores[:, 1:] - scores[:, :1])).mean(1),
        "softmax": lambda: -np.log(np.exp(scores[:, 0]) / np.exp(scores).sum(1)),
    }[kind]()
    squares = (params["user_table"][batch.users] ** 2).sum(1) + (params["item_table"][batch.items] ** 2).sum(
        2
    ).mean(1)
    return np.average(losses + l2 * squares, weights=batch.weights)


def numpy_gradients(params, batch, l2):
    leaves, structure = jax.tree.flatten(params)
    gradients = [np.zeros_like(leaf) for leaf in leaves]
    for leaf, gradient in zip(leaves, gradients, strict=True):
        for index in np.ndindex(leaf.shape):
            middle = leaf[index]
            for sign in (1, -1):
                leaf[index] = middle + sign * 1e-7
                gradient[index] += sign * numpy_loss(params, batch, l2) / 2e-7
            leaf[index] = middle
    return jax.tree.unflatten(structure, gradients)


def assert_close(found, expected, **tolerance):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, **tolerance), found, expected)


@pytest.fixture(scope="module")
def true_gradients():
    return numpy_gradients(logical(off_the_kinks(optax.sgd(1.0), devices=1)), batch_of(0), l2=0.3)


def test_rows_start_from_the_papers_normal_distribution():
    state = ncf.TrainState.create(NET.clone(num_users=3000, num_items=3000), optax.sgd(1.0), devices=1)
    rows = np.hstack([state.params["user_table"], state.params["item_table"]])
    assert kstest(rows.ravel() / 0.01, "norm").pvalue > 1e-3
    np.testing.assert_allclose(np.corrcoef(rows.T), np.eye(14), atol=0.07)


def test_an_ensemble_under_vmap_has_the_gradients_of_its_members():
    users, keys = np.arange(3), jax.random.split(jax.random.key(0), 2)

    def gradients(key):
        return jax.grad(lambda params: NET.apply(params, users, users).sum())(NET.init(key, users, users))

    together = jax.jit(jax.vmap(gradients))(keys)
    assert_close(jax.tree.map(lambda leaf: leaf[1], together), jax.jit(gradients)(keys[1]), atol=1e-6)


def test_the_model_is_the_papers():
    users, items, _ = batch_of(0)[:3]
    variables = jax.tree.map(lambda leaf: 3 * leaf + 0.1, NET.init(jax.random.key(1), users, items))
    expected = numpy_scores(jax.device_get(variables["params"]), users, items)
    np.testing.assert_allclose(NET.apply(variables, users, items), expected, atol=1e-5)
    np.testing.assert_allclose(NET.apply(variables, users, items[:, 0]), expected[:, 0], atol=1e-5)


@pytest.mark.parametrize("kind", ["log", "bpr", "softmax"])
@pytest.mark.parametrize("shared", [False, True])
def test_losses_match_numpy(kind, shared):
    batch, random = batch_of(0), np.random.default_rng(0)
    if shared:
        logs = {"log_q": random.normal(size=batch.items.shape), "shared_log_q": random.normal(size=4)}
        batch = batch._replace(shared=np.array([batch.items[0, 0], 1, 12, 12]), **logs)
    state = ncf.TrainState.create(NET, optax.sgd(1.0), devices=2)
    expected = numpy_loss(logical(state), batch, kind=kind)
    _, loss = ncf.make_train_step(NET, loss=kind, l2=5.0)(state, ncf.shard(batch, 2))
    assert loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", ["bpr", "softmax"])
def test_scoring_shared_negatives_once_for_a_group_changes_no_loss(kind):
    logs = {"shared": np.array([12, 13, 15]), "shared_log_q": np.array([0.1, 0.5, -1])}
    batch = batch_of(0, 12)._replace(users=np.repeat([1, 5, 2, 1], 3), **logs)
    state = ncf.TrainState.create(NET, optax.sgd(1.0), devices=2)
    expected, step = numpy_loss(logical(state), batch, kind=kind), ncf.make_train_step(NET, loss=kind)
    _, loss = replace(step, objective=replace(step.objective, group=3))(state, ncf.shard(batch, 2))
    assert loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("devices", [1, 2, 3, 8])
@pytest.mark.parametrize("tables", ["dense", "sparse", "sharded"])
def test_gradients_are_the_true_ones_on_any_devices(true_gradients, tables, devices):
    # Plain SGD at rate 1 shows the gradient itself, whose scale Adam would hide.
    state = off_the_kinks(optax.sgd(1.0), tables=tables, devices=devices)
    before = logical(state)
    state, _ = ncf.make_train_step(NET, l2=0.3)(state, ncf.shard(batch_of(0), devices))
    assert_close(jax.tree.map(np.subtract, before, logical(state)), true_gradients, atol=3e-7, rtol=1e-4)


@pytest.mark.parametrize("tables", ["dense", "sparse", "sharded"])
def test_adam_matches_numpy_on_all_rows_or_on_the_touched_ones(tables):
    state = off_the_kinks(optax.adam(0.01, eps=1e-5), tables=tables, devices=3)
    params, step = logical(state), ncf.make_train_step(NET)
    means, squares = (jax.tree.map(np.zeros_like, params) for _ in range(2))
    for count, batch in enumerate([batch_of(0), batch_of(5), batch_of(2)], 1):
        state, _ = step(state, ncf.shard(batch, 3))
        rows = jax.tree.map(lambda _: ..., params)
        if tables != "dense":
            rows |= {"user_table": np.unique(batch.users), "item_table": np.unique(batch.items)}
        trees = (params, means, squares, numpy_gradients(params, batch, 0), rows)
        for value, mean, square, gradient, at in zip(*map(jax.tree.leaves, trees), strict=True):
            mean[at] = 0.9 * mean[at] + 0.1 * gradient[at]
            square[at] = 0.999 * square[at] + 0.001 * gradient[at] ** 2
            value[at] -= (
                0.01 * mean[at] / (1 - 0.9**count) / (np.sqrt(square[at] / (1 - 0.999**count)) + 1e-5)
            )
    assert_close(logical(state), params, atol=1e-5)


@pytest.mark.parametrize("tables", ["dense", "sparse", "sharded"])
def test_rowwise_adagrad_matches_numpy_and_leaves_the_network_to_adam(tables):
    state = off_the_kinks(rowwise_adagrad(0.002), tables=tables, devices=3)
    params, step = logical(state), ncf.make_train_step(NET)
    means, squares = (jax.tree.map(np.zeros_like, params["network"]) for _ in range(2))
    sums = {"user_table": np.zeros((USERS, 1)), "item_table": np.zeros((ITEMS, 1))}
    for count, batch in enumerate([batch_of(0), batch_of(5), batch_of(2)], 1):
        state, _ = step(state, ncf.shard(batch, 3))
        gradients = numpy_gradients(params, batch, 0)
        for name, total in sums.items():
            total += (gradients[name] ** 2).mean(1, keepdims=True)
            params[name] -= 0.002 * ROW_RATE * gradients[name] / np.sqrt(total + 1e-16)
        for name, gradient in gradients["network"].items():
            means[name] = 0.9 * means[name] + 0.1 * gradient
            squares[name] = 0.999 * squares[name] + 0.001 * gradient**2
            root = np.sqrt(squares[name] / (1 - 0.999**count))
            params["network"][name] -= 0.002 * means[name] / (1 - 0.9**count) / (root + 1e-8)
    assert_close(logical(state), params, atol=2e-5)


@pytest.mark.parametrize("tables", ["dense", "sparse"])
def test_replicas_stay_identical(tables):
    net = NET.clone(dropout=0.3)
    state, step = ncf.TrainState.create(net, optax.adam(0.01), tables=tables), ncf.make_train_step(net)
    for seed in range(5):
        state, _ = step(state, ncf.shard(batch_of(seed)))
    for leaf in jax.tree.leaves((state.params, state.opt_state)):
        assert len(leaf.addressable_shards) == 8
        assert len({np.asarray(shard.data).tobytes() for shard in leaf.addressable_shards}) == 1


@pytest.mark.parametrize("skew", ["one item in half of the batch", "every id on one device"])
def test_sharded_tables_are_exact_under_skew(skew):
    net, random = NET.clone(num_users=4000, num_items=4000), np.random.default_rng(0)
    users, items = random.integers(0, 1000, 400), random.integers(0, 1000, (400, 3))
    even = ncf.Batch(users, items.copy())
    if skew == "every id on one device":
        users, items = 4 * users, 4 * items
    else:
        items[random.random(items.shape) < 0.5] = 7
    results = []
    for tables in ("sparse", "sharded"):
        state = ncf.TrainState.create(net, optax.sgd(10.0, momentum=0.5), tables=tables, devices=4)
        step = ncf.make_train_step(net)
        for batch in (even, ncf.Batch(users, items), ncf.Batch(users, items), even):
            state, _ = step(state, ncf.shard(batch, 4))
        results.append(logical(state, net))
    assert_close(*results, atol=1e-5)


@pytest.mark.parametrize("devices", [1, 2, 8])
def test_each_device_holds_its_share_of_sharded_tables(devices):
    state = ncf.TrainState.create(
        NET.clone(num_users=800), optax.adam(0.1), tables="sharded", devices=devices
    )
    for table in (state.params["user_table"], state.opt_state[0].mu["user_table"]):
        assert {shard.data.nbytes for shard in table.addressable_shards} == {800 * 7 * 4 // devices}


def test_the_step_is_traced_once_and_consumes_its_state():
    traces = []

    def loss(positive, negatives):
        traces.append(1)
        return nn.softplus(negatives - positive).sum()

    first, step = ncf.TrainState.create(NET, optax.adam(0.01)), ncf.make_train_step(NET, loss=loss)
    state = first
    for seed in range(3):
        state, _ = step(state, ncf.shard(batch_of(seed)))
    assert len(traces) == 1
    assert first.params["user_table"].is_deleted()
    assert state.step == 3


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adafactor(0.01),
        optax.lamb(0.01),
        optax.lars(0.01),
        optax.contrib.muon(0.01),
        optax.chain(optax.clip_by_block_rms(0.1), optax.sgd(0.1)),
        optax.MultiSteps(optax.adam(0.01), 2).gradient_transformation(),
    ],
    ids=["adafactor", "lamb", "lars", "muon", "block clipping", "accumulation"],
)
def test_optimizers_that_look_at_whole_tables_are_refused_on_touched_rows(optimizer):
    with pytest.raises(ncf.ConfigError, match="--tables dense"):
        ncf.TrainState.create(NET, optimizer, tables="sparse")


@pytest.mark.parametrize(
    "name", ["adam", "adamw", "adagrad", "rowwise-adagrad", "rmsprop", "momentum", "sgd"]
)
def test_the_named_optimizers_pass_the_probe(name):
    from ncf_jax.parallel.sharded import KINDS
    from ncf_jax.training.optimizers import OPTIMIZERS, fits

    assert fits(OPTIMIZERS[name](0.01), KINDS["sharded"], NET)


def test_clipping_by_global_norm_is_exact_on_sparse_tables_and_refused_on_sharded_ones():
    optimizer, results = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0)), []
    for tables in ("dense", "sparse"):
        state = ncf.TrainState.create(NET, optimizer, tables=tables)
        results.append(logical(ncf.make_train_step(NET)(state, ncf.shard(batch_of(0)))[0]))
    assert_close(*results, atol=1e-7)
    with pytest.raises(ncf.ConfigError, match="global norm"):
        ncf.TrainState.create(NET, optimizer, tables="sharded")


def test_a_scorer_with_mutable_state_is_refused():
    class Normalised(nn.Module):
        @nn.compact
        def __call__(self, user, items):
            return nn.BatchNorm(use_running_average=False)(items) @ user

    with pytest.raises(ncf.ConfigError, match="batch_stats"):
        ncf.TrainState.create(ncf.NeuMF(5, 5, scorer=Normalised()), optax.sgd(0.1))


@pytest.mark.parametrize(
    ("users", "items", "message"),
    [
        ([0, USERS], [[0, 1], [1, 2]], "row 23"),
        ([0, 1], [[0, ITEMS], [1, 2]], "row 17"),
        ([0, -1], [[0, 1], [1, 2]], "whole numbers from 0"),
        ([0.5, 1], [[0, 1], [1, 2]], "whole numbers from 0"),
        ([0, 1], [0, 1], "1 \\+ negatives"),
    ],
)
def test_bad_batches_are_refused(users, items, message):
    state = ncf.TrainState.create(NET, optax.sgd(1.0), devices=1)
    with pytest.raises(ncf.DataError, match=message):
        ncf.make_train_step(NET)(state, ncf.shard(ncf.Batch(users, items), 1))


def test_a_batch_that_was_not_sharded_is_refused():
    with pytest.raises(ncf.DataError, match="shard"):
        ncf.make_train_step(NET)(ncf.TrainState.create(NET, optax.sgd(1.0), devices=1), batch_of(0))


def test_dropout_draws_new_masks_for_each_position_and_step():
    class Dropped(nn.Module):
        @nn.compact
        def __call__(self, user, items, train):
            return (
                nn.Dropout(0.5, deterministic=not train)(user + 1).sum()
                * jnp.array([1.0, 0, 0])[: len(items)]
            )

    net = ncf.NeuMF(16, 2, factors=40, scorer=Dropped())
    state, step = (
        ncf.TrainState.create(net, optax.sgd(1.0)),
        ncf.make_train_step(net, loss=lambda score, _: score),
    )
    masks = []
    for _ in range(2):
        before = logical(state, net)["user_table"]
        state, _ = step(state, ncf.shard(ncf.Batch(np.arange(16), np.tile([0, 1], (16, 1)))))
        masks += list(logical(state, net)["user_table"] != before)
    assert len({mask.tobytes() for mask in masks}) == 32
    assert np.mean(masks) == pytest.approx(0.5, abs=0.05)
