# Generated from veildex/aio/draining.py by `make blocking`. Edit that file, not this one.
"""Make a call whose answer is a stream."""

from contextlib import closing

from veildex.calls import Call, Transport


def drain(transport: Transport, call: Call) -> None:
    """Pass each answer to the call's sink. Whatever that raises ends the call, and reaches the caller."""
    assert call.sink is not None
    with closing(transport.call(call)) as answers:  # Closing gives back the call's snapshot.
        for answer in answers:
            call.sink(answer)
