"""Which remote calls are sent again, when, and for how long. `aio.retrying` applies this.

An overload is left to gRPC's retry policy, which stops retrying while most calls fail. That policy allows
five attempts and no long stream, which is too little for a restart, so tenacity repeats an interrupted call.
"""

import json
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import tenacity

from veildex import wire
from veildex.calls import Call, Resumable
from veildex.errors import OverloadedError, UnavailableError, VeildexError

OUTAGE_S_MAX = 30.0  # how long a call waits for the server, if its client has no timeout
# They carry no request id, so a repeat could fail, or replace the secret that the first attempt made.
_TOKEN_CHANGES = frozenset({"CreateToken", "RotateToken", "RevokeToken"})
# While the server is away an attempt fails inside this process, so short pauses cost the server nothing.
_PAUSE_AFTER_INTERRUPTION = tenacity.wait_random_exponential(multiplier=0.005, max=0.5)
_PAUSE_AFTER_DROP = tenacity.wait_random(0.25, 0.75)

SERVICE_CONFIG = json.dumps(
    {
        "methodConfig": [
            {
                "name": [
                    {"service": method.containing_service.full_name, "method": method.name}
                    for method in wire.METHODS.values()
                    # gRPC hangs for ever on a stream of answers if the server dies meanwhile.
                    if not method.server_streaming and method.name not in _TOKEN_CHANGES
                ],
                "retryPolicy": {
                    "maxAttempts": 4,
                    "initialBackoff": "0.1s",
                    "maxBackoff": "1s",
                    "backoffMultiplier": 2,
                    "retryableStatusCodes": ["RESOURCE_EXHAUSTED"],
                },
            }
        ],
        "retryThrottling": {"maxTokens": 20, "tokenRatio": 0.1},
    }
)


class CallInterruptedError(UnavailableError):
    """The connection to a server that has answered before is lost, or the server cut the call off."""


class CallDroppedError(OverloadedError):
    """gRPC on the server refused the call unread. It does so when its queue is full, and as it stops.

    The two look the same, so the call is sent once more: a server that was stopping has gone by then.
    """


RETRY_CANDIDATES = (CallInterruptedError, OverloadedError)


class Attempts:
    """The attempts at one call. Its caller gets only the public kinds of error."""

    def __init__(self, call: Call, timeout_s: float | None) -> None:
        if timeout_s is not None and not call.lengthy:
            call = Call(call.method, call.request, call.sink, deadline=time.monotonic() + timeout_s)
        self._call = call
        self._outage_s_max = OUTAGE_S_MAX if timeout_s is None else timeout_s
        self._give_up_at = call.deadline  # Without a deadline, the wait counts from the first failure.
        self._interruption: CallInterruptedError | None = None
        self._drops = 0
        self.has_answers = False  # The caller has been given part of a stream.

    def next_call(self) -> Call:
        if isinstance(self._call.request, Resumable):
            return self._call._replace(request=self._call.request.remaining())
        return self._call

    def policy(self) -> dict[str, Any]:
        """The arguments for tenacity."""
        return {
            "retry": tenacity.retry_if_exception_type(RETRY_CANDIDATES),
            "after": self._note_failure,
            "wait": self._pause_s,
            "stop": self._should_stop,
            "retry_error_callback": self._give_up,
        }

    def _note_failure(self, state: tenacity.RetryCallState) -> None:
        error = _error_of(state)
        if isinstance(error, CallInterruptedError):
            self._interruption = error
        elif isinstance(error, CallDroppedError):
            self._drops += 1
        if self._give_up_at is None:
            self._give_up_at = time.monotonic() + self._outage_s_max

    def _pause_s(self, state: tenacity.RetryCallState) -> float:
        was_dropped = isinstance(_error_of(state), CallDroppedError)
        return _PAUSE_AFTER_DROP(state) if was_dropped else _PAUSE_AFTER_INTERRUPTION(state)

    def _should_stop(self, state: tenacity.RetryCallState) -> bool:
        assert self._give_up_at is not None
        if not self._is_repeatable() or time.monotonic() + state.upcoming_sleep >= self._give_up_at:
            return True
        error = _error_of(state)
        if isinstance(error, CallDroppedError):
            return self._drops > 1
        return isinstance(error, OverloadedError)  # It has had the retries that gRPC allows.

    def _is_repeatable(self) -> bool:
        request = self._call.request
        if isinstance(request, Iterator):
            return isinstance(request, Resumable)
        return self._call.method not in _TOKEN_CHANGES and not self.has_answers

    def _give_up(self, state: tenacity.RetryCallState) -> NoReturn:
        error = _error_of(state)
        if isinstance(error, CallInterruptedError):
            raise UnavailableError(str(error)) from None
        is_write = "request_id" in wire.METHODS[self._call.method].input_type.fields_by_name
        if is_write and self._interruption:  # An overload would promise that nothing was changed.
            raise UnavailableError(
                f"a write was cut off and may have been committed; its repeat was refused: {error}"
            ) from None
        if isinstance(error, CallDroppedError):
            raise OverloadedError(str(error)) from None
        raise error from None


def _error_of(state: tenacity.RetryCallState) -> VeildexError:
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, VeildexError)
    return error
