"""`ncf serve` as a process on loopback, beside `ncf recommend`."""

import asyncio
import itertools
import json
import re
import shutil
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import duckdb
import httpx
import jsonschema
import pytest
from fastapi import FastAPI
from opentelemetry import trace
from prometheus_client.parser import text_string_to_metric_families

import ncf_jax as ncf
from ncf_jax.config.serving import ServerConfig
from ncf_jax.parallel.devices import Devices
from ncf_jax.ranking.ranker import DEVICES
from ncf_jax.runs import loading
from ncf_jax.runs.custom import Custom
from ncf_jax.server import app
from ncf_jax.server.answers import Answers
from ncf_jax.server.messages import ListQuery, SimilarQuery
from ncf_jax.server.metrics import Metrics
from ncf_jax.serving.rules import RulesReader

LISTS, NOW = "/v1/recommendations", 1_750_000_000
CLICKS = [{"item": item, "time": NOW + n} for n, item in enumerate(["i5", "unknown", "i40", "i60"])]
RULES = {
    "where": {"brand": ["b1", "b2", "b3"], "tags": ["t2", "t3"]},
    "cap": {"brand": 3},
    "exclude": ["i8", "i9"],
}
NEXT = {"preset": "next", "max_history": 8, "shared_negatives": 16, "epochs": 2, "refit": "none"}


def metric(client, name, **labels):
    samples = (
        each
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for each in family.samples
    )
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def point(link, target):
    link.with_suffix(".new").symlink_to(target)
    link.with_suffix(".new").replace(link)


