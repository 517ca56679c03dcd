"""A service without a key: which hosts it answers, slow clients, and files that change under it."""

import shutil
import socket
import time
from contextlib import ExitStack, suppress

import pytest

import ncf_jax as ncf

LISTS = "/v1/recommendations"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, item_files, small):
    folder = shutil.copytree(item_files[1].parent, tmp_path_factory.mktemp("served") / "files")
    ncf.train(ncf.demo(200, 120, 4000, repeats=0.5), folder / "run", horizon="4w", **small)
    return folder


@pytest.fixture(scope="module")
def client(serving, folder, item_files):
    flags = [part if isinstance(part, str) else folder / part.name for part in item_files]
    hosts = ["--allowed-host", "shop.example", "--allowed-host", "*.proxy.example"]
    with serving(folder / "run", *flags, *hosts, "--request-seconds", 1) as client:
        yield client


def test_only_its_own_hosts_and_the_allowed_ones_are_answered(client, service, command):
    own = ["localhost:8000", "127.0.0.1", socket.gethostname(), "Shop.example:443", "a.proxy.example"]
    for host in [*own, "other.example", "localhost.other.example", "proxy.example"]:
        response = client.get("/v1/users/u1/history", headers={"Host": host})
        assert (response.status_code, "item" in response.text) == (
            (200, True) if host in own else (400, False)
        )
    assert (
        service.get("/v1/users/u1/history", headers={"Host": "other.example"}).status_code == 200
    )  # by its key
    for wrong in ("https://shop.example", "shop.example:443", "shop*"):
        assert "without a scheme or a port" in command("serve", "run", "--allowed-host", wrong)[2]


def test_a_request_that_never_ends_gets_408_and_is_closed(client):
    get = b"GET /health/live HTTP/1.1\r\nHost: localhost\r\n"
    post = b"POST /v1/recommendations HTTP/1.1\r\nHost: %s\r\nContent-Length: 500\r\n\r\n{"
    cases = {b"": [408], get: [408], post % b"localhost": [408], get + b"\r\n" + get: [200, 408]}
    cases[post % b"other.example"] = [400]
    with ExitStack() as stack:
        address = "127.0.0.1", client.base_url.port
        connections = [stack.enter_context(socket.create_connection(address, 30)) for _ in cases]
        for connection, start in zip(connections, cases, strict=True):
            connection.sendall(start)
        for connection, statuses in zip(connections, cases.values(), strict=True):
            answers = connection.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
            assert [int(answer[:3]) for answer in answers] == statuses
    assert "Traceback" not in client.log.read_text()


def test_the_deadline_is_for_each_request_and_dripping_does_not_extend_it(client):
    with socket.create_connection(("127.0.0.1", client.base_url.port), 30) as connection:
        for _ in range(12):
            connection.sendall(b"HEAD /health/live HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert connection.recv(1000).startswith(b"HTTP/1.1 200")
            time.sleep(0.1)
        sent = 0
        with suppress(ConnectionError):
            for sent in range(300):  # noqa: B007
                connection.sendall(b"G")
                time.sleep(0.1)
        assert sent < 299


def answers(client):
    queries = [{"user": "u1", "k": 100, "explain": True}, {"history": ["i5"], "where": {"brand": "b1"}}, {}]
    responses = [client.post(LISTS, json=query) for query in queries]
    responses += [client.post("/v1/similar", json={"item": "i5"}), client.get("/v1/users/u99/history")]
    return [response.raise_for_status().json() | {"id": None} for response in responses]


def is_stale(client):
    return "ncf_last_load_failed 1.0" in client.get("/metrics").text


def test_emptying_every_file_of_the_run_changes_no_answer(client, folder, until):
    before = answers(client)
    contents = {path: path.read_bytes() for path in (folder / "run").glob("*/**/*") if path.is_file()}
    for path in contents:
        path.write_bytes(b"")
    until(lambda: is_stale(client))
    assert answers(client) == before
    for path, content in contents.items():
        path.write_bytes(content)
    until(lambda: not is_stale(client))
    assert answers(client) == before


@pytest.mark.parametrize("name", ["stock", "block", "items.csv"])
def test_a_file_that_is_half_written_changes_no_answer(client, folder, until, name):
    before, lines = answers(client), (folder / name).read_bytes().splitlines(keepends=True)
    with (folder / name).open("wb", buffering=0) as file:
        file.writelines(lines[: len(lines) // 2])
        until(lambda: f"{name} is closed by the program" in client.log.read_text())
        assert answers(client) == before
        file.writelines(lines[len(lines) // 2 :])
    until(lambda: not is_stale(client))
    assert answers(client) == before
