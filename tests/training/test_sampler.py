import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import chisquare

from ncf_jax.config.training import TrainConfig
from ncf_jax.data.pairs import Pairs
from ncf_jax.errors import ConfigError
from ncf_jax.models.randomness import below, shuffle
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.tables import PADDING
from ncf_jax.training.batch import Batch
from ncf_jax.training.batching import Batching
from ncf_jax.training.loader import DeviceLoader
from ncf_jax.training.sampler import Sampler
from ncf_jax.training.windows import Windows, distribution_of, longest_guide_gap


def epochs_of(train, num_items, epochs=1, devices=1, fitting=10**9, **settings):
    """Each epoch's batches, joined, in the order of the steps."""
    config = TrainConfig(**settings)
    batching = Batching.of(train.counts(), config, fitting)
    loader = DeviceLoader(
        Windows(train, num_items, config, batching), batching.steps_per_window, Devices.take(devices)
    )
    for epoch in range(epochs):
        windows = range(epoch * batching.windows, (epoch + 1) * batching.windows)
        batches = [loader.batches(window * batching.steps_per_window)[0] for window in windows]
        batch = jax.tree.map(lambda *parts: np.concatenate(parts, 1).swapaxes(0, 1), *batches)
        real = batch.users != PADDING
        assert (batch.weights[~real] == 0).all()
        assert (batch.items[~real] == PADDING).all()
        log_q = None if batch.log_q is None else batch.log_q[real]
        yield Batch(batch.users[real], batch.items[real], batch.weights[real], batch.shared, log_q)
    loader.close()


@pytest.mark.parametrize("size", [1, 2, 3, 7, 64, 1000, 65537])
def test_the_shuffle_is_a_permutation(size):
    assert sorted(np.asarray(shuffle(jnp.arange(size), size, jnp.uint32(5)))) == list(range(size))


def test_the_shuffle_sends_any_position_anywhere_and_parts_neighbours():
    orders = np.asarray(
        jax.vmap(lambda key: shuffle(jnp.arange(50), 50, key))(jnp.arange(20_000, dtype=jnp.uint32))
    )
    assert chisquare(np.bincount(orders[:, 0])).pvalue > 1e-3
    assert chisquare(np.bincount((orders[:, 1] - orders[:, 0]) % 50)[1:]).pvalue > 1e-3


