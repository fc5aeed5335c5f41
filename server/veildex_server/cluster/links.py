"""The leader's end of one member's `Follow` stream: orders go out, and each reply settles a future."""

import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from veildex.errors import UnavailableError, VeildexError
from veildex.v1 import replication_pb2 as pb
from veildex_server.engine.replica import Position

PULSE_S = 0.5  # A follower that has nothing to reply says so this often.
_SILENCE_S_MAX = 2.5


class Link:
    """Any thread may call any method. An order that fails closes the link, and the member starts afresh."""

    def __init__(self, first: pb.FollowRequest, send: Callable[[pb.FollowResponse | None], object]) -> None:
        """`send` must not block. None ends the stream."""
        self.hello, self.member, self.is_damaged = first.hello, first.hello.member, first.damaged
        self.position = Position(first.hello.term, first.hello.number)  # when it said hello
        self.closed_because = ""
        self._send, self._heard_at = send, time.monotonic()
        self._ids = itertools.count(1)
        self._unanswered: dict[int, Future[bool]] = {}
        self._lock = threading.Lock()

    def order(self, **order: Any) -> Future[bool]:
        """The result is whether it was carried out."""
        outcome: Future[bool] = Future()
        with self._lock:
            if self.closed_because:
                outcome.set_result(False)
            else:
                message = pb.FollowResponse(id=next(self._ids), **order)
                self._unanswered[message.id] = outcome
                self._send(message)
        return outcome

    def require(self, outcome: Future[bool], timeout_s: float | None = None) -> None:
        if not wait([outcome], timeout_s).done:
            self.close("it is too slow")
        if not outcome.result():
            raise UnavailableError(self.closed_because)

    def hear(self, reply: pb.FollowRequest) -> None:
        self._heard_at, self.is_damaged = time.monotonic(), reply.damaged
        if reply.failure:
            self.close(reply.failure)
        with self._lock:
            if outcome := self._unanswered.pop(reply.order, None):
                outcome.set_result(True)

    def close_if_silent(self) -> None:
        if time.monotonic() - self._heard_at > _SILENCE_S_MAX:
            self.close("it has fallen silent")

    def close(self, because: str) -> None:
        with self._lock:
            if self.closed_because:
                return
            self.closed_because = because
            self._send(None)
            while self._unanswered:
                self._unanswered.popitem()[1].set_result(False)


def for_log(error: Exception) -> str:
    """Only our own errors are known to name no subject."""
    return str(error) if isinstance(error, VeildexError) else type(error).__name__
