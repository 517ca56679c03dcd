"""Half an iteration and the start against NumPy, for rows of every length, on any devices, preloaded or streamed."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from ncf_jax.data.pairs import Pairs
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.placement import Placement
from ncf_jax.parallel.sharded import KINDS
from ncf_jax.training import least_squares, segments, spectral
from ncf_jax.training.least_squares import TARGET, Problem
from ncf_jax.training.solver import Solver

USERS, ITEMS, FACTORS, RIDGE = 41, 300, 8, 3.0


@pytest.fixture(autouse=True)
def short_lengths(monkeypatch):
    monkeypatch.setattr(segments, "LENGTHS", {8: 4, 100: 16})
    monkeypatch.setattr(segments, "LONG_SEGMENT", 32)
    monkeypatch.setattr(segments, "FEWEST_ROWS", 0)
    monkeypatch.setattr(segments, "SLOTS_IN_A_STACK", 256)
    monkeypatch.setattr(segments, "PAIRS_SORTED_AT_ONCE", 1)
    monkeypatch.setattr(least_squares, "ROWS_AT_ONCE", 7)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(3) as threads:
        yield threads


def weights():
    """Users with no item, with a few, and with so many that no chunk holds them."""
    random = np.random.default_rng(0)
    counts = np.resize([0, 1, 3, 8, 9, 5, 7, 40, 6, 100, 101, 290], USERS)
    has = random.random((USERS, ITEMS)).argsort(1) < counts[:, None]
    return (has * random.uniform(0.2, 3, has.shape)).astype(np.float32)


def pairs_of(matrix):
    pairs = Pairs.of(*matrix.nonzero(), len(matrix))
    return Pairs(pairs.offsets, pairs.items, values=matrix[matrix > 0])


def solver_of(matrix, tables, pool, kind, devices, streams=False):
    """With the tables on its devices, and a function that reads them."""
    placement, pairs = Placement(Devices.take(devices), KINDS[kind]), pairs_of(matrix)
    keep = (lambda stack: stack) if streams else partial(placement.devices.put, axis=0)
    arrange = segments.Arranger(pool, devices, range(devices), 64, keep)
    sides = arrange(pairs), arrange(segments.by_item(pairs, ITEMS, pool))
    placed = [placement.write(placement.zeros(*rows.shape), np.arange(len(rows)), rows) for rows in tables]

    def read(found):
        return [
            placement.read(table, np.arange(count)) for table, count in zip(found, matrix.shape, strict=True)
        ]

    return Solver(placement, FACTORS, sides, matrix.shape), tuple(placed), read


@pytest.fixture(scope="module")
def tables():
    """With two further columns, which are no factors."""
    random = np.random.default_rng(1)
    users, items = (random.normal(size=(count, FACTORS + 2)).astype(np.float32) for count in (USERS, ITEMS))
    return users * weights().any(1, keepdims=True), items


PLACES = [("dense", 1, False), ("dense", 3, True), ("sharded", 8, False)]


@pytest.mark.parametrize("place", PLACES, ids=str)
def test_rows_converge_to_the_solution_of_their_normal_equations(tables, pool, place):
    matrix, (users, items) = weights(), tables
    solver, placed, read = solver_of(matrix, tables, pool, *place)
    for _ in range(12):
        placed, loss = solver.iterate(placed, Problem(RIDGE), Problem(RIDGE, relaxation=0.0))
    found, _ = read(placed)

    factors = items[:, :FACTORS].astype(float)
    for user, row in enumerate(matrix):
        left = (factors.T * (1 + row)) @ factors + RIDGE * np.eye(FACTORS)
        expected = np.linalg.solve(left, TARGET * ((1 + row) * (row > 0)) @ factors)
        np.testing.assert_allclose(found[user, :FACTORS], expected, atol=1e-4)
    np.testing.assert_array_equal(found[:, FACTORS:], users[:, FACTORS:])

    wanted = TARGET * (matrix > 0)
    errors = (1 + matrix) * ((wanted - found[:, :FACTORS] @ factors.T) ** 2 - wanted**2)
    assert loss == pytest.approx(errors.sum(), rel=1e-4)


@pytest.mark.parametrize("place", PLACES[1:], ids=str)
def test_the_start_is_shifted_subspace_iteration(tables, pool, place):
    matrix = weights()
    solver, placed, read = solver_of(matrix, tables, pool, *place)
    _, found = read(solver.start(placed, RIDGE, 10.0))

    def orthonormal(columns):
        basis, upper = np.linalg.qr(columns)
        return basis * np.sign(upper.diagonal()), abs(upper.diagonal()).min()

    degrees, by_user = matrix.sum(0)[:, None] + 10, matrix / np.sqrt(matrix.sum(1, keepdims=True) + 1e-9)
    factors, shift = tables[1][:, :FACTORS].astype(float), 0
    for number in range(spectral.ROUNDS):
        basis, least = orthonormal(factors)
        shift = spectral.SHIFT * (least + shift) * (number > 0)
        factors = matrix.T @ by_user @ basis / degrees - shift * basis
    expected = RIDGE**0.5 * orthonormal(factors * degrees**spectral.POPULARITY)[0]
    np.testing.assert_allclose(found[:, :FACTORS], expected, atol=2e-3)
    np.testing.assert_array_equal(found[:, FACTORS:], tables[1][:, FACTORS:])


def test_an_iteration_is_the_same_whether_or_not_a_row_counts_as_long(tables, pool, monkeypatch):
    def iterated(*place):
        solver, placed, read = solver_of(weights(), tables, pool, *place)
        placed, loss = solver.iterate(placed, Problem(RIDGE, kept=0.0), Problem(RIDGE, 1.3))
        return np.concatenate(read(placed)), loss

    monkeypatch.setattr(segments, "LENGTHS", {8: 4})  # so that items are long too
    apart, loss = iterated("sharded", 2)
    monkeypatch.setattr(segments, "LENGTHS", {ITEMS: 16})
    whole, same_loss = iterated("dense", 1)
    np.testing.assert_allclose(whole, apart, atol=2e-3)
    assert loss == pytest.approx(same_loss, rel=1e-4)


def test_a_row_with_most_of_the_pairs_costs_each_device_its_share(pool):
    counts = np.append(100_000, np.full(2000, 6))
    offsets = np.append(0, counts.cumsum())
    pairs = Pairs(offsets, np.zeros(offsets[-1], np.int32), values=np.ones(offsets[-1], np.float32))
    found = segments.Arranger(pool, 8, range(8), 256, lambda stack: stack)(pairs)
    stacks = [*found.short, *found.long]
    assert sum(stack.weights.sum() for stack in stacks) == found.degrees.sum() == len(pairs)
    assert sum(stack.weights[0].size for stack in stacks) < 1.1 * len(pairs) / 8


def test_exchanging_the_sides_transposes_the_matrix(pool):
    for matrix in (weights(), weights().T):
        found = segments.by_item(pairs_of(matrix), matrix.shape[1], pool)
        np.testing.assert_equal(vars(found), vars(pairs_of(matrix.T)))
