# Generated from veildex/aio/retrying.py by `make blocking`. Edit that file, not this one.
"""The transport of a connected client. It gives each call its deadline, and repeats it as `retries` says."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from tenacity import Retrying

from veildex.calls import Call, Transport
from veildex.retries import RETRY_CANDIDATES, Attempts


class RetryingTransport:
    def __init__(self, inner: Transport, timeout_s: float | None, members: int) -> None:
        self.inner = inner  # It makes one attempt at each call.
        self.timeout_s = timeout_s
        self.members = members  # how many addresses `inner` has

    def call(self, call: Call) -> Any:
        attempts = Attempts(call, self.timeout_s, self.members)
        if call.sink:
            return self._answers(attempts)
        if trial := attempts.trial_call():
            self.call(trial)
        try:
            return self.inner.call(attempts.next_call())  # Inside tenacity it would take 30 µs more.
        except RETRY_CANDIDATES as error:
            return self._repeat(attempts, error)

    def _repeat(self, attempts: Attempts, first_error: Exception) -> Any:
        for attempt in Retrying(**attempts.policy()):
            with attempt:
                if attempt.retry_state.attempt_number == 1:
                    raise first_error  # for the policy to judge
                return self.inner.call(attempts.next_call())

    def _answers(self, attempts: Attempts) -> Iterator[Any]:
        for attempt in Retrying(**attempts.policy()):
            with attempt:
                answers = self.inner.call(attempts.next_call())
                with closing(answers):
                    for answer in answers:
                        attempts.note_answer()
                        yield answer

    def close(self) -> None:
        self.inner.close()
