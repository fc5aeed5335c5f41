"""The path of every call that needs a token: admit it, let the service answer, and account for it.

Every method is served as if it took a stream, which is the same on the wire. So we do the reading:
none for a caller who is refused, and none without a time limit.
"""

import logging
import time
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from veildex import limits, names, wire
from veildex.errors import (
    DeadlineError,
    InvalidInputError,
    OverloadedError,
    PermissionDeniedError,
    SubjectNotFoundError,
    VeildexError,
)
from veildex_server.engine.engine import Engine
from veildex_server.engine.writer import WAITING_MAX
from veildex_server.rpc import access, audit, tls
from veildex_server.rpc.capacity import Gate, Places
from veildex_server.rpc.metrics import Metrics
from veildex_server.rpc.tokens import Token, Tokens
from veildex_server.settings import Settings

_log = logging.getLogger(__name__)

CALLS_MAX = 1024  # besides the streams
_LARGE_WRITES_MAX = 8  # streams of more than one message's worth, which are staged on the disk
_IF_NEW_RUNNING_MAX = 16  # more than the cores, since these also wait for a commit
# A transfer earns a second of our waiting with so many bytes, so that a trickle ends as silence does.
_UPLOAD_BYTES_PER_S = 1 << 10
_DOWNLOAD_BYTES_PER_S = 1 << 16
_NEVER = float("inf")
_NO_RETRY = ("grpc-retry-pushback-ms", "-1")


class Guard:
    """What all calls share."""

    def __init__(
        self, settings: Settings, engine: Engine, tokens: Tokens, log: audit.Audit, metrics: Metrics
    ) -> None:
        self.settings, self.store, self.tokens = settings, engine.store, tokens
        self.audit, self.metrics = log, metrics
        # One more than the cores, so that a search's Python part overlaps the others' kernels.
        self.searches = Gate(engine.searcher.threads + 1, settings.search_queue)
        self.admissions = Gate(_IF_NEW_RUNNING_MAX, WAITING_MAX)
        self.calls = Places[_Call]("calls", CALLS_MAX)
        self.streams = Places[_Call]("streams", settings.streams_max)
        self.large_writes = Places[_Call]("large writes", _LARGE_WRITES_MAX)

    def end_stalled(self, stopping: bool = False) -> None:
        """Cancel the calls whose client we have waited for too long, or should wait for no more."""
        now = time.monotonic()
        for call in self.calls.holders() + self.streams.holders():
            if (until := call.waits_until) < _NEVER:
                idle = call.method.is_search_stream and not call.asked
                if now > until or call.token.revoked or (stopping and idle):
                    if now > until and not idle:
                        self.metrics.observe_refusal("stalled")
                    call.waits_until = _NEVER
                    call.context.cancel()


class Method:
    def __init__(self, descriptor: Any, service: object, guard: Guard) -> None:
        self.name = name = descriptor.name
        self.guard, self.serve = guard, getattr(service, name)
        self.rule = access.RULES.get(name, access.CLOSED)
        self.request, fields = GetMessageClass(descriptor.input_type), descriptor.input_type.fields_by_name
        self.has_query, self.has_gallery = "query" in fields, "query" in fields or "gallery" in fields
        self.takes_stream, self.gives_stream = descriptor.client_streaming, descriptor.server_streaming
        self.is_search_stream = self.has_query and self.takes_stream
        self.has_probes = self.has_query or name in ("Verify", "EnrolIfNew")
        self.places = guard.streams if self.takes_stream or self.gives_stream else guard.calls
        self.gate = guard.searches if self.has_query else guard.admissions if name == "EnrolIfNew" else None
        self.asked, self.answered = audit.ASKED.get(name), audit.ANSWERED.get(name)
        self.details = audit.DETAILS.get(name)

    def handler(self) -> Any:
        if self.gives_stream:
            return grpc.stream_stream_rpc_method_handler(self._stream)
        return grpc.stream_unary_rpc_method_handler(self._unary)

    def _unary(self, incoming: Iterator[bytes], context: Any) -> bytes:
        call = _Call(self, incoming, context)
        try:
            call.admit()
            request = call.request()
            call.take_turn()
            try:
                response = self.serve(request, call.check)
            except SubjectNotFoundError:
                if not call.view.unknown_subject:
                    raise
                response = call.view.unknown_subject()
            if self.name == "ListGalleries" and (scope := call.token.galleries) is not None:
                response.names[:] = [name for name in response.names if name in scope]
            data = call.reply(response)
            call.account("OK")
            return data
        except Exception as error:
            call.fail(error)
        finally:
            call.close()

    def _stream(self, incoming: Iterator[bytes], context: Any) -> Iterator[bytes]:
        call = _Call(self, incoming, context)
        try:
            call.admit()
            if self.is_search_stream:
                yield from self._searches(call)
            elif self.rule.writes:  # Accounted for first, as the write stands whether or not it is heard of.
                replies = [call.reply(each) for each in self.serve(call.request(), call.check)]
                call.account("OK")
                for data in replies:
                    yield from call.send(data)
            else:
                for response in self.serve(call.request(), call.check):
                    yield from call.send(call.reply(response))
                call.account("OK")
        except GeneratorExit:
            call.account_gone()
            raise
        except Exception as error:
            call.fail(error)
        finally:
            call.close()

    def _searches(self, call: "_Call") -> Iterator[bytes]:
        """Each message counts as a call. Its turn is given up between batches, and to wait for the client."""

        def resume() -> None:
            call.check()
            call.take_turn(patient=True)

        for number, request in enumerate(iter(call.receive, None)):
            call.take_turn(patient=number > 0 and call.probes > 1)
            for response in self.serve(iter((request,)), resume):
                call.give_up_turn()
                yield from call.send(call.reply(response))
            call.give_up_turn()
            call.account("OK")


