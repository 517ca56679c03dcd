"""Work on a thread for each core."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import threadpoolctl

import ncf_jax as ncf
from ncf_jax.parallel import threads
from ncf_jax.ranking.counts import OwnItems
from ncf_jax.ranking.users import Users


def test_results_come_in_order_and_no_worker_searches_the_libraries(monkeypatch):
    searching, search = set(), threadpoolctl.ThreadpoolController.__init__
    monkeypatch.setattr(threads, "usable_cores", lambda: 3)
    monkeypatch.setattr(
        threadpoolctl.ThreadpoolController,
        "__init__",
        lambda self: searching.add(threading.get_ident()) or search(self),
    )
    results, workers = zip(
        *threads.in_order(lambda task: (task, threading.get_ident()), range(20)), strict=True
    )
    assert results == tuple(range(20))
    assert len(set(workers)) > 1
    assert searching == {threading.get_ident()}


def test_two_batches_of_users_gather_their_items_at_the_same_time(log, monkeypatch):
    split, both = ncf.split(log), threading.Barrier(2, timeout=20)
    monkeypatch.setattr(OwnItems, "of", lambda events: both.wait())
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda row: Users(split, np.array([row])).own, [0, 1])) == {0, 1}
