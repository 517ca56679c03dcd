"""Downloads, from a server on loopback."""

import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import requests

from ncf_jax import files
from ncf_jax.config.data import ReadConfig
from ncf_jax.errors import DataError
from ncf_jax.readers import movielens
from ncf_jax.readers.reading import read


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(self.server.length))
        self.end_headers()
        self.wfile.write(self.server.body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("ml-1m/ratings.dat", "1::10::5::978300760\n1::11::3::978302109\n")
        archive.writestr("ml-1m/users.dat", "1::F::1::10::48067\n")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.length, server.status, server.requests = buffer.getvalue(), buffer.tell(), 200, []
        monkeypatch.setitem(movielens.CHECKSUMS, "ml-1m", hashlib.sha256(server.body).hexdigest())
        monkeypatch.setenv("NCF_MOVIELENS_URL", f"http://127.0.0.1:{server.server_port}/sets")
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_one_download_serves_until_the_cache_is_damaged(server, capsys):
    data = read("ml-1m", ReadConfig())
    assert (data.source, list(data.items)) == ("ml-1m", ["10", "11"])
    assert "licence" in capsys.readouterr().err
    assert "licence" in read("ml-1m", ReadConfig()).describe()
    assert server.requests == ["/sets/ml-1m.zip"]
    (files.cache_folder() / "ml-1m.zip").write_bytes(server.body[:-1])
    assert read("ml-1m", ReadConfig()).fingerprint() == data.fingerprint()
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"status": 404}, "404"),
        ({"length": 10_000}, "Connection broken"),
        ({"body": b"Sign in", "length": 7}, "checksum"),
    ],
)
def test_a_bad_download_is_not_kept(server, change, message):
    vars(server).update(change)
    with pytest.raises(DataError, match=f"{message}.*give the path of that file"):
        read("ml-1m", ReadConfig())
    assert not list(files.cache_folder().iterdir())


def test_offline(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(DataError, match="Cannot download ml-1m.*demo set"):
        read("ml-1m", ReadConfig())


def test_an_untrusted_certificate_is_not_called_offline(monkeypatch):
    def refuse(*arguments, **options):
        raise requests.exceptions.SSLError("certificate verify failed")

    monkeypatch.setattr("requests.get", refuse)
    with pytest.raises(DataError, match="SSL_CERT_FILE") as caught:
        read("ml-1m", ReadConfig())
    assert "online" not in str(caught.value)


def test_a_local_file_of_that_name_comes_first(server, write):
    write("user,item\na,b\n", "ml-1m")
    assert list(read("ml-1m", ReadConfig()).users) == ["a"]
    assert not server.requests


def test_an_unknown_name_lists_the_known_ones(server):
    with pytest.raises(DataError, match="ml-10m does not exist.*ml-100k, ml-1m"):
        read("ml-10m", ReadConfig())
    assert not server.requests
