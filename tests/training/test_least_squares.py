"""Half an iteration against NumPy, for rows of every length, on any devices and in any windows."""

import numpy as np
import pytest

from ncf_jax.data.pairs import Pairs
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.placement import Placement
from ncf_jax.parallel.sharded import KINDS
from ncf_jax.training import segments
from ncf_jax.training.least_squares import TARGET, Problem
from ncf_jax.training.solver import Solver

USERS, ITEMS, FACTORS, RIDGE = 41, 300, 8, 3.0


@pytest.fixture(autouse=True)
def short_lengths(monkeypatch):
    monkeypatch.setattr(segments, "LENGTHS", {8: 4, 100: 16})
    monkeypatch.setattr(segments, "LONG_SEGMENT", 32)


def weights():
    """Users with no item, with a few, and with so many that no chunk holds them."""
    random = np.random.default_rng(0)
    counts = np.resize([0, 1, 3, 8, 9, 5, 7, 40, 6, 100, 101, 290], USERS)
    has = random.random((USERS, ITEMS)).argsort(1) < counts[:, None]
    return (has * random.uniform(0.2, 3, has.shape)).astype(np.float32)


def pairs_of(matrix):
    pairs = Pairs.of(*matrix.nonzero(), len(matrix))
    return Pairs(pairs.offsets, pairs.items, values=matrix[matrix > 0])


def solved(matrix, users, items, tables, devices, windows, times):
    placement = Placement(Devices.take(devices), KINDS[tables])
    ours, theirs = (
        placement.write(placement.zeros(*table.shape), np.arange(len(table)), table)
        for table in (users, items)
    )
    solver, losses = Solver(placement, FACTORS, windows, pairs_of(matrix), ours, theirs), []
    for _ in range(times):
        ours, loss = solver(ours, theirs, Problem(RIDGE, 1.0))
        losses.append(loss)
    return placement.read(ours, np.arange(len(users))), losses


@pytest.fixture(scope="module")
def tables():
    """With two further columns, which are no factors."""
    random = np.random.default_rng(1)
    users, items = (random.normal(size=(count, FACTORS + 2)).astype(np.float32) for count in (USERS, ITEMS))
    return users * weights().any(1, keepdims=True), items


@pytest.mark.parametrize(
    ("kind", "devices", "windows"), [("dense", 1, 1), ("dense", 3, 2), ("sharded", 4, 1), ("sharded", 8, 3)]
)
def test_rows_converge_to_the_solution_of_their_normal_equations(tables, kind, devices, windows):
    matrix, (users, items) = weights(), tables
    found, losses = solved(matrix, users, items, kind, devices, windows, times=12)

    factors = items[:, :FACTORS].astype(float)
    for user, row in enumerate(matrix):
        left = (factors.T * (1 + row)) @ factors + RIDGE * np.eye(FACTORS)
        expected = np.linalg.solve(left, TARGET * ((1 + row) * (row > 0)) @ factors)
        np.testing.assert_allclose(found[user, :FACTORS], expected, atol=1e-4)
    np.testing.assert_array_equal(found[:, FACTORS:], users[:, FACTORS:])

    wanted = TARGET * (matrix > 0)
    errors = (1 + matrix) * ((wanted - users[:, :FACTORS] @ factors.T) ** 2 - wanted**2)
    assert losses[0] == pytest.approx(errors.sum(), rel=1e-4)


def test_one_half_iteration_is_the_same_whether_or_not_a_row_counts_as_long(tables, monkeypatch):
    apart, _ = solved(weights(), *tables, "sharded", 4, 1, times=1)
    monkeypatch.setattr(segments, "LENGTHS", {ITEMS: 16})
    np.testing.assert_allclose(solved(weights(), *tables, "dense", 1, 1, times=1)[0], apart, atol=1e-4)


def test_a_row_with_most_of_the_pairs_costs_each_device_its_share():
    counts = np.append(100_000, np.full(2000, 6))
    offsets = np.append(0, counts.cumsum())
    pairs = Pairs(offsets, np.zeros(offsets[-1], np.int32), values=np.ones(offsets[-1], np.float32))
    window = segments.Segments.of(pairs, devices=8, windows=1, chunk_pairs=256).window(0, slice(None))
    chunks = [*window.short, window.long]
    assert sum(chunk.weights.sum() for chunk in chunks) == len(pairs)
    assert sum(chunk.weights[0].size for chunk in chunks) < 1.1 * len(pairs) / 8


def test_exchanging_the_sides_transposes_the_matrix():
    found, expected = segments.by_item(pairs_of(weights()), ITEMS), pairs_of(weights().T)
    np.testing.assert_equal(vars(found), vars(expected))
