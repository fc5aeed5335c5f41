"""Which remote calls are sent again, when, and for how long. `aio.retrying` applies this.

An overload is left to gRPC's retry policy, which stops retrying while most calls fail. That policy allows
five attempts and no long stream, which is too little for a restart, so tenacity repeats an interrupted call.
Which member of a cluster gets the repeat is up to `remote`.
"""

import json
import time
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NoReturn

import tenacity

from veildex import wire
from veildex.calls import Call, Resumable
from veildex.errors import DeadlineError, OverloadedError, UnavailableError, VeildexError
from veildex.v1 import gallery_pb2 as pb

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
    """The call ended without a result, and may be worth repeating. A plain one was cut off by the server."""


class ConnectionFailedError(CallInterruptedError):
    """The connection could not be made, or was lost."""

    def __init__(self, message: str, address: str, *, was_sent: bool, is_outage: bool) -> None:
        super().__init__(message)
        self.address = address
        self.was_sent = was_sent  # False only if the call cannot have reached the server.
        self.is_outage = is_outage  # Some address has answered this client before.


class CallRefusedError(CallInterruptedError):
    """The server answered that it cannot serve now. A write may still have been committed."""


class CallDroppedError(OverloadedError):
    """gRPC on the server refused the call unread. It does so when its queue is full, and as it stops.

    The two look the same, so the call is sent once more: a server that was stopping has gone by then.
    """


RETRY_CANDIDATES = (CallInterruptedError, OverloadedError, DeadlineError)
# A deadline is among them because a member that is stuck can still answer pings.
REASONS_TO_LEAVE = (ConnectionFailedError, CallRefusedError, CallDroppedError, DeadlineError)


class Attempts:
    """The attempts at one call. Its caller gets only the public kinds of error."""

    def __init__(self, call: Call, timeout_s: float | None, members: int) -> None:
        if timeout_s is not None and not call.lengthy:
            call = call._replace(deadline=time.monotonic() + timeout_s)
        self._call = call
        self._members = members
        self._outage_s_max = OUTAGE_S_MAX if timeout_s is None else timeout_s
        self._give_up_at = call.deadline  # Without a deadline, the wait counts from the first failure.
        self._may_have_run = False
        self._refusal: CallRefusedError | None = None  # the latest
        self._never_answered: dict[str, ConnectionFailedError] = {}  # by address
        self._drops = 0
        self._has_answers = False  # The caller has been given part of a stream.

    def trial_call(self) -> Call | None:
        """A read that finds a working member first, for a call that cannot be repeated once it is sent."""
        if self._members == 1 or self._call.method not in _TOKEN_CHANGES:
            return None
        # As a lengthy call it keeps this deadline, and gets none of its own.
        return Call("ListGalleries", pb.ListGalleriesRequest(), lengthy=True, deadline=self._call.deadline)

    def note_answer(self) -> None:
        """Part of a stream has come, so any outage is over. A long call may meet another."""
        self._has_answers = True
        self._give_up_at, self._refusal, self._drops = self._call.deadline, None, 0

    def next_call(self) -> Call:
        if not isinstance(self._call.request, Resumable):
            return self._call
        requests = self._call.request.remaining()
        first_two = list(islice(requests, 2))  # A lone message spares gRPC a thread.
        return self._call._replace(
            request=first_two[0] if len(first_two) == 1 else chain(first_two, requests)
        )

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
        if isinstance(error, CallInterruptedError) and not _is_unsent(error):
            self._may_have_run = True
        if isinstance(error, ConnectionFailedError) and not error.is_outage:
            self._never_answered[error.address] = error
        else:
            self._never_answered.clear()
        if isinstance(error, CallRefusedError):
            self._refusal = error
        elif isinstance(error, CallDroppedError):
            self._drops += 1
        if self._give_up_at is None:
            self._give_up_at = time.monotonic() + self._outage_s_max

    def _pause_s(self, state: tenacity.RetryCallState) -> float:
        if state.attempt_number % self._members:  # Each member gets a try between two pauses.
            return 0
        was_dropped = isinstance(_error_of(state), CallDroppedError)
        return _PAUSE_AFTER_DROP(state) if was_dropped else _PAUSE_AFTER_INTERRUPTION(state)

    def _should_stop(self, state: tenacity.RetryCallState) -> bool:
        assert self._give_up_at is not None
        error = _error_of(state)
        if not self._is_repeatable(error) or time.monotonic() + state.upcoming_sleep >= self._give_up_at:
            return True
        if len(self._never_answered) == self._members:  # The addresses or the certificates are wrong.
            return True
        if isinstance(error, CallDroppedError):
            return self._drops > self._members
        # A deadline is final, and an overload has had the retries that gRPC allows.
        return not isinstance(error, CallInterruptedError)

    def _is_repeatable(self, error: VeildexError) -> bool:
        request = self._call.request
        if isinstance(request, Iterator):
            return isinstance(request, Resumable)
        if self._call.method in _TOKEN_CHANGES:
            return self._members > 1 and _is_unsent(error)
        return not self._has_answers

    def _give_up(self, state: tenacity.RetryCallState) -> NoReturn:
        error = _error_of(state)
        if self._refusal and error is not self._refusal and not isinstance(error, OverloadedError):
            raise UnavailableError(f"{self._refusal}; then {error}") from None  # The refusal names the cause.
        if self._never_answered:
            raise UnavailableError("; ".join(map(str, self._never_answered.values()))) from None
        if isinstance(error, CallInterruptedError):
            raise UnavailableError(str(error)) from None
        if isinstance(error, DeadlineError):
            raise error from None
        is_write = "request_id" in wire.METHODS[self._call.method].input_type.fields_by_name
        if is_write and self._may_have_run:  # An overload would promise that nothing was changed.
            raise UnavailableError(
                f"a write was cut off and may have been committed; its repeat was refused: {error}"
            ) from None
        if isinstance(error, CallDroppedError):
            raise OverloadedError(str(error)) from None
        raise error from None


def _is_unsent(error: VeildexError) -> bool:
    return isinstance(error, ConnectionFailedError) and not error.was_sent


def _error_of(state: tenacity.RetryCallState) -> VeildexError:
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, VeildexError)
    return error
