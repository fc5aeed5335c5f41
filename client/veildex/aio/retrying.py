"""The transport of a connected client. It gives each call its deadline, and repeats it as `retries` says."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from tenacity import AsyncRetrying

from veildex.calls import AsyncTransport, Call
from veildex.retries import RETRY_CANDIDATES, Attempts


class RetryingTransport:
    def __init__(self, inner: AsyncTransport, timeout_s: float | None, members: int) -> None:
        self.inner = inner  # It makes one attempt at each call.
        self.timeout_s = timeout_s
        self.members = members  # how many addresses `inner` has

    async def call(self, call: Call) -> Any:
        attempts = Attempts(call, self.timeout_s, self.members)
        if call.sink:
            return self._answers(attempts)
        if trial := attempts.trial_call():
            await self.call(trial)
        try:
            return await self.inner.call(attempts.next_call())  # Inside tenacity it would take 30 µs more.
        except RETRY_CANDIDATES as error:
            return await self._repeat(attempts, error)

    async def _repeat(self, attempts: Attempts, first_error: Exception) -> Any:
        async for attempt in AsyncRetrying(**attempts.policy()):
            with attempt:
                if attempt.retry_state.attempt_number == 1:
                    raise first_error  # for the policy to judge
                return await self.inner.call(attempts.next_call())

    async def _answers(self, attempts: Attempts) -> AsyncIterator[Any]:
        async for attempt in AsyncRetrying(**attempts.policy()):
            with attempt:
                answers = await self.inner.call(attempts.next_call())
                async with aclosing(answers):
                    async for answer in answers:
                        attempts.note_answer()
                        yield answer

    async def close(self) -> None:
        await self.inner.close()