def damage(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def require_the_commands_answers(client, command, run, item_files, folder):
    for user, history, rules, keep_seen in itertools.product(
        ["u3", "new"], [[], CLICKS], [{}, RULES], [False, True]
    ):
        flags = [run, "--users", user, "-k", 12, "--explain", "--json", "--devices", 1]
        flags += item_files[2:] + ["--keep-seen"] * keep_seen
        if history:
            rows = "".join(f"{user},{event['item']},{event['time']}\n" for event in history)
            (folder / "clicks.csv").write_text(f"user,item,time\n{rows}")
            flags += ["--history", folder / "clicks.csv"]
        if rules:
            (folder / "not.csv").write_text(f"user,item\n{user},i8\n{user},i9\n")
            flags += [*item_files[:2], "--cap", "brand=3", "--exclude", folder / "not.csv", "--where"]
            flags += ["brand=b1", "brand=b2", "brand=b3", "tags=t2", "tags=t3"]
        expected = json.loads(command("recommend", *flags)[1])["recommendations"]
        query = {"user": user, "k": 12, "history": history, "keep_seen": keep_seen, "explain": True} | rules
        answer = client.post(LISTS, json=query).json()
        assert len(expected) >= 6
        assert (answer["source"], answer["run"]) == (expected[0].get("source", "model"), run.name)
        names = "item", "score", "title", "reason", "because_of"
        assert answer["items"] == [
            pytest.approx({name: row[name] for name in names}, abs=1e-3) for row in expected
        ]


def test_answers_equal_those_of_the_commands(service, command, trained, item_files, log, tmp_path):
    require_the_commands_answers(service, command, trained(), item_files, tmp_path)
    table = json.loads(command("similar", trained(), "--items", "i5", "i6", "--json", *item_files[2:])[1])[
        "similar"
    ]
    listed = service.post("/v1/similar", json={"item": "i5"}).json()["items"]
    assert [row["item"] for row in listed] == [row["similar"] for row in table[:10]]
    pairs, history = (
        log.pairs.of_users(log.users.rows(["u3"])),
        service.get("/v1/users/u3/history").json()["history"],
    )
    expected = sorted(zip(pairs.times / 1e6, log.items.ids(pairs.items), strict=True))
    assert [(event["time"], event["item"]) for event in history] == expected


@pytest.mark.slow
def test_so_do_those_of_a_reranker(serving, small, command, item_files, tmp_path):
    ncf.train(ncf.demo(200, 120, 4000, repeats=0.5), tmp_path / "shop", horizon="4w", **small)
    with serving(tmp_path / "shop", *item_files) as client:
        require_the_commands_answers(client, command, tmp_path / "shop", item_files, tmp_path)
    shutil.rmtree(tmp_path / "shop/reranker")
    with pytest.raises(ncf.StorageError, match="lacks its re-ranker"):
        loading.load(tmp_path / "shop", Custom(), Devices.take(1), to_serve=True)


def test_only_the_page_and_the_health_checks_need_no_key(service):
    assert service.while_loading == [200, 503]
    paths = [*service.get("/openapi.json").json()["paths"], "/", "/page/other", "/openapi.json", "/other"]
    for key in ("", "secre", "secret2"):
        statuses = {path: service.get(path, headers={"X-API-Key": key}).status_code for path in paths}
        assert {path for path in paths if statuses[path] != 401} == {"/", "/health/live", "/health/ready"}
    assert {LISTS, "/v1/similar", "/v1/users/{id}/history", "/metrics"} < set(paths)
    for value, status in {
        "Bearer secret": 200,
        "bearer secret": 200,
        "Bearer x": 401,
        "Basic secret": 401,
    }.items():
        assert (
            service.get("/metrics", headers={"X-API-Key": "", "Authorization": value}).status_code == status
        )


def test_another_host_needs_a_key(command, trained, monkeypatch):
    monkeypatch.setattr(socket, "create_server", None)
    monkeypatch.setenv("NCF_API_KEY", " ")
    for host in ("0.0.0.0", "::", "", "shop.example"):
        status, _, error = command("serve", trained(), "--host", host)
        assert status == 2
        assert "NCF_API_KEY" in error


def test_a_first_run_that_cannot_be_loaded_or_a_port_in_use_is_an_error(command, service, tmp_path):
    for port, cause in ((0, "not a run folder"), (service.base_url.port, "Cannot listen")):
        status, _, error = command("serve", tmp_path, "--port", port)
        assert status == 2
        assert cause in error


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"k": 101}, 422),
        ({"k": 0}, 422),
        ({"user": 1.5}, 422),
        ({"user": "\ud800"}, 422),
        ({"\ud800": 1}, 422),
        ({"history": ["i1"] * 1001}, 422),
        ({"history": [{"item": "i1", "time": float("nan")}]}, 422),
        ({"history": "clicks.csv"}, 422),
        ({"allow": "stock"}, 422),
        ({"where": {"colour": ["red"]}}, 422),
        ({"where": {"brand": []}}, 422),
        ({"cap": {"brand": 10**30}}, 422),
        ({"user": "u" * 300_000}, 413),
        ({"history": [{"item": "i1", "event": f"type {n}", "time": n} for n in range(1000)]}, 200),
        ({"where": {"Brand": "none of them"}, "cap": {"tags": 1}, "explain": True}, 200),
    ],
)
def test_bad_input_gets_a_message(service, body, status):
    response = service.post(LISTS, content=json.dumps(body), headers={"Content-Type": "text/plain"})
    assert response.status_code == status
    assert ("detail" in response.text) == (status == 422) or status == 413
    assert not re.search("--where|--cap|function-", response.text)


def test_a_filter_takes_numbers_and_says_which_value_no_item_has(service):
    def ask(**where):
        return service.post(LISTS, json={"user": "u3", "where": where}).json() | {"id": None}

    assert ask(size=[39.5]) == ask(size="39.5") != ask(size=40) == ask(size=[40.0]) == ask(size=["40"])
    assert ask(size=39.5).keys() == {"id", "items", "source", "run"}
    assert {int(row["item"][1:]) % 2 for row in ask(size=39.5)["items"]} == {1}
    warned = {"warnings": ["No item has 'books' as its 'brand'."]}
    assert ask(brand=["b1", "books"]) == ask(brand="b1") | warned
    assert ask(brand="books") == ask(brand="b1") | warned | {"items": []}
    assert ask(brand=[])["detail"].startswith("where has no value for 'brand'")


