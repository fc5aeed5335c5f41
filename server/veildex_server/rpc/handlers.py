"""Run the calls that need a token, on the event loop. A call holds a thread only while it has work to do.

Every method is served as if it took a stream, which is the same on the wire. So we do the reading:
none for a caller who is refused, and none without a time limit.
"""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable, Generator, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

import grpc

from veildex import wire
from veildex.errors import (
    InvalidInputError,
    OverloadedError,
    SubjectNotFoundError,
    UnavailableError,
    VeildexError,
)
from veildex_server.engine.engine import Engine
from veildex_server.rpc import decode, encode
from veildex_server.rpc.guard import Guard, Method, ServerCall
from veildex_server.rpc.lanes import Lane, Pending
from veildex_server.rpc.metrics import Metrics
from veildex_server.rpc.policy import Queue
from veildex_server.rpc.searches import SearchQueue
from veildex_server.rpc.uploads import Upload
from veildex_server.settings import Settings

T = TypeVar("T")
Serve = Callable[..., Any]  # a method of the service
Shape = Callable[[ServerCall, Serve], Awaitable[bytes | None]]  # runs a call, and returns its last response

_log = logging.getLogger(__name__)
_NO_RETRY = ("grpc-retry-pushback-ms", "-1")
# Less work than this costs less than handing it to a thread, so the event loop does it.
_BRIEF_UPLOAD_BYTES = 1 << 15
_BRIEF_SEARCH_BITS = 1 << 25
_BRIEF_PROBES_MAX = 7


