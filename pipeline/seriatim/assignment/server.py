"""Serve a router over HTTP, with a bearer token, audit lines, metrics and a clean shutdown."""

import asyncio
import hmac
import logging
import os
import socket
import time
import traceback
from collections.abc import Callable, Iterator

import sqlalchemy as sql
import uvicorn
from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import seriatim
from seriatim.assignment import endpoints
from seriatim.assignment.endpoints import refusal
from seriatim.assignment.router import AsyncRouter
from seriatim.assignment.schema import CLAIMS, REFUSED
from seriatim.assignment.selection import AT_CAPACITY, FACTS_UNAVAILABLE, NO_ELIGIBLE_ADJUSTER
from seriatim.assignment.services import LOOPBACK, is_token
from seriatim.errors import InputError, RunError, SeriatimError
from seriatim.events import log_event
from seriatim.io.storage import Location
from seriatim.runtime.concurrency import run_sync

TOKEN_VARIABLE = "SERIATIM_API_TOKEN"
MAX_BODY_BYTES = 64 * 1024
HEALTH_SECONDS = 5
SHUTDOWN_SECONDS = 30
_COUNT_QUEUED = (
    sql.select(CLAIMS.c.queue, sql.func.count())
    .where(CLAIMS.c.shortfall.is_not(None))
    .group_by(CLAIMS.c.queue)
)


def serve(
    router: AsyncRouter,
    *,
    host: str = "127.0.0.1",
    port: int = 8760,
    token: str | None = None,
    certificate: Location | None = None,
    on_ready: Callable[[str], object] = print,
) -> None:
    """Open a router and serve it until Ctrl-C, and then finish the requests that have begun.

    Args:
        router: A router that is not open yet.
        host: The address to listen on.
        port: The port, or 0 for any free one.
        token: The bearer token that every request must carry. By default, it is `SERIATIM_API_TOKEN`.
        certificate: A PEM file with a private key and its certificate chain, with which to serve HTTPS.
        on_ready: It is called with the service's URL, once requests are accepted.

    Examples:
        >>> from seriatim.assignment import AsyncRouter
        >>> from seriatim.assignment.server import serve
        >>> serve(AsyncRouter("assign-demo/roster", "assign-demo/ledger.db"), port=8760)  # doctest: +SKIP
    """
    app = create_app(router, token)
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,  # it would repeat the audit lines, with whatever the query string holds
        proxy_headers=False,  # any caller could write the audit line's `client`
        server_header=False,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        ssl_certfile=certificate and os.fspath(certificate),
    )
    try:
        config.load()
    except OSError:
        raise InputError(
            f"{certificate} must be a PEM file with a private key and its certificate."
        ) from None
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # else each answer waits 40 ms for an ACK
    if host not in LOOPBACK and not certificate:
        log_event(
            "Tokens and claims are not encrypted. Give a certificate, or use a TLS proxy.", logging.WARNING
        )
    name = f"[{host}]" if ":" in host else host
    url = f"{'https' if certificate else 'http'}://{name}:{listener.getsockname()[1]}"

    async def run() -> None:
        async with router:
            server = uvicorn.Server(config)
            serving = asyncio.create_task(server.serve([listener]))
            try:
                on_ready(url)
                await asyncio.shield(serving)
            finally:
                server.should_exit = True
                await serving

    with listener:
        try:
            run_sync(run())
        except KeyboardInterrupt:
            log_event("service stopped")