def test_answers_and_errors_are_as_the_schema_describes_them(service):
    schema, history = service.get("/openapi.json").json(), "/v1/users/{id}/history"
    for route, status, response in [
        (LISTS, 200, service.post(LISTS, json={"where": {"brand": ["b1", "x"]}, "explain": True})),
        (LISTS, 401, service.post(LISTS, json={}, headers={"X-API-Key": ""})),
        (LISTS, 413, service.post(LISTS, json={"user": "u" * 300_000})),
        (LISTS, 413, service.post(LISTS, content=iter([b" " * 300_000]))),
        (LISTS, 422, service.post(LISTS, json={"k": 101})),
        (LISTS, 422, service.post(LISTS, json={"history": [None]})),
        ("/v1/similar", 404, service.post("/v1/similar", json={"item": "other"})),
        (history, 200, service.get("/v1/users/u1/history")),
        (history, 404, service.get("/v1/users/other/history")),
        (history, 422, service.get(f"/v1/users/{'u' * 5000}/history")),
        ("/metrics", 401, service.get("/metrics", headers={"X-API-Key": ""})),
    ]:
        assert response.status_code == status
        assert "uuuu" not in response.text
        forms = schema["paths"][route][response.request.method.lower()]["responses"][str(status)]["content"]
        kind = response.headers["content-type"].partition(";")[0]
        content = response.json() if kind == "application/json" else response.text
        jsonschema.validate(content, forms[kind]["schema"] | {"components": schema["components"]})
    assert "503" in schema["paths"]["/health/ready"]["get"]["responses"]


def test_head_is_answered_and_a_trailing_slash_is_not_redirected(service):
    assert [service.head(f"/health/{name}").status_code for name in ("live", "ready")] == [200, 200]
    assert service.get("/health/live/").status_code == 404


def test_a_failed_load_is_counted_from_zero(service):
    assert 'ncf_loads_total{result="failed"} 0.0' in service.get("/metrics").text


def test_no_request_is_traced(monkeypatch):
    started = []

    class Tracer(trace.NoOpTracer):
        def start_span(self, name, *arguments, **options):
            started.append(name)
            return super().start_span(name, *arguments, **options)

    monkeypatch.setattr(trace, "_TRACER_PROVIDER", SimpleNamespace(get_tracer=lambda *_, **__: Tracer()))

    async def ask(routes):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(routes)) as client:
            await client.get("http://localhost/v1/users/u1/history")

    asyncio.run(ask(app.build(SimpleNamespace(answers=None, metrics=Metrics()), ServerConfig(), None)))
    assert not started
    asyncio.run(ask(FastAPI()))
    assert started


def test_ids_are_neither_files_nor_labels_nor_in_the_log(service, tmp_path):
    (path := tmp_path / "clicks.csv").write_text("user,item\nmarker,i5\n")
    before = metric(service, "ncf_lists_total", source="popular")
    assert service.post(LISTS, json={"user": "marker", "history": [str(path)]}).json()["source"] == "popular"
    assert service.get("/v1/users/marker%2F%0D/history").status_code == 404
    assert service.post("/v1/similar", json={"item": "marker"}).status_code == 404
    assert service.get("/marker").status_code == 404
    assert "marker" not in service.get("/metrics").text + service.log.read_text()
    assert metric(service, "ncf_lists_total", source="popular") == before + 1
    assert metric(service, "ncf_requests_total", route="/v1/users/{id}/history", status="404") >= 1
    assert metric(service, "ncf_model_age_seconds") > 0


def test_overload_gets_503_at_once(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(Answers, "similar", lambda *_: {"waited": release.wait(30)})
    routes = app.build(
        SimpleNamespace(answers=object(), metrics=Metrics()), ServerConfig(max_pending=3), None
    )

    async def statuses():
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(routes), base_url="http://localhost"
        ) as client:
            calls = asyncio.as_completed([client.post("/v1/similar", json={"item": "i1"}) for _ in range(8)])
            refused = [await next(calls) for _ in range(5)] + [await client.get("/health/ready")]
            release.set()
            return [response.status_code for response in refused + [await call for call in calls]]

    assert asyncio.run(statuses()) == [503] * 5 + [200] * 4


@pytest.mark.parametrize(("settings", "approximate"), [({}, None), ({}, 0.9), (NEXT, None)])
def test_after_the_warm_up_a_request_compiles_opens_and_locks_nothing(
    trained, settings, approximate, item_files, compilations, monkeypatch
):
    model, run = loading.load(trained(**settings), Custom(), Devices.take(1), to_serve=True)
    answers = Answers("run", run, RulesReader(model, run.config).read({"items": item_files[1]}), approximate)
    answers.warm_up(100)
    compilations.clear()
    monkeypatch.setattr(duckdb, "connect", None)
    odd = [{"item": " i1\n", "time": 5}, {"item": "i2", "time": 1000 * NOW, "event": "view"}, 7]
    with ThreadPoolExecutor(1) as pool, DEVICES:
        for user, history in itertools.product(["u1", "u7", None], [[], odd, list(model.split.items)[:90]]):
            query = ListQuery(
                user=user, history=history, k=37, explain=True, refit_users=bool(history), **RULES
            )
            assert pool.submit(answers.recommendations, query).result(30)["items"]
        assert pool.submit(answers.similar, SimilarQuery(item="i9", k=3)).result(30)["items"]
    assert not compilations


