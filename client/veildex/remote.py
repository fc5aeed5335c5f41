"""The gRPC transports, blocking and asyncio. This is the one place where gRPC's errors become ours."""

import ipaddress
import os
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.protobuf.message_factory import GetMessageClass

from veildex import errors, limits, wire
from veildex.calls import Call

TIMEOUT_S = 30.0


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
        self._requests = requests

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._requests
        except Exception as error:
            self.failure = error


class _Remote:
    _channels: Any

    def __init__(self, address: str, token: str | None, timeout_s: float | None) -> None:
        if not is_loopback(address):
            raise errors.InvalidInputError(
                f"{address} is not a loopback address, and the token would travel in clear"
            )
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise errors.AuthenticationError("the token has characters that no token has")
        self._address, self._timeout_s, self._process = address, timeout_s, os.getpid()
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self._channel = self._channels.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self._stubs = {name: self._stub(method) for name, method in wire.METHODS.items()}

    def _stub(self, method: Any) -> Any:
        kind = "_".join(
            "stream" if streams else "unary" for streams in (method.client_streaming, method.server_streaming)
        )
        return getattr(self._channel, kind)(
            f"/{method.containing_service.full_name}/{method.name}",
            request_serializer=GetMessageClass(method.input_type).SerializeToString,
            response_deserializer=GetMessageClass(method.output_type).FromString,
        )

    def _start(self, call: Call) -> tuple[Any, _Requests | None]:
        if os.getpid() != self._process:
            raise errors.UnavailableError(
                "a client cannot be used after a fork; connect in the child process"
            )
        if not self._stubs:
            raise errors.UnavailableError("the client is closed")
        stream = _Requests(call.request) if isinstance(call.request, Iterator) else None
        timeout = None if call.lengthy else self._timeout_s
        try:
            request = iter(stream) if stream else call.request
            return self._stubs[call.method](request, timeout=timeout, metadata=self._metadata), stream
        except grpc.RpcError as error:
            raise self._failure(error, stream) from None

    def _failure(self, error: Exception, stream: _Requests | None) -> Exception:
        return (stream and stream.failure) or _translated(error, self._address)

    def close(self) -> Any:
        self._stubs = {}
        return self._channel.close() if os.getpid() == self._process else None


class RemoteTransport(_Remote):
    _channels = grpc

    def call(self, call: Call) -> Any:
        answer, stream = self._start(call)
        return self._answers(answer, stream) if call.sink else answer

    def _answers(self, answers: Any, stream: _Requests | None) -> Iterator[Any]:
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
