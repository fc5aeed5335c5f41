"""The gRPC transports, blocking and asyncio. This is the one place where gRPC's errors become ours."""

import ipaddress
import json
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from veildex import errors, limits, wire
from veildex.calls import Call

TIMEOUT_S = 30.0
KEEPALIVE_MS = 10_000  # A call to a dead server ends within about three times this, deadline or not.
_TOKEN_BYTES_MAX = 1024
# Each of these reads, or is harmless twice, or carries a request id. A change of tokens is none of them.
_RETRIES = {
    "methodConfig": [
        {
            "name": [
                {"service": method.containing_service.full_name, "method": method.name}
                for method in (*wire.SERVICES[0].methods, wire.METHODS["ListTokens"])
                if not method.server_streaming  # gRPC hangs for ever on those if the server dies meanwhile.
            ],
            "retryPolicy": {
                "maxAttempts": 4,
                "initialBackoff": "0.1s",
                "maxBackoff": "1s",
                "backoffMultiplier": 2,
                "retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED", "CANCELLED"],
            },
        }
    ],
    "retryThrottling": {"maxTokens": 20, "tokenRatio": 0.1},  # Retries stop before they feed an overload.
}
_OPTIONS = {
    "grpc.enable_http_proxy": 0,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.service_config": json.dumps(_RETRIES),
    "grpc.service_config_disable_resolution": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.min_reconnect_backoff_ms": KEEPALIVE_MS,  # Despite its name, the time allowed for connecting.
    "grpc.max_reconnect_backoff_ms": 2000,
    "grpc.keepalive_time_ms": KEEPALIVE_MS,
    "grpc.keepalive_timeout_ms": KEEPALIVE_MS,
    "grpc.http2.ping_timeout_ms": KEEPALIVE_MS,
    "grpc.http2.max_pings_without_data": 0,
}
# gRPC's threads and locks do not survive a fork, and using them in the child can hang.
_grpc_process: dict[str, int] = {}
_FORKED = (
    "gRPC cannot be used after a fork of a process that has connected; fork before connecting, "
    "or start children with multiprocessing's 'spawn' or 'forkserver'"
)

_Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Tls:
    """PEM files. Without `ca`, the public authorities are trusted. The other two are for mutual TLS."""

    ca: _Path | None = None
    certificate: _Path | None = None
    key: _Path | None = None


def read_pem(path: _Path | None) -> bytes | None:
    try:
        data = None if path is None else Path(path).read_bytes()
    except OSError as error:
        raise errors.InvalidInputError(f"cannot read {path}: {error.strerror}") from None
    if data is not None and b"-----BEGIN " not in data:
        raise errors.InvalidInputError(f"expected PEM in {path}, which starts with -----BEGIN")
    return data


def _credentials(tls: Tls) -> grpc.ChannelCredentials:
    if not isinstance(tls, Tls):
        raise errors.InvalidInputError(f"expected tls=veildex.Tls(...), received {type(tls).__name__}")
    if (tls.certificate is None) != (tls.key is None):
        raise errors.InvalidInputError("mutual TLS needs both the client's certificate and its key")
    return grpc.ssl_channel_credentials(read_pem(tls.ca), read_pem(tls.key), read_pem(tls.certificate))


def split_address(address: str) -> tuple[str, int]:
    """The host and port of HOST:PORT, with an IPv6 host in brackets."""
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port is not None and parts.netloc == address and "@" not in address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise errors.InvalidInputError(f"expected an address like 127.0.0.1:7443, received {address!r}")


def is_loopback(address: str) -> bool:
    host = split_address(address)[0]
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _translated(error: Any, address: str) -> errors.VeildexError:
    kind = getattr(errors, dict(tuple(error.trailing_metadata() or ())).get(wire.ERROR_KEY, ""), None)
    if isinstance(kind, type) and issubclass(kind, errors.VeildexError):
        return kind(error.details())
    match error.code():
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return errors.DeadlineError(
                f"{address} did not answer in time; a write may still have been committed"
            )
        case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED:
            return errors.UnavailableError(f"cannot reach a veildex server at {address}: {error.details()}")
        case grpc.StatusCode.RESOURCE_EXHAUSTED if "larger than max" in error.details():
            return errors.LimitError(f"a message holds at most {limits.MESSAGE_BYTES_MAX >> 20} MiB")
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            return errors.OverloadedError(f"{address} has too many calls; try again later")
    return errors.VeildexError(f"{address} answered {error.code().name}: {error.details()}")


