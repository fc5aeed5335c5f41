"""Apply a method's policy to a call: admit the caller, vet each request, and account for each answer."""

import asyncio
import math
import time
from collections.abc import Sequence
from typing import Any

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from veildex import limits, names, wire
from veildex.errors import DeadlineError, InvalidInputError, PermissionDeniedError, VeildexError
from veildex_server.engine.engine import Engine
from veildex_server.engine.values import Packed
from veildex_server.rpc import access, audit, policy, tls
from veildex_server.rpc.caller import Caller
from veildex_server.rpc.capacity import Slots
from veildex_server.rpc.connection import Connection
from veildex_server.rpc.metrics import Metrics
from veildex_server.rpc.tokens import Token, Tokens
from veildex_server.settings import Settings

_SEARCH_CALLS_MAX = 8192
_WRITE_CALLS_MAX = 1024
_BACKUP_CALLS_MAX = 16
_LARGE_WRITES_MAX = 8  # streams of more than one message's worth, which are staged on the disk
_NAME_SHOWN_MAX = 200


class Method:
    """An RPC: its policy, and what its descriptor says of its messages."""

    def __init__(self, descriptor: MethodDescriptor) -> None:
        self.name: str = descriptor.name
        self.path = wire.path(descriptor)
        self.policy = policy.POLICIES.get(self.name, policy.CLOSED)
        self.request_class: Any = GetMessageClass(descriptor.input_type)
        self.response_class: Any = GetMessageClass(descriptor.output_type)
        self.takes_stream, self.gives_stream = descriptor.client_streaming, descriptor.server_streaming
        self.is_search = self.policy.decides is not None
        self.is_search_stream = self.is_search and self.takes_stream
        self.is_upload = self.takes_stream and not self.is_search
        self.names_gallery = self.is_search or "gallery" in descriptor.input_type.fields_by_name
        is_unscoped = self.policy.whole_folder or self.policy.scopes_itself or not self.policy.views
        if not self.names_gallery and not is_unscoped:
            raise TypeError(f"{self.name}Request needs a field `gallery`, to check a token's scope by")

    def gallery_of(self, request: Any) -> str:
        return names.normal(request.query.gallery if self.is_search else request.gallery)


class ServerCall:
    """What is known of one call in progress."""

    token: Token  # These three are set once it is admitted.
    view: access.View
    caller: Caller

    def __init__(self, method: Method, context: Any, settings: Settings) -> None:
        self.method, self.context = method, context
        self.connection = Connection(context, settings, takes_stream=method.takes_stream)
        self.task = asyncio.current_task()
        self.peer: str = context.peer()
        self.slots: list[Slots] = []
        self.token_name: str | None = None
        self.gallery: str | None = None
        self.received_bytes = 0
        self.unread: list[bytes] = []  # Messages that a member read to forward them, and then could not.
        self.cut_off_because = ""  # set if the server ends it
        self.is_abandoned = False
        # Of the request in hand. In a search stream each message is a request, and else the whole call is.
        self.has_request, self.began = True, time.monotonic()
        self.probes = 0
        self.enrolments_read: list[int] | None = None

    def check(self) -> None:
        """Any thread may call this."""
        self.token.require_live()
        if self.is_abandoned:
            raise DeadlineError("the caller stopped waiting")

    def take(self, slots: Slots) -> None:
        """`Guard.release` gives it back."""
        slots.take(self.token.name)
        self.slots.append(slots)

    def abandon(self) -> None:
        self.is_abandoned = True


