"""Follow one leader: call it, and carry out its orders until the stream ends."""

import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import grpc

from veildex import wire
from veildex.errors import DamageError, UnavailableError
from veildex.v1 import replication_pb2 as pb
from veildex_server.cluster.links import PULSE_S, for_log
from veildex_server.cluster.peers import Peers
from veildex_server.cluster.registry import ClusterView
from veildex_server.engine.replica import Append, Position, ReplicaEngine, Shipment

_METHODS = pb.DESCRIPTOR.services_by_name["ReplicationService"].methods_by_name
_SIDE_THREADS = 8  # for one shared file, and a wait for each purge
_READERS_POLL_S = 0.1


class Follower:
    def __init__(self, engine: ReplicaEngine, peers: Peers, view: ClusterView) -> None:
        self.epoch = view.epoch
        self.has_heard = False  # any order
        self.has_installed = False  # It was behind, and has at least begun to catch up.
        self._engine, self._peers, self._address = engine, peers, view.addresses[view.leader]
        self._replies: SimpleQueue[pb.FollowRequest | None] = SimpleQueue()
        self._calls: set[Any] = set()
        self._ended = threading.Event()

    def run(self) -> str:
        """Returns why it ended, once nothing of this leader's is being done any more."""
        with self._peers.channel(self._address) as self._channel, ThreadPoolExecutor(_SIDE_THREADS) as aside:
            follow = self._channel.stream_stream(
                wire.path(_METHODS["Follow"]),
                pb.FollowRequest.SerializeToString,
                pb.FollowResponse.FromString,
            )
            try:
                for order in self._answers(follow, self._requests()):
                    self.has_heard = True
                    work = partial(self._reply, order.id, partial(self._carry_out, order))
                    if order.WhichOneof("order") in ("share", "await_readers"):
                        aside.submit(work)
                    elif failure := work():
                        self._ended.wait(PULSE_S)  # for the leader to hear of it, and so as not to spin
                        return failure
            except UnavailableError as error:
                return "it leads no more" if self._ended.is_set() else str(error)
            finally:
                self.stop()
        return "the leader ended the stream"

    def observe(self, view: ClusterView) -> None:
        if view.epoch != self.epoch:
            self.stop()

    def stop(self) -> None:
        """It never blocks."""
        self._ended.set()
        self._replies.put(None)
        for call in self._calls.copy():
            call.cancel()

    def _answers(self, method: Any, request: Any) -> Generator[Any]:
        call = method(request, metadata=self._peers.metadata)
        self._calls.add(call)
        try:
            if self._ended.is_set():
                call.cancel()
            yield from call
        except grpc.RpcError as error:
            raise UnavailableError(error.details()) from None
        finally:
            self._calls.discard(call)
            call.cancel()

    def _requests(self) -> Iterator[pb.FollowRequest]:
        engine, identity = self._engine, self._engine.identity
        assert identity
        hello = pb.FollowRequest.Hello(epoch=self.epoch, **identity._asdict(), **engine.position._asdict())
        hello.made_at = engine.stamp.made_at if engine.stamp else 0
        message: pb.FollowRequest | None = pb.FollowRequest(hello=hello)
        while message is not None:
            message.damaged = bool(engine.damaged_galleries)
            yield message
            try:
                message = self._replies.get(timeout=PULSE_S)
            except Empty:
                message = pb.FollowRequest()

    def _reply(self, order_id: int, work: Callable[[], None]) -> str:
        """Returns what went wrong, if anything."""
        reply = pb.FollowRequest(order=order_id)
        try:
            work()
        except Exception as error:
            reply.failure = for_log(error)
            reply.suspects_leader = isinstance(error, DamageError)
        self._replies.put(reply)
        return reply.failure

    def _carry_out(self, order: pb.FollowResponse) -> None:
        engine = self._engine
        match order.WhichOneof("order"):
            case "prepare":
                prepare = order.prepare
                appends = [Append(each.file, each.offset, each.data) for each in prepare.appends]
                engine.prepare(Shipment(prepare.changes, appends, prepare.ends_erasure), self._fetch)
            case "apply":
                engine.settle(Position(order.apply.term, order.apply.number)).result()
            case "install":
                self.has_installed = True
                engine.install(order.install, self._fetch)
            case "receipts":
                engine.keep_receipts(list(zip(order.receipts.keys, order.receipts.values, strict=True)))
            case "share":
                engine.receive(order.share.file, order.share.size_bytes, self._fetch)
            case "await_readers":
                while not engine.wait_for_readers(_READERS_POLL_S) and not self._ended.is_set():
                    pass

    def _fetch(self, name: str, start: int, end: int) -> Iterator[bytes]:
        fetch = self._channel.unary_stream(
            wire.path(_METHODS["Fetch"]), pb.FetchRequest.SerializeToString, pb.FetchResponse.FromString
        )
        with closing(self._answers(fetch, pb.FetchRequest(file=name, start=start, end=end))) as pieces:
            for piece in pieces:
                yield piece.data
