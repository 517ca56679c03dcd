"""The page in Chromium, which its driver steers through the WebDriver protocol."""

import os
import re
import shutil
import signal
import socket
import subprocess

import httpx
import pandas as pd
import pytest

import ncf_jax as ncf

pytestmark = pytest.mark.slow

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
# The manual's recipe under /shop, and under /down a page whose service the proxy cannot reach.
CADDYFILE = """{{
    admin off
    persist_config off
}}
http://127.0.0.1:{port} {{
    bind 127.0.0.1
    redir /shop /shop/
    handle_path /shop/* {{
        reverse_proxy 127.0.0.1:{service}
    }}
    handle_path /down/* {{
        reverse_proxy /v1/* unix/{folder}/nothing
        reverse_proxy 127.0.0.1:{service}
    }}
}}
"""


class Page:
    def __init__(self, post, until):
        self.post, self.until = post, until

    def open(self, url, width=1280, height=800):
        """As in a new tab, without a key."""
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.post("goog/cdp/execute", cmd="Emulation.setDeviceMetricsOverride", params=size)
        self.post("url", url="about:blank")
        self.post("url", url=str(url))
        self.evaluate("sessionStorage.clear()")
        self.post("refresh")

    def evaluate(self, expression):
        return self.post("execute/sync", script=f"return {expression}", args=[])

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll('{selector}')].map(node => node.textContent)")

    def wait_for(self, selector, expected):
        self.until(lambda: self.texts(selector) == expected, 60)

    def wait_for_list(self, service, **query):
        """Gives the ids of the service's own list for this query, once the page shows that."""
        rows = service.post("/v1/recommendations", json=query).raise_for_status().json()["items"]
        assert rows
        self.wait_for("main[aria-busy=false] #items .title", [row.get("title", row["item"]) for row in rows])
        return [row["item"] for row in rows]

    def find(self, selector):
        return self.post("element", using="css selector", value=selector)

    def act(self, selector, action="click", **arguments):
        (element,) = self.find(selector).values()
        self.post(f"element/{element}/{action}", **arguments)

    def type(self, selector, text):
        self.act(selector, "clear")
        self.act(selector, "value", text=text)

    def unlock(self, key="secret"):
        self.until(lambda: self.is_in_view("#key"))
        self.type("#key", key + ENTER)

    def is_in_view(self, selector):
        box = self.evaluate(f"document.querySelector('{selector}').getBoundingClientRect()")
        width, height = self.evaluate("[innerWidth, innerHeight]")
        return 0 <= box["top"] < box["bottom"] <= height and 0 <= box["left"] < box["right"] <= width


@pytest.fixture(scope="module")
def page(tmp_path_factory, until):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("chromium and chromedriver are not on the PATH")
    folder = tmp_path_factory.mktemp("browser")
    options = {"binary": chromium, "args": [*FLAGS, f"--user-data-dir={folder / 'profile'}"]}
    with (folder / "log").open("w") as log, subprocess.Popen([driver, "--port=0"], stdout=log) as process:
        try:
            port = until(lambda: re.search(r"successfully on port (\d+)", (folder / "log").read_text()))[1]
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client:

                def post(path, **arguments):
                    response = client.post(path, json=arguments)
                    assert response.is_success, response.text
                    return response.json()["value"]

                started = post("/session", capabilities={"alwaysMatch": {"goog:chromeOptions": options}})
                session = f"/session/{started['sessionId']}"
                yield Page(lambda command, **arguments: post(f"{session}/{command}", **arguments), until)
                client.delete(session)
        finally:
            process.terminate()


@pytest.fixture
def proxy(service, tmp_path, until):
    """The address of Caddy, before the service."""
    if not (caddy := shutil.which("caddy")):
        pytest.skip("caddy is not on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (tmp_path / "Caddyfile").write_text(
        CADDYFILE.format(port=port, service=service.base_url.port, folder=tmp_path)
    )
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen([caddy, "run"], cwd=tmp_path, stderr=log, env={"HOME": str(tmp_path)}) as process,
    ):
        try:
            until(lambda: "serving initial configuration" in (tmp_path / "log").read_text(), 30)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def action(label, row=1, among="items"):
    return f'#{among} > li:nth-child({row}) [aria-label^="{label}:"]'


def test_the_key_is_asked_for_and_survives_a_reload_outside_the_address(page, service):
    page.open(service.base_url)
    page.wait_for("#error", ["The service needs its key."])
    page.unlock("wröng €")
    page.wait_for("#error", ["The service refused this key."])
    assert not page.texts("li")
    page.unlock(" secret ")
    user = page.until(lambda: re.fullmatch(r"#user=(u\d+)", page.evaluate("location.hash")))[1]
    page.wait_for_list(service, user=user)
    page.post("refresh")
    page.wait_for_list(service, user=user)
    assert "secret" not in page.evaluate("location.href")
    page.act("#draw")
    page.until(lambda: page.evaluate("location.hash") != f"#user={user}")