class _Call:
    token: Token = None  # type: ignore[assignment]  # until admitted
    view: access.View
    gallery: str | None = None
    waits_until = _NEVER  # set while we wait for the client
    asked = True  # There is a request still to be accounted for.
    probes = 0
    _received_bytes = 0
    _messages = 0
    _details = ""
    _has_turn = _is_large = False

    def __init__(self, method: Method, incoming: Iterator[bytes], context: Any) -> None:
        self.method, self.context, self._incoming = method, context, incoming
        self._guard = method.guard
        self._began, self._peer = time.monotonic(), context.peer()
        self._enrolments: list[audit.Ids] = []
        settings = self._guard.settings
        self._send_patience_s = settings.stall_timeout_s
        self._receive_patience_s = (
            settings.idle_timeout_s if method.takes_stream else settings.stall_timeout_s
        )

    def admit(self) -> None:
        tls.require_unexpired_client(self.context)
        method, authorization = self.method, ""
        for key, value in self.context.invocation_metadata():
            if key == "authorization":
                authorization = value
        self.token = token = self._guard.tokens.authenticate(authorization)
        if (view := method.rule.views.get(token.role)) is None:
            raise PermissionDeniedError(f"a token with the role {token.role!r} may not call {method.name}")
        if method.rule.whole_folder and token.galleries is not None:
            raise PermissionDeniedError(f"{method.name} needs a token for all galleries")
        self.view = view
        if method.gate and not method.takes_stream:
            method.gate.require_room()  # The cheapest refusal is one that reads no message.
        method.places.take(self, token.name)
        self.asked = not method.is_search_stream

    def check(self) -> None:
        self.token.require_live()
        if not self.context.is_active():
            raise DeadlineError("the caller stopped waiting")

    def take_turn(self, patient: bool = False) -> None:
        if self.method.gate and not self._has_turn:
            waited = self.method.gate.enter(patient)
            self._has_turn = True
            if waited:
                self.check()

    def give_up_turn(self) -> None:
        if self._has_turn and self.method.gate:
            self._has_turn = False
            self.method.gate.leave()

    def request(self) -> Any:
        """What the service's method takes."""
        if self.method.takes_stream:
            return iter(self.receive, None)
        if (request := self.receive()) is None:
            self.check()
            raise InvalidInputError(f"{self.method.name} needs a message, and received none")
        return request

    def receive(self) -> Any:
        """The next request, once it is known to be allowed; None at the end."""
        method = self.method
        self.waits_until = until = time.monotonic() + self._receive_patience_s
        data = next(self._incoming, None)
        self.waits_until = _NEVER
        if data is None:
            return None
        if method.is_search_stream:
            self._began, self.asked = time.monotonic(), True
        elif method.takes_stream:
            self._stage(len(data), until - time.monotonic())
        self.token.require_live()
        try:
            request: Any = method.request.FromString(data)
        except DecodeError:
            raise InvalidInputError(f"the message is not a valid {method.request.DESCRIPTOR.name}") from None
        self._messages += 1
        if method.has_gallery:
            self._require_scope(request.query.gallery if method.has_query else request.gallery)
        if self.view.ask:
            self.view.ask(request)
        if method.has_probes:
            self._spend(request)
        if method.asked:
            self._enrolments.append(method.asked(self._stored_gallery(), request))
        if method.details:
            self._details = method.details(request)
        return request

    def _stage(self, size: int, patience_left_s: float) -> None:
        earned_s = size / _UPLOAD_BYTES_PER_S
        self._receive_patience_s = min(patience_left_s + earned_s, self._guard.settings.idle_timeout_s)
        self._received_bytes += size
        if self._received_bytes > limits.MESSAGE_BYTES_MAX and not self._is_large:
            self._guard.large_writes.take(self, self.token.name)
            self._is_large = True

    def _require_scope(self, name: str) -> None:
        # The later messages of a write may leave the name out, and the service ignores what they give.
        first = self._messages == 1 or self.method.has_query
        name, scope = names.normal(name), self.token.galleries
        allowed = scope is None or name in scope or not (first or name)
        if first or not allowed:
            self.gallery = name[:200]
        if not allowed:
            raise PermissionDeniedError(f"the token may not use a gallery named {self.gallery!r}")

    def _stored_gallery(self) -> Any:
        return self._guard.store.state.galleries.get(self.gallery or "")

    def _count(self, batches: Any) -> int:
        """The probes in a message. If it is malformed, the service will say so."""
        gallery = self._stored_gallery()
        widths = {each.format.id: each.format.row_bytes for each in gallery.collections} if gallery else {}
        return max(
            [1, *(len(each.bits) // widths[each.format_id] for each in batches if each.format_id in widths)]
        )

    def _spend(self, request: Any) -> None:
        if self.method.is_search_stream:
            self.probes = self._count(request.query.probes)
        else:
            self.probes = self._count([request.rows.templates]) if self.method.rule.writes else 1
        if self.token.rate and (wait_s := self.token.rate.spend(self.probes)):
            until = time.monotonic() + wait_s
            while (left_s := until - time.monotonic()) > 0:
                time.sleep(min(left_s, 0.1))
                self.check()

    def reply(self, response: Any) -> bytes:
        if self.method.answered:
            self._enrolments.append(self.method.answered(response))
        if self.view.show:
            self.view.show(response)
        data: bytes = response.SerializeToString()
        return data

    def send(self, data: bytes) -> Iterator[bytes]:
        self.token.require_live()
        self.waits_until = until = time.monotonic() + self._send_patience_s
        yield data
        self.waits_until = _NEVER
        if self.method.is_search_stream:
            return
        earned_s = len(data) / _DOWNLOAD_BYTES_PER_S
        self._send_patience_s = min(until - time.monotonic() + earned_s, self._guard.settings.stall_timeout_s)

    def account(self, code: str) -> None:
        method, guard, more = self.method, self._guard, ""
        if self.probes:
            more = f',"probes":{self.probes}'
        if code == "OK" or not method.rule.writes:
            more += audit.enrolments_field(self._enrolments) if self._enrolments else self._details
        name = self.token.name if self.token else None
        guard.audit.record(name, self._peer, method.name, self.gallery, code, more)
        if method.rule.writes and code == "OK":
            guard.audit.flush()
        guard.metrics.observe_call(method.name, code, time.monotonic() - self._began)
        self.asked, self.probes, self._enrolments = False, 0, []

    def account_gone(self) -> None:
        if self.asked:
            self.account("CANCELLED" if self.context.time_remaining() else "DEADLINE_EXCEEDED")

    def fail(self, error: Exception) -> NoReturn:
        if not isinstance(error, VeildexError | grpc.RpcError):
            # The error's own text may quote a subject, so only its kind and place are logged.
            where = "".join(traceback.format_tb(error.__traceback__))
            _log.error("%s failed with %s", self.method.name, type(error).__name__, extra={"where": where})
        if not isinstance(error, VeildexError):
            error = VeildexError("internal error; the server's log has more")
        if not self.context.is_active():
            self.account_gone()
        elif self.asked:
            self.account(error.status)
            self._guard.metrics.observe_error(error)
        # A full disk or a rate limit shares its status with an overload, but is not worth a prompt retry.
        lasting = error.status == OverloadedError.status and type(error) is not OverloadedError
        self.context.set_trailing_metadata([(wire.ERROR_KEY, type(error).__name__), *[_NO_RETRY] * lasting])
        self.context.abort(grpc.StatusCode[error.status], str(error))
        raise AssertionError("abort raises")

    def close(self) -> None:
        self.give_up_turn()
        self.method.places.give_up(self)
        if self._is_large:
            self._guard.large_writes.give_up(self)
