"""The routes, and what stands before them: the key, the limits and the metrics."""

import asyncio
import hmac
import json
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import psutil
from fastapi import FastAPI, HTTPException, Request, Response, Security
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.security import APIKeyHeader, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ncf_jax import files
from ncf_jax.config.serving import ServerConfig
from ncf_jax.errors import NcfError
from ncf_jax.server import browsing
from ncf_jax.server.answers import Answers, Json, Method, UnknownIdError
from ncf_jax.server.list_log import ListLog
from ncf_jax.server.messages import MOST_BYTES, Error, Items, ListQuery, SimilarQuery
from ncf_jax.server.metrics import Metrics
from ncf_jax.server.watcher import Watcher
from ncf_jax.version import __version__

WITHOUT_KEY = (*browsing.PAGE_FILES, "/health/live", "/health/ready")
_NO_KEY = "Give the service's key in the header X-API-Key, or as Authorization: Bearer KEY."
MOST_THREADS = 4  # more would only wait for Python's lock


def build(watcher: Watcher, config: ServerConfig, key: str | None) -> ASGIApp:
    # The pages of /docs and /redoc would fetch scripts from elsewhere.
    app = FastAPI(
        title="ncf_jax",
        responses=_errors(400, 408),
        version=__version__,
        docs_url=None,
        redoc_url=None,
        max_body_size=MOST_BYTES,
        strict_content_type=False,
        redirect_slashes=False,  # which would send the client to whatever its Host header says
        telemetry={"tracing": False, "logs": False},  # they would record the ids
    )
    pool, pending = ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)), 0
    # These are for OpenAPI alone.
    schemes = APIKeyHeader(name="X-API-Key", auto_error=False), HTTPBearer(auto_error=False)
    keyed = [Security(scheme) for scheme in schemes if key]

    log = ListLog(files.local_path(config.log_lists), watcher.metrics.unlogged) if config.log_lists else None

    def ready() -> Answers:
        if watcher.answers is None:
            raise HTTPException(503, "The model is still loading.", {"Retry-After": "1"})
        return watcher.answers

    async def answer(method: Method, query: Any, k: int = 1) -> Json:
        nonlocal pending
        if k > config.max_k:
            raise HTTPException(422, f"k must be at most {config.max_k}, the service's --max-k.")
        if pending >= config.max_pending:
            raise HTTPException(503, "Too many requests are in progress.", {"Retry-After": "1"})
        pending += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, method, ready(), query)
        except NcfError as error:
            cause = str(error).removeprefix("--")  # a request's fields have the names of the flags
            raise HTTPException(404 if isinstance(error, UnknownIdError) else 422, cause) from None
        finally:
            pending -= 1

    def logged(method: Method) -> Method:
        return partial(log.record, method) if log else method

    @app.post(
        "/v1/recommendations", response_model=Items, dependencies=keyed, responses=_errors(401, 413, 422, 503)
    )
    async def recommendations(query: ListQuery) -> Response:
        """The best items for a known user, or for a visitor with a history."""
        listed = await answer(logged(Answers.recommendations), query, query.k)
        watcher.metrics.lists.labels(listed["source"]).inc()
        return _json(listed)

    @app.post(
        "/v1/similar", response_model=Items, dependencies=keyed, responses=_errors(401, 404, 413, 422, 503)
    )
    async def similar(query: SimilarQuery) -> Response:
        """An item's nearest others."""
        return _json(await answer(logged(Answers.similar), query, query.k))

    app.include_router(browsing.page)
    app.include_router(
        browsing.router(answer, config), dependencies=keyed, responses=_errors(401, 404, 422, 503)
    )

    @app.get("/health/live")
    async def health_live() -> dict[str, str]:
        return {"status": "live"}

    @app.get("/health/ready", responses=_errors(503))
    async def health_ready() -> dict[str, str]:
        """503 until every kind of request is compiled."""
        ready()
        return {"status": "ready"}

    @app.get("/metrics", response_class=Response, dependencies=keyed, responses=_errors(401))
    async def metrics() -> Response:
        return Response(generate_latest(watcher.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        """Without the input, which FastAPI would send back and which need not be valid JSON."""
        faults = [{name: fault[name] for name in ("loc", "msg", "type")} for fault in error.errors()[:10]]
        return _json({"detail": faults}, 422)

    if not key:  # or any web page could read the histories, once its own name resolves to this machine
        hosts = [*_own_hosts(config.host), *(config.allowed_host or ())]
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=hosts, www_redirect=False)
    return _guarded(app, key, watcher.metrics)


def _own_hosts(host: str) -> list[str]:
    """The names and addresses of this machine, as a Host header has them."""
    addresses = (address for card in psutil.net_if_addrs().values() for address in card)
    found = [own.address for own in addresses if own.family in (socket.AF_INET, socket.AF_INET6)]
    return [
        f"[{name}]" if ":" in name else name for name in ("localhost", socket.gethostname(), host, *found)
    ]


def _errors(*statuses: int) -> dict[int | str, Json]:
    """For OpenAPI. Starlette words a wrong host and a large body in plain text."""
    text = {"content": {"text/plain": {"schema": {"type": "string"}}}}
    return {status: {"model": Error} | (text if status in (400, 413) else {}) for status in statuses}


def _guarded(app: ASGIApp, key: str | None, metrics: Metrics) -> ASGIApp:
    """Checks the key before any of a body is read, and measures every request."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        started, status, headers = time.perf_counter(), 500, dict(scope["headers"])
        headers.pop(b"content-type", None)  # a body is JSON, also where `curl -d` calls it a form
        scope["headers"] = list(headers.items())

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        is_open = not key or scope["path"] in WITHOUT_KEY
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        given = headers.get(b"x-api-key", b""), token if scheme.lower() == b"bearer" else b""
        may_pass = is_open or any(hmac.compare_digest(text, os.fsencode(key or "")) for text in given)
        handler = app if may_pass else _json({"detail": _NO_KEY}, 401, {"WWW-Authenticate": "Bearer"})
        try:
            await handler(scope, receive, noting_status)
        finally:
            route = getattr(scope.get("route"), "path_format", "other")
            metrics.requests.labels(route, status).inc()
            metrics.seconds.labels(route).observe(time.perf_counter() - started)

    return guarded


def _json(content: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, media_type="application/json")