def test_a_damaged_run_is_not_served(trained, tmp_path):
    run = tmp_path / "run"
    for name, spoil in {
        "data/items.text.npy": damage,
        "data/train.times.npy": damage,
        "data/train.items.npy": lambda path: path.write_bytes(path.read_bytes()[:-4]),
        "checkpoints": lambda path: damage(max(path.glob("*/checkpoint.json"))),  # an earlier one is sound
    }.items():
        spoil(shutil.copytree(trained(), run, dirs_exist_ok=True) / name)
        with pytest.raises(ncf.StorageError, match="damaged"):
            loading.load(run, Custom(), Devices.take(1), to_serve=True)


def test_an_unfinished_run_is_not_served(log, small, tmp_path):
    def check(epoch):
        if epoch["epoch"] == 3:
            with pytest.raises(ncf.StorageError, match="not finished"):
                loading.load(tmp_path / "run", Custom(), Devices.take(1), to_serve=True)
            checked.append(epoch)

    checked = []
    ncf.train(log, tmp_path / "run", on_epoch=check, **small)
    assert checked


@pytest.mark.slow
def test_eight_clients_lose_no_request_across_switches_a_damaged_run_and_sigterm(
    serving, trained, until, tmp_path
):
    runs, link, stock = [trained(), trained(seed=1)], tmp_path / "current", tmp_path / "stock"
    damage(shutil.copytree(runs[0], tmp_path / "damaged") / "data/users.text.npy")
    stock.write_text("\n".join(f"i{n}" for n in range(120)))
    point(link, runs[0])
    queries, stop = [{"user": "u1"}, {"history": ["i5", "i40"]}], threading.Event()
    models = {run.name: ncf.load(run, devices=1) for run in runs}
    expected = {
        name: [model.recommend("u1")["item"], model.recommend(history=["i5", "i40"])["item"]]
        for name, model in models.items()
    }
    with serving(link, "--allow", stock) as client, ThreadPoolExecutor(8) as pool:

        def ask(number):
            served = set()
            while not stop.wait(0.02):
                answer = client.post(LISTS, json=queries[number % 2]).raise_for_status().json()
                assert [row["item"] for row in answer["items"]] == expected[answer["run"]][number % 2]
                served.add(answer["run"])
            return served

        def answer():
            return client.post(LISTS, json=queries[0]).json()

        clients = [pool.submit(ask, number) for number in range(8)]
        try:
            for switch in range(1, 11):
                if switch == 6:
                    point(link, tmp_path / "damaged")
                    until(lambda: metric(client, "ncf_last_load_failed"))
                    until(lambda: "users.text.npy is damaged" in client.log.read_text())
                point(link, run := runs[switch % 2])
                until(
                    lambda run=run: (
                        metric(client, "ncf_last_load_failed") == 0 and answer()["run"] == run.name
                    )
                )
        finally:
            stop.set()
        assert [each.result() for each in clients] == [set(models)] * 8

        point(link, tmp_path / "damaged")
        stock.write_text("i100\n")
        until(lambda: [row["item"] for row in answer()["items"]] == ["i100"])
        point(link, runs[0])
        until(lambda: metric(client, "ncf_last_load_failed") == 0)
        stock.write_text("")
        until(lambda: "leaves no item" in client.log.read_text())
        failures = metric(client, "ncf_loads_total", result="failed")
        stock.unlink()
        until(lambda: metric(client, "ncf_loads_total", result="failed") > failures)

        with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
            head = f"POST {LISTS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\nExpect: 100-continue\r\n\r\n"
            connection.sendall(head.encode())
            assert b"100 Continue" in connection.recv(1000)
            client.process.terminate()
            with pytest.raises(subprocess.TimeoutExpired):
                client.process.wait(1)
            connection.sendall(b"{}")
            assert b'"i100"' in b"".join(iter(lambda: connection.recv(1000), b""))
        assert client.process.wait(30) == -signal.SIGTERM
