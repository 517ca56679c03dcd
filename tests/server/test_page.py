"""The page in Chromium, which its driver steers through the WebDriver protocol."""

import os
import re
import shutil
import subprocess

import httpx
import pytest

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *["--no-sandbox"] * (os.geteuid() == 0),
]
ENTER = "\ue007"


@pytest.fixture
def browser(tmp_path, until):
    """`browser(command, **arguments)` gives the command's value."""
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("chromium and chromedriver are not on the PATH")
    options = {"binary": chromium, "args": [*FLAGS, f"--user-data-dir={tmp_path / 'profile'}"]}
    with (tmp_path / "log").open("w") as log, subprocess.Popen([driver, "--port=0"], stdout=log) as process:
        try:
            port = until(lambda: re.search(r"successfully on port (\d+)", (tmp_path / "log").read_text()))[1]
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client:

                def post(path, **arguments):
                    return client.post(path, json=arguments).raise_for_status().json()["value"]

                session = post("/session", capabilities={"alwaysMatch": {"goog:chromeOptions": options}})[
                    "sessionId"
                ]
                yield lambda command, **arguments: post(f"/session/{session}/{command}", **arguments)
                client.delete(f"/session/{session}")
        finally:
            process.terminate()


@pytest.mark.slow
def test_a_click_joins_the_history_and_changes_the_list(browser, service, until):
    def act(selector, action, **arguments):
        (element,) = browser("element", using="css selector", value=selector).values()
        browser(f"element/{element}/{action}", **arguments)

    def script(expression):
        return browser("execute/sync", script=f"return {expression}", args=[])

    def texts(selector):
        return script(
            f"[...document.querySelectorAll('{selector}')].map(node => node.firstChild?.textContent ?? '')"
        )

    def listed(**query):
        return service.post("/v1/recommendations", json=query).json()["items"]

    browser("url", url=str(service.base_url))
    until(lambda: texts("#status") == ["Enter the service's key."])
    assert not texts("li")
    act("#key", "value", text="secret")
    act("#user", "value", text=f"u3{ENTER}")
    before = listed(user="u3")
    until(lambda: texts("#items button") == [row["title"] for row in before])
    stored = [event["title"] for event in service.get("/v1/users/u3/history").json()["history"]][::-1]
    assert texts("#history div") == stored
    assert any("goes with <img" in text for text in texts("#items small"))

    act("#items button", "click")
    after = listed(user="u3", history=[before[0]["item"]])
    assert after != before
    until(lambda: texts("#items button") == [row["title"] for row in after])
    assert texts("#history div") == [before[0]["title"], *stored]
    assert script("[document.images.length, document.title]") == [0, "ncf_jax recommendations"]
    fetched = script("performance.getEntriesByType('resource').map(entry => entry.name)")
    assert all(url.startswith(str(service.base_url)) for url in fetched)
