"""The gRPC transports, blocking and asyncio. This is the one place where gRPC's errors become ours.

Each makes one attempt at a call. `retries` says which calls get another.

Given the members of a cluster, a transport stays with one until that fails, and then turns to the next. Each
has its own channel: gRPC's balancers check all addresses against one host name, and do not leave a server
that answers UNAVAILABLE.
"""

import asyncio
import ipaddress
import os
import random
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from veildex import errors, limits, retries, wire
from veildex.calls import Call, Metadata, seconds_until

TIMEOUT_S = 30.0
KEEPALIVE_MS = 10_000  # A call to a dead server ends within about three times this, deadline or not.
FAILOVER_KEEPALIVE_MS = 1000  # for a client with several addresses; the server must allow pings so often
CANNOT_REACH = "cannot reach a veildex server at"
_FAILOVER_TIMEOUT_MS = 2000  # for a ping's answer, or a new connection
_TOKEN_BYTES_MAX = 1024
_OPTIONS = {
    "grpc.enable_http_proxy": 0,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.service_config": retries.SERVICE_CONFIG,
    "grpc.service_config_disable_resolution": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.min_reconnect_backoff_ms": KEEPALIVE_MS,  # Despite its name, the time allowed for connecting.
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.keepalive_time_ms": KEEPALIVE_MS,
    "grpc.keepalive_permit_without_calls": 1,  # Or a relay would forget an idle connection, unnoticed.
    "grpc.keepalive_timeout_ms": KEEPALIVE_MS,
    "grpc.http2.ping_timeout_ms": KEEPALIVE_MS,
    "grpc.http2.max_pings_without_data": 0,
}
# With another member to turn to, a silent one is soon given up. A busy one still answers pings.
FAILOVER_OPTIONS = _OPTIONS | {
    "grpc.min_reconnect_backoff_ms": _FAILOVER_TIMEOUT_MS,
    "grpc.keepalive_time_ms": FAILOVER_KEEPALIVE_MS,
    "grpc.keepalive_timeout_ms": _FAILOVER_TIMEOUT_MS,
    "grpc.http2.ping_timeout_ms": _FAILOVER_TIMEOUT_MS,
}
# gRPC's threads and locks do not survive a fork, and using them in the child can hang.
_grpc_process: dict[str, int] = {}
# What grpc.aio can put in place of the real status, if a stream ends as it writes.
_STATUS_LOST = "Internal error from Core"
# How gRPC fails a call that it has not sent. Were the words to change, fewer calls would be repeated.
NOT_SENT = "failed to connect to all addresses"
_CLOSED = "the client is closed"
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
    if path is None:
        return None
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise errors.InvalidInputError(f"cannot read {path}: {error.strerror}") from None
    if b"-----BEGIN " not in data:
        raise errors.InvalidInputError(f"expected PEM in {path}, which starts with -----BEGIN")
    return data


def _credentials(tls: Tls) -> grpc.ChannelCredentials:
    if not isinstance(tls, Tls):
        raise errors.InvalidInputError(f"expected tls=veildex.Tls(...), received {type(tls).__name__}")
    if (tls.certificate is None) != (tls.key is None):
        raise errors.InvalidInputError("mutual TLS needs both the client's certificate and its key")
    return grpc.ssl_channel_credentials(read_pem(tls.ca), read_pem(tls.key), read_pem(tls.certificate))


def token_metadata(token: str | None) -> Metadata:
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable() and len(token) <= _TOKEN_BYTES_MAX):
        raise errors.AuthenticationError("expected a token such as vdx_..., received other text")
    return (("authorization", f"Bearer {token}"),) if token else ()


def split_address(address: str) -> tuple[str, int]:
    """The host and port of HOST:PORT, with an IPv6 host in brackets."""
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port is not None and parts.netloc == address and "@" not in address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise errors.InvalidInputError(f"expected an address like 127.0.0.1:7443, received {address!r}")


def _addresses(given: str | Iterable[str]) -> list[str]:
    """The distinct addresses in a list, or in text with commas. There is at least one."""
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if all(isinstance(text, str) for text in texts):
        parts = [part.strip() for text in texts for part in text.split(",")]
        if any(parts):
            return list(dict.fromkeys(filter(None, parts)))
    raise errors.InvalidInputError(f"expected an address like 127.0.0.1:7443, or several, received {given!r}")