def create_app(router: AsyncRouter, token: str | None = None) -> ASGIApp:
    """Return the service as an ASGI application. The router must be open while the application runs."""
    token = (os.environ.get(TOKEN_VARIABLE, "") if token is None else token).strip()
    if not is_token(token):
        raise InputError(
            f"Set {TOKEN_VARIABLE} to the token that requests must carry, in printable ASCII without spaces."
        )
    app = FastAPI(
        title="Seriatim claim assignment",
        version=seriatim.__version__,
        docs_url=None,  # those pages load scripts from another host
        redoc_url=None,
        redirect_slashes=False,
        max_body_size=MAX_BODY_BYTES,
    )
    app.state.router, metrics = router, _Metrics(router)
    app.include_router(endpoints.api)
    app.add_exception_handler(SeriatimError, endpoints.answer_error)
    app.add_exception_handler(ClientDisconnect, lambda *_: refusal(400, "The body was cut short."))

    @app.get("/health", dependencies=endpoints.api.dependencies)
    async def health() -> dict[str, object]:
        """Say whether claims can be recorded, with status 503 if not, and list any lesser problems."""
        try:
            head = await asyncio.wait_for(asyncio.to_thread(router.committer.head), HEALTH_SECONDS)
        except TimeoutError:
            raise RunError(f"The ledger has not answered for {HEALTH_SECONDS} seconds.") from None
        problems = await router.problems()
        status, day = "degraded" if problems else "ok", router.lookups.today()
        return {"status": status, "problems": problems, "entry": head.entry, "on": day}

    @app.get("/metrics", dependencies=endpoints.api.dependencies, response_class=Response)
    async def read_metrics() -> Response:
        """Return the metrics in Prometheus's text format."""
        return Response(await asyncio.to_thread(metrics.render), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return _Gate(app, token, metrics)


class _Gate:
    """Every request passes the gate, which checks its token before its body is read, and audits it."""

    def __init__(self, app: ASGIApp, token: str, metrics: "_Metrics") -> None:
        self._app, self._token, self._metrics = app, token.encode(), metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.perf_counter(), 500
        scope["state"] = {**scope.get("state", {}), "audit": (audit := dict[str, object]())}

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        scheme, _, offered = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        app = self._app
        if scheme.lower() != b"bearer" or not hmac.compare_digest(offered.strip(), self._token):
            app = refusal(401, "Send the service's token as `Authorization: Bearer TOKEN`.")
        try:
            await app(scope, receive, send_and_note)
        except Exception as error:  # this is a bug, and its message might quote the claim
            audit.update(error=type(error).__name__, traceback=traceback.format_tb(error.__traceback__))
            raise
        finally:
            # The route's pattern is logged and not the path, which holds whatever the caller typed.
            route = f"{scope['method']} {scope['route'].path_format}" if "route" in scope else "other"
            route, seconds = "other" if status == 405 else route, time.perf_counter() - started
            self._metrics.requests.labels(route, status).inc()
            self._metrics.seconds.labels(route).observe(seconds)
            if route not in ("GET /health", "GET /metrics"):
                client = (scope.get("client") or [None])[0]
                log_event(
                    "request", route=route, status=status, ms=round(seconds * 1000, 1), client=client, **audit
                )


class _Metrics:
    """Requests are counted as they end. The other metrics are read from the router on demand."""

    def __init__(self, router: AsyncRouter) -> None:
        self._router, self._registry = router, CollectorRegistry()
        self.requests = Counter(
            "seriatim_requests", "Requests answered.", ["route", "status"], registry=self._registry
        )
        self.seconds = Histogram(
            "seriatim_request_seconds", "Time to answer.", ["route"], registry=self._registry
        )
        self._registry.register(self)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        committer, guards = self._router.committer, self._router.lookups.guards
        ledger = committer.ledger
        assert ledger
        published, entries = ledger.published_head().entry, committer.head().entry
        yield GaugeMetricFamily("seriatim_ledger_entries", "Entries on the ledger.", entries)
        yield GaugeMetricFamily("seriatim_unpublished_messages", "Messages to send.", entries - published)
        ((refused,),) = ledger.rows(sql.select(sql.func.count()).select_from(REFUSED))
        yield GaugeMetricFamily("seriatim_refused_messages", "Messages that are set aside.", refused)
        queued = GaugeMetricFamily("seriatim_queued_claims", "Claims in each queue.", labels=["queue"])
        counts = dict.fromkeys([AT_CAPACITY, NO_ELIGIBLE_ADJUSTER, FACTS_UNAVAILABLE], 0)
        counts.update((name, claims) for name, claims in ledger.rows(_COUNT_QUEUED))
        for name, claims in counts.items():
            queued.add_metric([name], claims)
        calls = CounterMetricFamily("seriatim_lookup_calls", "Calls to each service.", labels=["service"])
        for name, guard in guards.items():
            calls.add_metric([name], guard.calls)
        yield from (queued, calls)
        placed = self._router.retries.placed
        yield CounterMetricFamily("seriatim_claims_placed_on_retry", "Queued claims given an owner.", placed)
