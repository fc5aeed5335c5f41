"""The HTTP port for those who watch the server: /metrics, and checks for probes that speak no gRPC."""

import socket
import ssl
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from socketserver import TCPServer
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from veildex.errors import UnavailableError
from veildex.remote import split_address
from veildex_server.rpc.tls import Certificate

_CLIENT_WAIT_S = 5.0
_CLIENTS_MAX = 32
_BOTH_FAMILIES = "::"


class _Handler(WSGIRequestHandler):
    def log_message(self, *arguments: Any) -> None:
        """A scrape is no news."""


class Monitor(ThreadingWSGIServer):
    """Unlike `start_http_server`, it follows a new certificate, and no silent client can block it."""

    def __init__(
        self,
        address: str,
        certificate: Certificate | None,
        registry: CollectorRegistry,
        checks: Mapping[str, Callable[[], bool]],  # by path
    ) -> None:
        host, port = split_address(address)
        if host == _BOTH_FAMILIES and not socket.has_dualstack_ipv6():
            host = "0.0.0.0"  # as gRPC does on a host without IPv6
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise UnavailableError(f"cannot serve metrics on {address}: {error.strerror}") from None
        self.address = f"{address.rpartition(':')[0]}:{self.server_port}"
        self._certificate, self._checks = certificate, checks
        self._clients = threading.Semaphore(_CLIENTS_MAX)
        self._metrics = make_wsgi_app(registry)
        self.set_app(self._answer)
        threading.Thread(target=self.serve_forever, args=[0.1], name="monitor", daemon=True).start()

    def server_bind(self) -> None:
        if self.server_address[0] == _BOTH_FAMILIES:  # Whether it takes IPv4 too is otherwise up to the host.
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        TCPServer.server_bind(self)  # The HTTP server's own would wait on DNS for the host's name.
        self.server_name, self.server_port = "veildex", self.socket.getsockname()[1]
        self.setup_environ()

    def _answer(self, request: dict[str, Any], respond: Any) -> Iterable[bytes]:
        check = self._checks.get(request["PATH_INFO"])
        if not check:
            return self._metrics(request, respond)  # type: ignore[no-any-return]
        status = "200 OK" if check() else "503 Service Unavailable"
        respond(status, [("Content-Type", "text/plain")])
        return [status.encode()]

    def finish_request(self, request: Any, client_address: Any) -> None:
        if not self._clients.acquire(blocking=False):
            return
        try:
            request.settimeout(_CLIENT_WAIT_S)
            with suppress(OSError, ssl.SSLError):
                if self._certificate:
                    request = self._certificate.context.wrap_socket(request, server_side=True)
                with request:
                    super().finish_request(request, client_address)
        finally:
            self._clients.release()

    def close(self) -> None:
        self.shutdown()
        self.server_close()