def _shuffled(addresses: list[str]) -> list[str]:
    """Clients spread over the members, even those whose programs seed `random` alike."""
    return random.SystemRandom().sample(addresses, len(addresses))


def is_loopback(address: str) -> bool:
    host = split_address(address)[0]
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def error_named_by_server(error: Any) -> type[errors.VeildexError] | None:
    trailers = dict(tuple(error.trailing_metadata() or ()))
    named = getattr(errors, trailers.get(wire.ERROR_KEY, ""), None)
    return named if isinstance(named, type) and issubclass(named, errors.VeildexError) else None


class _Requests:
    """gRPC logs and swallows what a request iterator raises. This ends the stream, and keeps the error."""

    def __init__(self, requests: Iterable[Any]) -> None:
        self.failure: BaseException | None = None
        self.cancel: Callable[[], object] = lambda: None
        self.on_start: Callable[[], object] = lambda: None  # called in gRPC's thread or task that writes
        self._requests = requests

    def __iter__(self) -> Iterator[Any]:
        self.on_start()
        try:
            yield from self._requests
        except GeneratorExit:
            raise
        except BaseException as error:  # Even `sys.exit` would only end gRPC's thread, and the call hang.
            self.failure = error
            if isinstance(error, errors.DeadlineError):  # The server is not answering, so will not end it.
                self.cancel()


class _Member:
    """One address and its channel, which connects at its first call."""

    def __init__(self, address: str, channel: Any) -> None:
        self.address = address
        self.channel = channel
        self.stub = cache(self._make_stub)

    def _make_stub(self, name: str, sends_stream: bool, gets_stream: bool) -> Any:
        method = wire.METHODS[name]
        shape = "_".join("stream" if streams else "unary" for streams in (sends_stream, gets_stream))
        return getattr(self.channel, shape)(
            wire.path(method),
            request_serializer=GetMessageClass(method.input_type).SerializeToString,
            response_deserializer=GetMessageClass(method.output_type).FromString,
            _registered_method=True,  # as in generated stubs
        )


class _Remote:
    """What the blocking and the asyncio transport share."""

    _grpc: Any  # the module that makes channels

    def __init__(self, address: str | Iterable[str], token: str | None, tls: Tls | None) -> None:
        self.addresses = _addresses(address)
        for each in self.addresses:
            if not is_loopback(each) and not tls:
                raise errors.InvalidInputError(
                    f"{each} is not a loopback address, and the token would travel in clear; "
                    "connect with tls=veildex.Tls(...), or give --tls or --tls-ca"
                )
        self._metadata = token_metadata(token)
        self._process = os.getpid()
        if _grpc_process.setdefault("id", self._process) != self._process:
            raise errors.UnavailableError(_FORKED)
        self._closed = False
        self._has_answered = False  # Until a member has, a failure to connect is a mistake and not a restart.
        credentials = _credentials(tls) if tls else None
        self._members = [self._new_member(each, credentials) for each in _shuffled(self.addresses)]
        self._current = self._members[0]

    def _new_member(self, address: str, credentials: grpc.ChannelCredentials | None) -> _Member:
        options = FAILOVER_OPTIONS if len(self.addresses) > 1 else _OPTIONS
        target = f"dns:///{address}"
        if credentials:
            return _Member(address, self._grpc.secure_channel(target, credentials, list(options.items())))
        return _Member(address, self._grpc.insecure_channel(target, list(options.items())))

    def _leave(self, member: _Member) -> None:
        """Turn to the next member. Calls that fail together make one turn between them."""
        following = self._members[(self._members.index(member) + 1) % len(self._members)]
        if self._current is member:
            self._current = following

    def _start(self, member: _Member, call: Call) -> tuple[Any, _Requests | None]:
        """What gRPC's stub returns, and the requests if they come from an iterator."""
        if os.getpid() != self._process:
            raise errors.UnavailableError(_FORKED)
        if self._closed:
            raise errors.UnavailableError(_CLOSED)
        requests = _Requests(call.request) if isinstance(call.request, Iterator) else None
        request = iter(requests) if requests else call.request
        stub = member.stub(call.method, not isinstance(request, Message), bool(call.sink))
        metadata = self._metadata if call.metadata is None else call.metadata
        try:
            return stub(request, timeout=seconds_until(call.deadline), metadata=metadata), requests
        except grpc.RpcError as error:
            raise self._failure(member, error, requests) from None

    def _failure(self, member: _Member, error: Any, requests: _Requests | None) -> BaseException:
        """What to raise. If another member might do better, the next attempt or call goes there."""
        failure = requests.failure if requests and requests.failure else self._our_error(member, error)
        if isinstance(failure, retries.REASONS_TO_LEAVE):
            self._leave(member)
        return failure

    def _our_error(self, member: _Member, error: Any) -> errors.VeildexError:
        error_class = error_named_by_server(error)
        if error_class is None:
            return self._translated(member.address, error.code(), error.details())
        self._has_answered = True
        if error.code() is grpc.StatusCode.CANCELLED:  # It cut off an idle, stalled or revoked call.
            return retries.CallInterruptedError(error.details())
        if error_class is errors.UnavailableError:
            return retries.CallRefusedError(f"{member.address} answered: {error.details()}")
        return error_class(error.details())

    def _translated(self, address: str, code: grpc.StatusCode, details: str) -> errors.VeildexError:
        """For a status that gRPC made, here or on the server."""
        if self._closed:  # Closing cancels the calls in hand.
            return errors.UnavailableError(_CLOSED)
        match code:
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                return errors.DeadlineError(
                    f"{address} did not answer in time; a write may still have been committed"
                )
            case grpc.StatusCode.UNAVAILABLE:
                return retries.ConnectionFailedError(
                    f"{CANNOT_REACH} {address}: {details}",
                    address,
                    was_sent=not details.startswith(NOT_SENT),
                    is_outage=self._has_answered,
                )
            case grpc.StatusCode.INTERNAL if details == _STATUS_LOST:
                return retries.ConnectionFailedError(
                    f"the call to {address} ended while it was being sent",
                    address,
                    was_sent=True,
                    is_outage=True,
                )
            case grpc.StatusCode.CANCELLED:
                return retries.CallDroppedError(f"{address} has too many calls; try again later")
            case grpc.StatusCode.RESOURCE_EXHAUSTED if "larger than max" in details:
                return errors.LimitError(f"a message holds at most {limits.MESSAGE_BYTES_MAX >> 20} MiB")
            case grpc.StatusCode.RESOURCE_EXHAUSTED:
                return errors.OverloadedError(f"{address} has too many calls; try again later")
        return errors.VeildexError(f"{address} answered {code.name}: {details}")


