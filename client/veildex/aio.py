"""The asyncio client. Its methods are those of `veildex.Client` and `veildex.Gallery`, awaited."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self

from veildex.calls import Call, Transport, awaitable
from veildex.errors import DeadlineError, UnavailableError
from veildex.operations import administering, enrolling, handle, managing, searching, tokens
from veildex.remote import TIMEOUT_S, AsyncTransport, Tls
from veildex.streams import LATE, STREAMED, sole_result

__all__ = ["Client", "Gallery", "connect"]


class _StreamTransport:
    """See `veildex.streams`."""

    def __init__(self, inner: AsyncTransport) -> None:
        self._inner, self._turn, self._closed = inner, asyncio.Lock(), False
        self._open: dict[str, tuple[asyncio.Queue[Any], Any]] = {}

    async def call(self, call: Call) -> Any:
        if call.method not in STREAMED:
            return await self._inner.call(call)
        async with self._turn:
            if self._closed:
                return await self._inner.call(call)
            try:
                return await self._exchange(call)
            except UnavailableError:
                return await self._exchange(call)

    async def _exchange(self, call: Call) -> Any:
        async def requests(queue: asyncio.Queue[Any]) -> AsyncIterator[Any]:
            while message := await queue.get():
                yield message

        method, request, response = STREAMED[call.method]
        if method not in self._open:
            queue: asyncio.Queue[Any] = asyncio.Queue()
            opening = Call(method, requests(queue), id, lengthy=True)
            self._open[method] = queue, await self._inner.call(opening)
        queue, answers = self._open[method]
        try:
            queue.put_nowait(request(query=call.request.query))
            async with asyncio.timeout(self._inner.timeout_s):
                return response(result=sole_result(await anext(answers, None)))
        except BaseException as error:
            await self._end_all()
            if isinstance(error, TimeoutError):
                raise DeadlineError(LATE) from None
            raise

    async def close(self) -> None:
        self._closed = True
        async with self._turn:
            await self._end_all()

    async def _end_all(self) -> None:
        while self._open:
            queue, answers = self._open.popitem()[1]
            queue.put_nowait(None)
            await answers.aclose()


class Gallery(handle.GalleryHandle):
    """A handle on one gallery. `formats` is a method here, since it asks the server."""

    @asynccontextmanager
    async def stream(self) -> AsyncIterator["Gallery"]:
        """This gallery, with `identify` and `search` going down one open stream. For a camera."""
        if not isinstance(self._transport, AsyncTransport):  # It is a stream already.
            yield self
            return
        transport = _StreamTransport(self._transport)
        try:
            yield Gallery(transport, self.name, self._formats)
        finally:
            await transport.close()

    info = awaitable(handle.info)

    enrol = awaitable(enrolling.enrol)
    enrol_batches = awaitable(enrolling.enrol_batches)
    enrol_if_new = awaitable(enrolling.enrol_if_new)
    enrol_if_new_many = awaitable(enrolling.enrol_if_new_many)
    delete = awaitable(enrolling.delete)

    identify = awaitable(searching.identify)
    identify_many = awaitable(searching.identify_many)
    search = awaitable(searching.search)
    search_many = awaitable(searching.search_many)
    verify = awaitable(searching.verify)

    subject = awaitable(managing.subject)
    subjects = awaitable(managing.subjects)
    update = awaitable(managing.update)
    suspend = awaitable(managing.suspend)
    resume = awaitable(managing.resume)
    merge = awaitable(managing.merge)
    move_enrolment = awaitable(managing.move_enrolment)
    delete_enrolment = awaitable(managing.delete_enrolment)

    configure = awaitable(managing.configure)
    calibrate = awaitable(managing.calibrate)
    export = awaitable(managing.export)
    export_rows = awaitable(managing.export_rows)

    begin_renewal = awaitable(managing.begin_renewal)
    renew = awaitable(enrolling.renew)
    pending_renewal = awaitable(managing.pending_renewal)
    finish_renewal = awaitable(managing.finish_renewal)
    cancel_renewal = awaitable(managing.cancel_renewal)

    formats = awaitable(handle.live_formats)


class Client:
    """From `veildex.aio.connect`."""

    _gallery = Gallery

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    create_gallery = awaitable(administering.create_gallery)
    gallery = awaitable(administering.gallery)
    galleries = awaitable(administering.galleries)
    drop_gallery = awaitable(administering.drop_gallery)
    purge = awaitable(administering.purge)
    compact = awaitable(administering.compact)
    check = awaitable(administering.check)
    backup = awaitable(administering.backup)

    create_token = awaitable(tokens.create_token)
    rotate_token = awaitable(tokens.rotate_token)
    revoke_token = awaitable(tokens.revoke_token)
    tokens = awaitable(tokens.tokens)

    async def close(self) -> None:
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def connect(
    address: str, token: str | None = None, *, timeout_s: float | None = TIMEOUT_S, tls: Tls | None = None
) -> Client:
    """As `veildex.connect`. Call it inside the event loop that will use the client."""
    return Client(AsyncTransport(address, token, timeout_s, tls))