def test_numbers_below_a_huge_limit_have_no_modulo_bias():
    limit = 3 * 2**29  # 32 bits alone would favour two thirds of the values by half
    numbers = np.asarray(below(jnp.int32(limit), jnp.uint32(1), jnp.arange(300_000)))
    assert 0 <= numbers.min() <= numbers.max() < limit
    assert chisquare(np.bincount(numbers % 3)).pvalue > 1e-3
    assert chisquare(np.bincount(numbers // 2**29)).pvalue > 1e-3


@pytest.mark.parametrize("fitting", [10**9, 1500], ids=["preloaded", "streamed"])
def test_every_epoch_has_each_positive_once_in_a_new_order_with_new_unseen_negatives(log, fitting):
    first, second = epochs_of(log.pairs, 120, epochs=2, devices=3, fitting=fitting, batch_size=333)
    negatives = []
    for epoch in (first, second):
        order = np.lexsort((epoch.items[:, 0], epoch.users))
        np.testing.assert_array_equal(epoch.users[order], log.pairs.users())
        np.testing.assert_array_equal(epoch.items[order, 0], log.pairs.items)
        assert 0 <= epoch.items.min() <= epoch.items.max() < 120
        assert not log.pairs.contains(epoch.users[:, None], epoch.items[:, 1:]).any()
        negatives.append(epoch.items[order, 1:])
    assert (first.users == second.users).mean() < 0.05
    assert (negatives[0] == negatives[1]).mean() < 0.05


@pytest.mark.parametrize("fitting", [10**9, 2000], ids=["preloaded", "streamed"])
def test_groups_hold_each_positive_once_beside_others_of_its_user(log, fitting):
    config = TrainConfig(batch_size=128, negatives=1, group_size=8)
    batching = Batching.of(log.pairs.counts(), config, fitting)
    loader = DeviceLoader(
        Windows(log.pairs, 120, config, batching), batching.steps_per_window, Devices.take(3)
    )
    batches = [loader.batches(window * batching.steps_per_window)[0] for window in range(batching.windows)]
    users, items = (
        np.stack(each).reshape(-1, 8)
        for each in zip(*((b.users, b.items[..., 0]) for b in batches), strict=True)
    )
    real = users != PADDING
    assert (users == users[:, :1])[real].all()
    assert sorted(zip(users[real], items[real], strict=True)) == list(
        zip(log.pairs.users(), log.pairs.items, strict=True)
    )
    loader.close()


def test_batches_do_not_depend_on_the_devices(log):
    one, eight = (next(epochs_of(log.pairs, 120, devices=count, batch_size=333)) for count in (1, 8))
    np.testing.assert_array_equal(one.users, eight.users)
    np.testing.assert_array_equal(one.items, eight.items)


@pytest.mark.parametrize("power", [0.0, 0.75])
def test_negatives_follow_their_law_over_the_unseen_items(power):
    histories = [[0, 1, 2, 9], [11], [0, 2, 3, 4, 5, 6, 7, 8, 9, 11], [], [0, 5]]
    users = np.repeat(range(5), [len(history) for history in histories])
    train = Pairs.of(users, np.concatenate(histories), 5)
    settings = {"negatives": 4000, "shared_negatives": 5000, "batch_size": 10**5, "popularity_power": power}
    (batch,) = epochs_of(train, 12, **settings)
    mass = (np.bincount(train.items, minlength=12) + 1.0) ** power
    for user in np.unique(users):
        counts = np.bincount(batch.items[batch.users == user, 1:].ravel(), minlength=12)
        unseen = np.setdiff1d(range(12), histories[user])
        assert counts[histories[user]].sum() == 0
        assert chisquare(counts[unseen], counts.sum() * mass[unseen] / mass[unseen].sum()).pvalue > 1e-3
    assert chisquare(np.bincount(batch.shared.ravel()), 5000 * mass / mass.sum()).pvalue > 1e-3
    if power:
        np.testing.assert_allclose(batch.log_q, np.log(mass / mass.mean())[batch.items], atol=1e-5)


@pytest.mark.parametrize("power", [0.0, 1.0])
def test_a_user_who_has_seen_everything_gets_no_negative(power):
    (batch,) = epochs_of(Pairs.of([0, 0, 0, 1], [0, 1, 2, 1], 2), 3, popularity_power=power)
    assert sorted(batch.items[batch.users == 0, 0]) == [0, 1, 2]
    assert (batch.items[batch.users == 0, 1:] == PADDING).all()
    assert set(batch.items[batch.users == 1, 1:].ravel()) <= {0, 2}


@pytest.mark.parametrize("num_items", [1, 7, 100_000])
def test_the_first_and_last_unit_of_mass_of_every_item_lead_to_it(num_items):
    items = np.random.default_rng(0).zipf(1.3, 200_000) % num_items
    law = distribution_of(Pairs(np.arange(len(items) + 1), items), num_items, 1.0)
    edges = jnp.stack([law.cdf[:-1], law.cdf[1:] - 1])
    found = Sampler(num_items, 1, 0, 0, longest_guide_gap(law)).item_at(law, edges)
    np.testing.assert_array_equal(found, [np.arange(num_items)] * 2)


def test_weights_follow_values_and_recency():
    times, values = np.array([30, 10, 30, 20, 5]), np.array([1, 3, 7, 1, 3], np.float32)
    train = Pairs(np.array([0, 4, 5]), np.arange(5, dtype=np.int32), times, values)
    (batch,) = epochs_of(train, 9, value_weights="log", recency=2)
    ages = np.array([0, 3, 0, 2, 0])
    np.testing.assert_allclose(
        batch.weights[np.argsort(batch.items[:, 0])], np.log1p(values) / (1 + ages / 2), 1e-6
    )


def test_a_budget_below_one_history_is_refused(log):
    with pytest.raises(ConfigError, match="--data-memory"):
        Batching.of(log.pairs.counts(), TrainConfig(batch_size=50), pairs_that_fit=40)