class RemoteTransport(_Remote):
    _grpc = grpc

    def call(self, call: Call) -> Any:
        member = self._current
        answer, requests = self._start(member, call)
        if call.sink:
            return self._answers(member, answer, requests)
        self._has_answered = True
        return answer

    def _answers(self, member: _Member, answers: Any, requests: _Requests | None) -> Iterator[Any]:
        if requests:
            requests.cancel = answers.cancel
        try:
            for answer in answers:
                self._has_answered = True
                yield answer
        except grpc.RpcError as error:
            raise self._failure(member, error, requests) from None
        finally:
            answers.cancel()
        if requests and requests.failure:
            raise requests.failure

    def close(self) -> None:
        self._closed = True
        if os.getpid() == self._process:
            for member in self._members:
                member.channel.close()


def _cancel_this_task_when_done(rpc: Any) -> None:
    """Or the task's last write would fail, and grpc.aio replace the server's error with `_STATUS_LOST`."""
    writer = asyncio.current_task()
    assert writer is not None
    rpc.add_done_callback(lambda _: writer.cancel())


class AsyncRemoteTransport(_Remote):
    _grpc = grpc.aio

    async def call(self, call: Call) -> Any:
        member = self._current
        pending, requests = self._start(member, call)
        if requests:
            requests.on_start = partial(_cancel_this_task_when_done, pending)
        if call.sink:
            return self._answers(member, pending, requests)
        try:
            answer = await pending
        except grpc.RpcError as error:
            raise self._failure(member, error, requests) from None
        self._has_answered = True
        return answer

    async def _answers(self, member: _Member, answers: Any, requests: _Requests | None) -> AsyncIterator[Any]:
        try:
            async for answer in answers:
                self._has_answered = True
                yield answer
        except grpc.RpcError as error:
            raise self._failure(member, error, requests) from None
        except asyncio.CancelledError:  # This is how `streams` ends a request that is past its deadline.
            self._leave(member)
            raise
        finally:
            answers.cancel()
        if requests and requests.failure:
            raise requests.failure

    async def close(self) -> None:
        self._closed = True
        if os.getpid() == self._process:
            for member in self._members:
                await member.channel.close()
