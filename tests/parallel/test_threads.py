"""Work on a thread for each core."""

import threading

import threadpoolctl

from ncf_jax.parallel import threads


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