class _Requests:
    """gRPC logs and swallows what a request iterator raises. This ends the stream, and keeps the error."""

    def __init__(self, requests: Iterable[Any]) -> None:
        self.failure: Exception | None = None
        self.cancel: Callable[[], object] = lambda: None
        self._requests = requests

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._requests
        except Exception as error:
            self.failure = error
            if isinstance(error, errors.DeadlineError):  # The server is not answering, so will not end it.
                self.cancel()


class _Remote:
    _channels: Any
    _closed = False

    def __init__(self, address: str, token: str | None, timeout_s: float | None, tls: Tls | None) -> None:
        if not is_loopback(address) and not tls:
            raise errors.InvalidInputError(
                f"{address} is not a loopback address, and the token would travel in clear; "
                "connect with tls=veildex.Tls(...), or give --tls or --tls-ca"
            )
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable() and len(token) <= _TOKEN_BYTES_MAX):
            raise errors.AuthenticationError("expected a token such as vdx_..., received other text")
        if _grpc_process.setdefault("id", os.getpid()) != os.getpid():
            raise errors.UnavailableError(_FORKED)
        self._address, self.timeout_s, self._process = address, timeout_s, os.getpid()
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        target, options = f"dns:///{address}", [*_OPTIONS.items()]
        if tls:
            self._channel = self._channels.secure_channel(target, _credentials(tls), options)
        else:
            self._channel = self._channels.insecure_channel(target, options)
        self._stubs = cache(self._stub)

    def _stub(self, name: str, sends_stream: bool, gets_stream: bool) -> Any:
        method = wire.METHODS[name]
        kind = "_".join("stream" if streams else "unary" for streams in (sends_stream, gets_stream))
        return getattr(self._channel, kind)(
            f"/{method.containing_service.full_name}/{method.name}",
            request_serializer=GetMessageClass(method.input_type).SerializeToString,
            response_deserializer=GetMessageClass(method.output_type).FromString,
            _registered_method=True,  # as in generated stubs
        )

    def _start(self, call: Call) -> tuple[Any, _Requests | None]:
        if os.getpid() != self._process:
            raise errors.UnavailableError(_FORKED)
        if self._closed:
            raise errors.UnavailableError("the client is closed")
        stream = _Requests(call.request) if isinstance(call.request, Iterator) else None
        timeout = None if call.lengthy else self.timeout_s
        try:
            request = iter(stream) if stream else call.request
            stub = self._stubs(call.method, not isinstance(request, Message), bool(call.sink))
            return stub(request, timeout=timeout, metadata=self._metadata), stream
        except grpc.RpcError as error:
            raise self._failure(error, stream) from None

    def _failure(self, error: Exception, stream: _Requests | None) -> Exception:
        return (stream and stream.failure) or _translated(error, self._address)

    def close(self) -> Any:
        self._closed = True
        return self._channel.close() if os.getpid() == self._process else None


class RemoteTransport(_Remote):
    _channels = grpc

    def call(self, call: Call) -> Any:
        answer, stream = self._start(call)
        return self._answers(answer, stream) if call.sink else answer

    def _answers(self, answers: Any, stream: _Requests | None) -> Iterator[Any]:
        if stream:
            stream.cancel = answers.cancel
        try:
            yield from answers
        except grpc.RpcError as error:
            raise self._failure(error, stream) from None
        finally:
            answers.cancel()
        if stream and stream.failure:
            raise stream.failure


class AsyncTransport(_Remote):
    _channels = grpc.aio

    async def call(self, call: Call) -> Any:
        answer, stream = self._start(call)
        try:
            return self._answers(answer, stream) if call.sink else await answer
        except grpc.RpcError as error:
            raise self._failure(error, stream) from None

    async def _answers(self, answers: Any, stream: _Requests | None) -> AsyncIterator[Any]:
        try:
            async for answer in answers:
                yield answer
        except grpc.RpcError as error:
            raise self._failure(error, stream) from None
        finally:
            answers.cancel()
        if stream and stream.failure:
            raise stream.failure
