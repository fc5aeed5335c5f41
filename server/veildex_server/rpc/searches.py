"""The queue of searches. Single probes that wait with the same query run as one batch.

A probe that finds nothing of its kind running starts at once. Those that arrive meanwhile gather, and share
the next pass over the gallery. A small gallery is searched on the event loop itself, and so is a quick
probe when the server is quiet.
Only the event loop uses this, apart from the work that it hands to threads.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from veildex.errors import OverloadedError
from veildex_server.engine.values import Answer, Answers, Packed, Query
from veildex_server.rpc.lanes import Lane, Pending

T = TypeVar("T")
_WAIT_S_MAX = 1.0  # Once the first in the queue has waited so long, newcomers are refused.
_BATCH_PROBES_MAX = 128
_GATHER_S_MAX, _GATHERED_MAX = 0.003, 16
_ON_LOOP_S_MAX = 0.004  # A lone search that took less than this last time is made on the event loop,
_QUIET_S = 0.0003  # unless it follows that one so closely that calls must be waiting.
_VAIN_WAIT_PAUSE_S = 0.05
_CROWD_S = 0.006  # Peers who call within so long of each other are calling together.

Outcome = tuple[Answer, Answers]
AnswerProbes = Callable[[Query, Sequence[Packed], int], Answers]


class _Joined(NamedTuple):
    format_id: str
    bits: bytes
    hints: bytes


class _Probe(NamedTuple):
    templates: Sequence[Packed]  # one for each format
    outcome: asyncio.Future[Outcome]


class _Timing(NamedTuple):
    kind: Hashable = None
    seconds: float = 0.0
    ended_at: float = 0.0


@dataclass(eq=False)
class _Turn:
    """One turn on a thread: a batch of probes, or some other piece of a search."""

    query: Query | None = None
    kind: Hashable = None  # Probes of one kind have equal queries and templates of equal sizes.
    probes: list[_Probe] = field(default_factory=list)
    granted: asyncio.Future[None] | None = None
    since: float = field(default_factory=time.monotonic)


def _kind_of(query: Query, templates: Sequence[Packed]) -> Hashable:
    return query, *[(each.format_id, len(each.bits), len(each.hints)) for each in templates]


def _join(probes: Sequence[_Probe]) -> Sequence[Packed]:
    if len(probes) == 1:
        return probes[0].templates
    joined = []
    for same_format in zip(*[probe.templates for probe in probes], strict=True):
        bits = b"".join([each.bits for each in same_format])
        hints = b"".join([each.hints for each in same_format])
        joined.append(_Joined(same_format[0].format_id, bits, hints))
    return joined


def _tell(probes: Sequence[_Probe], outcomes: Sequence[Outcome | Exception]) -> None:
    for probe, outcome in zip(probes, outcomes, strict=True):
        if probe.outcome.cancelled():
            continue
        if isinstance(outcome, Exception):
            probe.outcome.set_exception(outcome)
        else:
            probe.outcome.set_result(outcome)


class _BriefProbes:
    """Probes of small galleries, which the event loop will search for together."""

    def __init__(self) -> None:
        self.probes: dict[tuple[Query, Hashable], list[_Probe]] = {}
        self.count = 0
        self.timer: asyncio.TimerHandle | None = None
        self._peers: set[str] = set()
        self._crowd, self._ended_at = 1, 0.0

    def add(self, query: Query, probe: _Probe, peer: str) -> None:
        self.probes.setdefault((query, _kind_of(query, probe.templates)), []).append(probe)
        self._peers.add(peer)
        self.count += 1

    def end(self, previous: "_BriefProbes") -> None:
        if self.timer:
            self.timer.cancel()
        peers = self._peers | previous._peers if previous._is_recent() else self._peers
        self._crowd, self._ended_at = min(len(peers), _GATHERED_MAX), time.monotonic()

    def expected_next(self) -> int:
        return self._crowd if self._is_recent() else 1

    def _is_recent(self) -> bool:
        return time.monotonic() - self._ended_at < _CROWD_S


class SearchQueue:
    def __init__(self, answer_probes: AnswerProbes, threads: int, waiting_max: int) -> None:
        self.waiting = 0
        self._answer_probes, self._waiting_max = answer_probes, waiting_max
        self._lane, self._threads, self._idle_threads = Lane("search", threads), threads, threads
        self._last_search = _Timing()
        self._turns: deque[_Turn] = deque()
        self._gathering: dict[Hashable, _Turn] = {}
        self._brief, self._last_brief = _BriefProbes(), _BriefProbes()
        self._gather_from = 0.0
        self._running_kinds: set[Hashable] = set()

    def close(self) -> None:
        self._lane.close()

    def require_room(self) -> None:
        if self._turns and (
            self.waiting >= self._waiting_max or time.monotonic() - self._turns[0].since > _WAIT_S_MAX
        ):
            raise OverloadedError("the server has too many searches waiting; try again later")

    def answer(self, query: Query, templates: Sequence[Packed]) -> asyncio.Future[Outcome]:
        """Search for one probe."""
        self.require_room()
        kind = _kind_of(query, templates)
        outcome: asyncio.Future[Outcome] = asyncio.Future()
        if self._is_alone_and_quick(kind):
            probes = [_Probe(templates, outcome)]
            _tell(probes, self._timed(kind, self._search, query, probes))
            return outcome
        turn = self._gathering.get(kind)
        if turn is None or len(turn.probes) == _BATCH_PROBES_MAX:
            turn = self._gathering[kind] = _Turn(query, kind)
            self._turns.append(turn)
        turn.probes.append(_Probe(templates, outcome))
        self.waiting += 1
        self._start_turns()
        return outcome

    def _is_alone_and_quick(self, kind: Hashable) -> bool:
        """Then handing it to a thread and back would take a good part of its time, and spare nobody."""
        last = self._last_search
        is_quiet = self._idle_threads == self._threads and time.monotonic() - last.ended_at > _QUIET_S
        return is_quiet and last.kind == kind and last.seconds < _ON_LOOP_S_MAX

    def _timed(self, kind: Hashable, work: Callable[..., T], *arguments: Any) -> T:
        began = time.monotonic()
        result = work(*arguments)
        self._last_search = _Timing(kind, (now := time.monotonic()) - began, now)
        return result

    def answer_briefly(self, query: Query, templates: Sequence[Packed], peer: str) -> asyncio.Future[Outcome]:
        """Search for one probe, where that is less work than handing it to a thread.

        gRPC hands over one call at a time, however many it has. So while several peers are calling, a
        probe waits a moment for the others. A peer who is alone does not wait.
        """
        outcome: asyncio.Future[Outcome] = asyncio.Future()
        self._brief.add(query, _Probe(templates, outcome), peer)
        if self._brief.count >= self._last_brief.expected_next() or time.monotonic() < self._gather_from:
            self._search_brief()
        elif not self._brief.timer:
            self._brief.timer = outcome.get_loop().call_later(_GATHER_S_MAX, self._search_brief)
        return outcome

    def _search_brief(self) -> None:
        gathered, self._brief = self._brief, _BriefProbes()
        if gathered.timer and gathered.count == 1:  # The peers call one after another, and not together.
            self._gather_from = time.monotonic() + _VAIN_WAIT_PAUSE_S
        gathered.end(self._last_brief)
        self._last_brief = gathered
        while gathered.probes:
            (query, _), probes = gathered.probes.popitem()
            _tell(probes, self._search(query, probes))

    async def run(
        self, work: Callable[[], T], abandon: Callable[[], None], *, begun: bool, kind: Hashable = None
    ) -> T:
        """Do any other piece of a search. One that has `begun` is not refused.

        Pieces of one `kind`, if that is given, take about as long as each other.
        """
        if not begun:
            self.require_room()
        work = partial(self._timed, kind, work)
        if kind and self._is_alone_and_quick(kind):
            return work()
        granted = Pending[None](abandon)
        self._turns.append(_Turn(granted=granted))
        self.waiting += 1
        self._start_turns()
        try:
            await granted
            return await self._lane.run(work, abandon)
        finally:
            self._end_turn(None)

    def _start_turns(self) -> None:
        while self._idle_threads:
            turn = next((each for each in self._turns if each.kind not in self._running_kinds), None)
            if turn is None:
                return
            self._turns.remove(turn)
            self._idle_threads -= 1
            self.waiting -= len(turn.probes) or 1
            if turn.granted is not None:
                turn.granted.set_result(None)
            else:
                self._start_batch(turn)

    def _end_turn(self, kind: Hashable) -> None:
        self._idle_threads += 1
        self._running_kinds.discard(kind)
        self._start_turns()

    def _start_batch(self, turn: _Turn) -> None:
        assert turn.query
        if self._gathering.get(turn.kind) is turn:
            del self._gathering[turn.kind]
        self._running_kinds.add(turn.kind)
        probes = [probe for probe in turn.probes if not probe.outcome.cancelled()]
        work = partial(self._timed, turn.kind, self._search, turn.query, probes)
        self._lane.run(work, lambda: None).add_done_callback(partial(self._end_batch, turn.kind, probes))

    def _end_batch(self, kind: Hashable, probes: Sequence[_Probe], done: asyncio.Future[Any]) -> None:
        self._end_turn(kind)
        _tell(probes, done.result())

    def _search(self, query: Query, probes: Sequence[_Probe]) -> list[Outcome | Exception]:
        if not probes:
            return []
        try:
            batch = self._answer_probes(query, _join(probes), len(probes))
        except Exception as error:
            if len(probes) == 1:
                return [error]
            return [outcome for probe in probes for outcome in self._search(query, [probe])]  # Whose fault?
        return [(answer, batch) for answer in batch.answers]
