import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import pytest


@pytest.fixture(scope="session")
def until():
    """`until(condition)` waits for it, and gives its value."""

    def wait(condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return value

    return wait


@pytest.fixture(scope="session")
def serving(tmp_path_factory, until):
    """`with serving(run, *flags)` runs `ncf serve`, and gives a client with its `process` and `log`."""

    @contextmanager
    def serve(*arguments, key=""):
        log = tmp_path_factory.mktemp("service") / "log"
        command = [sys.executable, "-m", "ncf_jax", "serve", *arguments, "--port", 0, "--poll-seconds", 0.05]
        with log.open("w") as file:
            process = subprocess.Popen(
                list(map(str, command)), stderr=file, env=os.environ | {"NCF_API_KEY": key}
            )

        def logged(pattern):
            assert process.poll() is None, log.read_text()
            return re.search(pattern, log.read_text())

        try:
            url = until(lambda: logged(r"http://127\.0\.0\.1:\d+"))[0]
            with httpx.Client(
                base_url=url, headers={"X-API-Key": key}, trust_env=False, timeout=60
            ) as client:
                client.process, client.log = process, log
                client.while_loading = [
                    client.get(f"/health/{name}").status_code for name in ("live", "ready")
                ]
                until(lambda: logged("Serving"))
                yield client
        finally:
            process.kill()
            process.wait()

    return serve


@pytest.fixture(scope="session")
def item_files(tmp_path_factory):
    """The flags of a catalogue with titles, of a stock list and of a block list, for the items of `log`."""
    folder = tmp_path_factory.mktemp("items")
    tags = ["|".join(f"t{d}" for d in (2, 3, 5) if n % d == 0) for n in range(120)]
    sizes = ["40", "39.5"] * 60
    rows = [
        f"i{n},<img src=x onerror=document.title=1>Thing {n},b{n % 7},{tags[n]},{sizes[n]}"
        for n in range(120)
    ]
    (folder / "items.csv").write_text("\n".join(["item,title,brand,tags,size", *rows]))
    (folder / "stock").write_text("\n".join(f"i{n}" for n in range(120) if n % 11))
    (folder / "block").write_text("i1\ni2\ni3\n")
    names = {"--item-features": "items.csv", "--titles": "items.csv", "--allow": "stock", "--block": "block"}
    return [part for flag, name in names.items() for part in (flag, folder / name)]


@pytest.fixture(scope="session")
def service(serving, trained, item_files):
    with serving(trained(), *item_files, key="secret") as client:
        yield client
