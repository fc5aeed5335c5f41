"""Make a call whose answer is a stream."""

from contextlib import aclosing

from veildex.calls import AsyncTransport, Call


async def drain(transport: AsyncTransport, call: Call) -> None:
    """Pass each answer to the call's sink. Whatever that raises ends the call, and reaches the caller."""
    assert call.sink is not None
    async with aclosing(await transport.call(call)) as answers:  # Closing gives back the call's snapshot.
        async for answer in answers:
            call.sink(answer)