def test_a_double_click_adds_one_event_which_can_be_undone(page, service):
    page.open(service.base_url.copy_with(fragment="user=&refit_users=1"))
    page.unlock()
    page.wait_for_list(service)
    page.type("#user", f" u3 {ENTER}")
    before = page.wait_for_list(service, user="u3")
    stored = [event["title"] for event in service.get("/v1/users/u3/history").json()["history"]][::-1]
    assert page.texts("#history .title") == stored
    assert any("Goes with <img" in text for text in page.texts(".reason"))

    click = [{"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}]
    move = {"type": "pointerMove", "x": 0, "y": 0, "origin": page.find(action("Add"))}
    steps = [move, *click, {"type": "pause", "duration": 150}, *click]
    page.post("actions", actions=[{"type": "pointer", "id": "mouse", "actions": steps}])
    page.wait_for_list(service, user="u3", history=before[:1], refit_users=True)
    assert page.texts("#history .title")[1:] == stored
    page.act("#undo")
    page.wait_for_list(service, user="u3")
    assert page.texts("#history .title") == stored
    assert page.evaluate("[document.images.length, document.title]") == [0, "ncf_jax recommendations"]


def test_every_control_reaches_the_request_and_the_address(page, service):
    query = {"user": "u3"}

    def expect(**fields):
        query.update(fields)
        return page.wait_for_list(service, **query)

    def pick(number, label):
        page.type("#search", f"THING {number}")
        page.until(lambda: "".join(page.texts("#found .title")[:1]).endswith(f"Thing {number}"))
        page.act(action(label, among="found"))

    page.open(service.base_url.copy_with(fragment="user=u3"))
    page.unlock()
    first = expect()[0]
    page.act(action("Hide"))
    expect(exclude=[first])
    page.act("#keep_seen")
    expect(keep_seen=True)
    page.act("#novelty", "value", text="\ue010")  # End
    expect(novelty=1)
    page.act("#boost button")
    expect(boost={"brand": {"b0": 3}})
    page.act("#cap button")
    expect(cap={"brand": 2})
    page.act("#feature option:nth-child(2)")
    page.act("#where button")
    expect(where={"tags": "t2"})
    pick(118, "Pin")
    assert expect(pin=["i118"])[0] == "i118"
    pick(57, "Cart")
    expect(cart=["i57"])
    page.open(page.evaluate("location.href"))
    page.unlock()
    expect()
    assert len(page.texts("#chips li")) == 6
    pick(58, "Allow")
    assert expect(allow=["i58"]) == ["i58"]
    page.act("#reset")
    page.wait_for_list(service, user="u3")


def test_on_a_phone_a_new_list_and_an_error_are_in_view(page, service):
    page.open(service.base_url.copy_with(fragment="user=u3&k=30"), width=360, height=640)
    page.unlock()
    listed = page.wait_for_list(service, user="u3", k=30)
    page.act(action("Hide", 25))
    page.wait_for_list(service, user="u3", k=30, exclude=[listed[24]])
    assert page.is_in_view("#items li")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.evaluate("location.hash += '&where.colour=red'")
    page.until(lambda: "colour" in page.texts("#error")[0])
    assert page.is_in_view("#error")
    assert not page.texts("#items li")
    page.act("#chips button")
    page.wait_for_list(service, user="u3", k=30, exclude=[listed[24]])


def test_behind_a_proxy_with_a_prefix(page, service, proxy):
    page.open(f"{proxy}/shop#user=u3")
    page.unlock()
    page.wait_for_list(service, user="u3")
    fetched = page.evaluate("performance.getEntriesByType('resource').map(entry => entry.name)")
    assert {url.startswith(f"{proxy}/shop/") for url in fetched} == {True}
    page.open(f"{proxy}/down/")
    page.wait_for("#error", ["The proxy cannot reach the service (502). The page keeps trying."])


def test_a_service_that_switches_hangs_and_stops(page, serving, trained, log, small, tmp_path):
    pairs, link = log.pairs, tmp_path / "current"
    events = pd.DataFrame({"user": log.users.ids(pairs.users()), "item": log.items.ids(pairs.items)})
    events = events.assign(time=pairs.times // 10**6, event=["view", "buy"] * (len(pairs) // 2), rating=2.5)
    ncf.train(
        events, tmp_path / "tonight", **small | {"preset": "fast", "seed": 1, "events": ["view", "buy"]}
    )
    link.symlink_to(trained())
    with serving(link) as service:
        page.open(service.base_url.copy_with(fragment="user=u3"))
        old = page.wait_for_list(service, user="u3")
        link.with_suffix(".new").symlink_to(tmp_path / "tonight")
        link.with_suffix(".new").replace(link)
        page.wait_for("#notice", [f"The service switched from {trained().name} to tonight."])
        new = page.wait_for_list(service, user="u3")
        assert new != old
        assert re.search("(view|buy) · value 2.5", page.texts("#history small")[0])

        service.process.send_signal(signal.SIGSTOP)
        page.act(action("Add view"))
        page.wait_for("#status", ["No answer"])
        assert page.texts("#notice, #items li") == [f"The click on {new[0]} did not count."]
        service.process.send_signal(signal.SIGCONT)
        page.wait_for_list(service, user="u3")
        page.act(action("Add view", 2))
        page.wait_for("#history .added small", ["added here · view"])
        assert page.evaluate("location.hash") == f"#user=u3&event.view={new[1]}"

        service.process.kill()
        page.wait_for("#status", ["Unreachable"])
        page.type("#user", f"u4{ENTER}")
        assert page.texts("#list-title, .rows li") == ["For user u4"]