class Guard:
    """Only the event loop uses it."""

    def __init__(
        self, settings: Settings, engine: Engine, tokens: Tokens, log: audit.Audit, metrics: Metrics
    ) -> None:
        self.streams = Slots("streams", settings.streams_max)
        self._engine, self._tokens, self._audit, self._metrics = engine, tokens, log, metrics
        self._checks_certificates = settings.tls_client_ca is not None
        self._open: set[ServerCall] = set()
        self._searches = Slots("calls", _SEARCH_CALLS_MAX)
        self._large_writes = Slots("large writes", _LARGE_WRITES_MAX)
        # So that no number of searches or enrolments can keep an administrator out.
        self._slots_by_role = dict.fromkeys((access.IDENTIFY, access.SEARCH), self._searches) | {
            access.ENROL: Slots("calls", _WRITE_CALLS_MAX),
            access.BACKUP: Slots("calls", _BACKUP_CALLS_MAX),
            access.ADMIN: Slots("calls", _WRITE_CALLS_MAX),
        }

    def admit(self, call: ServerCall) -> None:
        """Before any message is read, so that a refusal costs little."""
        if self._checks_certificates:
            tls.require_unexpired_client(call.context)
        method, authorization = call.method, ""
        for key, value in call.context.invocation_metadata():
            if key == "authorization":
                authorization = value
        call.token = token = self._tokens.authenticate(authorization)
        call.token_name = token.name
        token.require_live()
        view = method.policy.views.get(token.role)
        if view is None:
            raise PermissionDeniedError(f"a token with the role {token.role!r} may not call {method.name}")
        if method.policy.whole_folder and token.galleries is not None:
            raise PermissionDeniedError(f"{method.name} needs a token for all galleries")
        if token.groups and not (method.policy.filtered or method.policy.shows_nobody):
            raise PermissionDeniedError(f"a token that is limited to groups may not call {method.name}")
        call.view, call.caller = view, Caller(call.check, token.galleries)
        if method.is_search_stream:
            call.take(self.streams)
            call.has_request = False
        else:
            only_probes = method.policy.probes and not method.policy.writes  # as a search or `Verify` does
            call.take(self._searches if only_probes else self._slots_by_role[token.role])
        self._open.add(call)

    def release(self, call: ServerCall) -> None:
        self._open.discard(call)
        for slots in call.slots:
            slots.give_back(call.token.name)
        if call.slots:
            del call.caller  # It refers back to the call, and a cycle would wait for the garbage collector.

    async def drained(self) -> None:
        """Wait for the calls that have been cancelled to finish the work that they had begun."""
        if tasks := [call.task for call in self._open if call.task]:
            await asyncio.wait(tasks)

    def vet(self, call: ServerCall, data: bytes) -> Any:
        """Parse a request, and refuse or narrow it as the token's scope and role require."""
        method = call.method
        if method.is_search_stream:
            call.has_request, call.began = True, time.monotonic()
        call.received_bytes += len(data)
        if (
            method.is_upload
            and call.received_bytes > limits.MESSAGE_BYTES_MAX
            and self._large_writes not in call.slots
        ):
            call.take(self._large_writes)
        call.token.require_live()
        try:
            request = method.request_class.FromString(data)
        except DecodeError:
            raise InvalidInputError(f"the message is not a valid {method.name}Request") from None
        if method.names_gallery:
            _require_scope(call, method.gallery_of(request))
        if call.view.ask:
            call.view.ask(request)
        if call.token.groups and method.policy.filtered:
            access.confine(method.policy.filtered(request), call.token.groups)
        if method.policy.probes:
            is_batch = method.takes_stream or method.policy.writes
            call.probes = self._count(call.gallery or "", method.policy.probes(request)) if is_batch else 1
        return request

    def _count(self, gallery: str, entries: Sequence[Packed]) -> int:
        """The probes in a request. If it is malformed, the service will say so."""
        try:
            row_bytes = {format.id: format.row_bytes for format in self._engine.formats(gallery)}
        except VeildexError:
            return 1
        counts = [
            len(each.bits) // row_bytes[each.format_id] for each in entries if each.format_id in row_bytes
        ]
        return max(counts, default=1)

    def show(self, call: ServerCall, response: Any) -> bytes:
        """A response as the caller's role may see it."""
        if reads := call.method.policy.reads:
            call.enrolments_read = (call.enrolments_read or []) + reads(response)
        if call.view.show:
            call.view.show(response)
        data: bytes = response.SerializeToString()
        return data

    def account(self, call: ServerCall, code: str) -> None:
        """Write the audit line of the request in hand, and count it."""
        if not call.has_request:
            return
        fields: audit.Fields = {"probes": call.probes} if call.probes else {}
        if call.enrolments_read is not None:
            fields |= audit.enrolment_fields(call.enrolments_read)
        written = call.caller.written if call.slots else None
        if written is not None:  # The write stands, whether or not the caller hears of it.
            code, fields = "OK", fields | written
        self._audit.record(call.token_name, call.peer, call.method.name, call.gallery, code, fields)
        if written is not None:
            self._audit.flush()
        self._metrics.observe_call(call.method.name, code, time.monotonic() - call.began)
        call.has_request, call.probes, call.enrolments_read = False, 0, None

    def end_stalled(self, *, stopping: bool = False) -> None:
        """Cut off the calls whose client we have waited for too long, or should wait for no more."""
        now = time.monotonic()
        for call in [
            each for each in self._open if stopping or each.connection.deadline < now or each.token.why_void()
        ]:
            deadline, is_idle = call.connection.deadline, not call.has_request
            if deadline == math.inf or not call.task:
                continue
            if reason := call.token.why_void():
                call.cut_off_because = reason
            elif deadline < now:
                call.cut_off_because = "the client kept the server waiting too long"
                if not is_idle:
                    self._metrics.observe_refusal("stalled")
            elif is_idle:
                call.cut_off_because = "the server is stopping"
            else:
                continue
            call.connection.deadline = math.inf
            call.task.cancel()


def _require_scope(call: ServerCall, gallery: str) -> None:
    # Only the first message of an upload need name the gallery. The service ignores the others' names.
    name_counts = call.gallery is None or call.method.is_search
    scope = call.token.galleries
    allowed = scope is None or gallery in scope or (gallery == "" and not name_counts)
    if name_counts or not allowed:
        call.gallery = gallery[:_NAME_SHOWN_MAX]
    if not allowed:
        raise PermissionDeniedError(f"the token may not use a gallery named {call.gallery!r}")
