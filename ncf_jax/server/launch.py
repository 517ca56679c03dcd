"""Starts the service: uvicorn in a thread of its own, and the watcher in this one, which gets the signals."""

import ipaddress
import os
import socket
import threading
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from ncf_jax import console, files
from ncf_jax.config.machine import DeviceConfig
from ncf_jax.config.serving import OWN_MODULES, ListConfig, ServerConfig
from ncf_jax.errors import ConfigError, require_extra

FILES = ("item_features", "titles", "allow", "block")
GRACE_SECONDS = 20


def serve(run: str, encoding: str | None = None, **flags: Any) -> NoReturn:
    config, key = ServerConfig.pick(flags), os.getenv("NCF_API_KEY", "").strip() or None
    if not (key or config.without_key or _is_loopback(config.host)):
        raise ConfigError(
            f"On --host {config.host} others could read every user's history. Set NCF_API_KEY to a secret that "
            "requests must bring, or add --without-key if something else guards the service."
        )
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        require_extra(module, "serve")
    import uvicorn

    from ncf_jax.parallel import processes
    from ncf_jax.server import app
    from ncf_jax.server.connection import Connection
    from ncf_jax.server.watcher import Watcher

    paths = {name: Path(flags[name]) for name in FILES if name in flags}
    modules = {name: flags[name] for name in OWN_MODULES if name in flags}
    watcher = Watcher(
        files.run_path(run), paths, encoding, ListConfig.pick(flags).approximate, config, modules
    )
    # There is no access log, since paths hold ids.
    settings = uvicorn.Config(
        app.build(watcher, config, key),
        http=partial(Connection, config.request_seconds),  # type: ignore[arg-type]
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    server = uvicorn.Server(settings)
    with _listening(config.host, config.port) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        host, port, *_ = listener.getsockname()
        thread.start()
        try:
            console.note(
                f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}, and loading {run}"
            )
            if not (key or config.allowed_host):
                console.note(
                    "It answers only this machine's own host names. Name a proxy's with --allowed-host."
                )
            watcher.watch(processes.start(DeviceConfig(devices=1)))
        finally:
            server.should_exit = True  # which finishes the requests in flight
            thread.join()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {host}: {error.strerror}. Choose another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer's body would wait 40 ms
    return listener