class Handlers:
    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        guard: Guard,
        metrics: Metrics,
        searches: SearchQueue,
        lanes: Mapping[Queue, Lane],
    ) -> None:
        self._settings, self._engine, self._guard, self._metrics = settings, engine, guard, metrics
        self._searches, self._lanes = searches, lanes

    def handler(self, method: Method, serve: Serve) -> Any:
        """Where we can, the last response is returned, so that it and the status are sent in one step."""
        shape: Shape
        if method.is_upload:
            shape = self._upload
        elif method.is_search:
            shape = self._search_stream if method.takes_stream else self._search
        else:
            shape = self._download if method.gives_stream else self._unary

        async def handle(_: Any, context: Any) -> bytes | None:
            call = ServerCall(method, context, self._settings)
            try:
                last_response = await self._run(call, shape, serve)
                self._guard.account(call, "OK")
                return last_response
            except asyncio.CancelledError:
                await self._cancelled(call)
            except Exception as error:
                await self._failed(call, error)
            finally:
                self._guard.release(call)

        if method.gives_stream and not method.is_upload:
            return grpc.stream_stream_rpc_method_handler(handle)
        return grpc.stream_unary_rpc_method_handler(handle)

    def _run(self, call: ServerCall, shape: Shape, serve: Serve) -> Awaitable[bytes | None]:
        self._guard.admit(call)
        return shape(call, serve)

    # The shapes of a call

    async def _unary(self, call: ServerCall, serve: Serve) -> bytes:
        request = await self._first_request(call)
        work = partial(serve, request, call.caller)
        try:
            response = work() if call.method.policy.queue is Queue.NONE else await self._in_queue(call, work)
        except SubjectNotFoundError:
            if not call.view.unknown_subject:
                raise
            response = call.view.unknown_subject()
        return self._guard.show(call, response)

    async def _download(self, call: ServerCall, serve: Serve) -> None:
        with closing(serve(await self._first_request(call), call.caller)) as responses:
            coming = self._in_queue(call, partial(next, responses, None))
            while (response := await coming) is not None:
                coming = self._in_queue(
                    call, partial(next, responses, None)
                )  # It is made as this one is sent.
                try:
                    await call.connection.write(self._guard.show(call, response), paced=True)
                except BaseException:
                    with suppress(Exception):  # The generator cannot be closed while a thread is in it.
                        await coming
                    raise

    async def _upload(self, call: ServerCall, serve: Serve) -> bytes:
        request = await self._first_request(call)
        upload: Upload = serve(request, call.caller)
        with closing(upload):
            while request is not None:
                if call.received_bytes <= _BRIEF_UPLOAD_BYTES:
                    upload.add(request)
                else:
                    await self._in_queue(call, partial(upload.add, request))
                request = await self._next_request(call)
            upload.require_room()  # gRPC's clients retry only a refusal that has no headers.
            await call.connection.require_clean_end()
            if begun := upload.begin():
                pending = Pending[list[Any]](call.abandon)
                begun.add_done_callback(lambda done: pending.settle(lambda: upload.responses(done.result())))
                responses = await pending
            else:
                responses = await self._in_queue(call, upload.finish)
        self._guard.account(call, "OK")
        for response in responses[:-1]:
            await call.connection.write(self._guard.show(call, response), paced=True)
        return self._guard.show(call, responses[-1])

    async def _search(self, call: ServerCall, serve: Serve) -> bytes:
        self._searches.require_room()  # The cheapest refusal is one that reads no message.
        request = await self._first_request(call)
        if request.query.HasField("enrolment"):
            response = await self._searches.run(
                partial(serve, request, call.caller), call.abandon, begun=False
            )
        else:
            response = call.method.response_class()
            await self._search_with_others(call, request, response.result)
        return self._guard.show(call, response)

    async def _search_stream(self, call: ServerCall, serve: Serve) -> None:
        """Each message counts as a call."""
        has_begun = False
        while (request := await self._next_request(call)) is not None:
            if call.probes == 1 and not request.query.HasField("enrolment"):
                response = call.method.response_class()
                await self._search_with_others(call, request, response.results.add())
                await call.connection.write(self._guard.show(call, response))
            else:
                await self._search_alone(call, request, serve, has_begun and call.probes > 1)
            self._guard.account(call, "OK")
            has_begun = True
            request = response = None  # An idle stream keeps no probe.

    # Their steps

    def _read(self, call: ServerCall) -> Awaitable[bytes | None]:
        return call.connection.read(paced=call.method.is_upload)

    async def _next_request(self, call: ServerCall) -> Any:
        """Once it is known to be allowed; None at the end."""
        data = await self._read(call)
        if data is None:
            return None
        request = self._guard.vet(call, data)
        if call.probes and call.token.rate and (wait_s := call.token.rate.spend(call.probes)):
            await asyncio.sleep(wait_s)
            call.check()
        return request

    async def _first_request(self, call: ServerCall) -> Any:
        request = await self._next_request(call)
        if request is None:
            raise InvalidInputError(f"{call.method.name} needs a message, and received none")
        return request

    def _in_queue(self, call: ServerCall, work: Callable[[], T]) -> Awaitable[T]:
        """The work begins at once."""

        def unless_abandoned() -> T:
            call.check()
            return work()

        return self._lanes[call.method.policy.queue].run(unless_abandoned, call.abandon)

    def _is_brief(self, call: ServerCall) -> bool:
        bits = self._engine.search_bits(call.gallery or "")
        return call.probes <= _BRIEF_PROBES_MAX and bits * call.probes <= _BRIEF_SEARCH_BITS

    async def _search_with_others(self, call: ServerCall, request: Any, result: Any) -> None:
        decides = bool(call.method.policy.decides)
        query, templates = decode.query(request.query, decides), request.query.probes[:]
        if self._is_brief(call):
            answer, batch = await self._searches.answer_briefly(query, templates, call.peer)
        else:
            answer, batch = await self._searches.answer(query, templates)
        call.check()
        encode.result(result, answer, batch, decides)

    async def _search_alone(self, call: ServerCall, request: Any, serve: Serve, has_begun: bool) -> None:
        """A batch takes a turn for each response, so that it shares the cores."""
        query = decode.query(request.query, bool(call.method.policy.decides))
        responses: Generator[Any] = serve(request, call.caller)
        is_brief, step, unanswered = self._is_brief(call), partial(next, responses, None), call.probes or 1
        with closing(responses):
            while unanswered > 0:
                kind = query, unanswered
                response = (
                    step()
                    if is_brief
                    else await self._searches.run(step, call.abandon, begun=has_begun, kind=kind)
                )
                if response is None:
                    return
                has_begun, unanswered = True, unanswered - len(response.results)
                await call.connection.write(self._guard.show(call, response))

    # Their ends

    async def _cancelled(self, call: ServerCall) -> NoReturn:
        self._guard.account(call, "CANCELLED" if call.context.time_remaining() != 0 else "DEADLINE_EXCEEDED")
        if call.cut_off_because:
            trailers = ((wire.ERROR_KEY, UnavailableError.__name__),)
            await call.context.abort(grpc.StatusCode.CANCELLED, call.cut_off_because, trailers)
        raise asyncio.CancelledError

    async def _failed(self, call: ServerCall, error: Exception) -> NoReturn:
        if isinstance(error, grpc.aio.BaseError):  # A message could not be sent, so the client has gone.
            await self._cancelled(call)
        if not isinstance(error, VeildexError):
            # The error's own text may quote a subject, so only its kind and place are logged.
            where = "".join(traceback.format_tb(error.__traceback__))
            _log.error("%s failed with %s", call.method.name, type(error).__name__, extra={"where": where})
            error = VeildexError("internal error; the server's log has more")
        if call.has_request:
            self._metrics.observe_error(error)
        self._guard.account(call, error.status)
        # A full disk or a rate limit shares its status with an overload, but is not worth a prompt retry.
        trailers = [(wire.ERROR_KEY, type(error).__name__)]
        if error.status == OverloadedError.status and type(error) is not OverloadedError:
            trailers.append(_NO_RETRY)
        await call.context.abort(grpc.StatusCode[error.status], str(error), tuple(trailers))
        raise AssertionError("abort raises")
