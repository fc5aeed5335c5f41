"""What every request passes through: checks of HTTP itself, headers, metrics, and the log of our faults."""

import logging
import time
import traceback
from urllib.parse import unquote_to_bytes

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from veildex_tools.gateway.problems import refusal

_log = logging.getLogger(__name__)
_SECONDS = (5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
_HEADERS = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]


def _is_utf8(escaped: bytes) -> bool:
    try:
        unquote_to_bytes(escaped).decode()
    except UnicodeDecodeError:
        return False
    return escaped.isascii()


def _objection(scope: Scope) -> Response | None:
    headers = Headers(scope=scope)
    if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
        return refusal(403, "the gateway is for programs; a web page must go through its own back end")
    # Starlette would put one replacement character for any bad byte, and so make two subjects one.
    if not (_is_utf8(scope["raw_path"]) and _is_utf8(scope["query_string"])):
        return refusal(400, "expected the URL's text as percent-encoded UTF-8")
    if headers.get("content-encoding", "identity") != "identity":
        return refusal(415, "expected a body that is not compressed")
    return None


class Front:
    """ASGI middleware. Nothing of a request is logged or counted but its route's name and its status."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._requests = Counter(
            "veildex_gateway_requests", "Requests answered.", ["route", "status"], registry=registry
        )
        self._seconds = Histogram(
            "veildex_gateway_request_seconds", "Their time.", ["route"], buckets=_SECONDS, registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.perf_counter(), None

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, message["headers"] = message["status"], [*message["headers"], *_HEADERS]
            await send(message)

        try:
            await (_objection(scope) or self._app)(scope, receive, send_with_headers)
        except Exception as error:
            stack = "".join(traceback.format_tb(error.__traceback__))
            _log.error("a request failed with %s\n%s", type(error).__name__, stack)  # Its text may quote one.
            if status is None:
                await refusal(500, "the gateway failed; its log has more")(scope, receive, send_with_headers)
        route = scope["route"].name if "route" in scope else "none"
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(time.perf_counter() - began)
