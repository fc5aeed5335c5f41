"""Load for a gRPC server that costs about a tenth of the CPU that serving it does.

A gRPC client costs more than the server, and h2load sends one body over and over, where each enrolment needs
its own subject and request id. So this writes HTTP/2 frames itself (RFC 9113), and reads only their heads.
"""

import selectors
import socket
import struct
import time
from collections.abc import Iterator
from typing import NamedTuple, Self

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
_END_STREAM, _ACK, _END_HEADERS = 1, 1, 4
_FRAME_HEAD = struct.Struct(">BHBBI")  # The length takes the first two fields.
_FIRST_DYNAMIC_HEADER = 62
_PATIENCE_S = 30


class Outcome(NamedTuple):
    began: float
    ended: float
    is_answered: bool  # A call that fails ends without a message.


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return _FRAME_HEAD.pack(0, len(payload), kind, flags, stream) + payload


def _new_header(name: str, value: str) -> bytes:
    """In HPACK, added to the table. Both are under 127 bytes."""
    return bytes([0x40, len(name)]) + name.encode() + bytes([len(value)]) + value.encode()


class _Connection:
    """Requests are far smaller than gRPC's windows, so the sending side of flow control is left out."""

    def __init__(self, address: str, headers: dict[str, str]) -> None:
        host, _, port = address.rpartition(":")
        self.socket = socket.create_connection((host, int(port)), _PATIENCE_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        widest_window = _frame(_WINDOW_UPDATE, 0, 0, (1 << 30).to_bytes(4))
        self.socket.sendall(_PREFACE + _frame(_SETTINGS, 0, 0) + widest_window)
        self.began: dict[int, float] = {}  # by open stream
        self.answered: set[int] = set()
        self._headers = b"".join(_new_header(*each) for each in headers.items())
        places = range(_FIRST_DYNAMIC_HEADER, _FIRST_DYNAMIC_HEADER + len(headers))
        self._known_headers = bytes(0x80 | place for place in reversed(places))
        self._next_stream, self._unread = 1, b""

    def start(self, request: bytes, began: float, *, stays_open: bool = False) -> None:
        stream, message = self._next_stream, struct.pack(">BI", 0, len(request)) + request
        head = _frame(_HEADERS, _END_HEADERS, stream, self._headers)
        self.socket.sendall(head + _frame(_DATA, 0 if stays_open else _END_STREAM, stream, message))
        self.began[stream] = began
        self._next_stream, self._headers = stream + 2, self._known_headers

    def receive(self) -> Iterator[Outcome]:
        """Yields the calls that have ended."""
        if not (received := self.socket.recv(1 << 16)):
            raise ConnectionError("the server closed a connection")
        data, at = self._unread + received, 0
        while len(data) - at >= _FRAME_HEAD.size:
            high, low, kind, flags, stream = _FRAME_HEAD.unpack_from(data, at)
            payload, end = at + _FRAME_HEAD.size, at + _FRAME_HEAD.size + (high << 16 | low)
            if end > len(data):
                break
            at = end
            if kind == _DATA:
                self.answered.add(stream)
            elif kind in (_SETTINGS, _PING) and not flags & _ACK:
                self.socket.sendall(_frame(kind, _ACK, 0, data[payload:end] if kind == _PING else b""))
            elif stream in self.began and (kind == _RESET or (kind == _HEADERS and flags & _END_STREAM)):
                yield Outcome(self.began.pop(stream), time.perf_counter(), stream in self.answered)
                self.answered.discard(stream)
        self._unread = data[at:]


class Callers:
    """Callers of one method, each with a connection of its own."""

    def __init__(self, address: str, token: str, path: str, count: int) -> None:
        headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": address}
        headers |= {"content-type": "application/grpc", "te": "trailers", "authorization": f"Bearer {token}"}
        self._connections = [_Connection(address, headers) for _ in range(count)]
        self._selector = selectors.DefaultSelector()
        for each in self._connections:
            self._selector.register(each.socket, selectors.EVENT_READ, each)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._selector.close()
        for each in self._connections:
            each.socket.close()

    def _ended(self, wait_s: float = _PATIENCE_S) -> list[tuple[_Connection, Outcome]]:
        ready = self._selector.select(wait_s)
        if not ready and wait_s == _PATIENCE_S:
            raise TimeoutError("the server has stopped answering")
        return [(key.data, outcome) for key, _ in ready for outcome in key.data.receive()]

    def _drain(self, outcomes: list[Outcome], started: int) -> list[Outcome]:
        while len(outcomes) < started:
            outcomes += [outcome for _, outcome in self._ended()]
        return outcomes

    def flat_out(self, requests: Iterator[bytes], seconds: float) -> list[Outcome]:
        """Each calls again as soon as it has its answer."""
        outcomes, end = list[Outcome](), time.perf_counter() + seconds
        for connection in self._connections:
            connection.start(next(requests), time.perf_counter())
        while time.perf_counter() < end:
            for connection, outcome in self._ended():
                outcomes.append(outcome)
                connection.start(next(requests), time.perf_counter())
        return self._drain(outcomes, len(outcomes) + len(self._connections))

    def steadily(self, requests: Iterator[bytes], per_s: float, seconds: float) -> list[Outcome]:
        """They call in turn and on a schedule, whatever becomes of the earlier calls."""
        outcomes, first, count = list[Outcome](), time.perf_counter(), max(int(per_s * seconds), 1)
        for number in range(count):
            due = first + number / per_s
            while (early_s := due - time.perf_counter()) > 0:  # The selector waits whole milliseconds.
                outcomes += [outcome for _, outcome in self._ended(early_s)]
            self._connections[number % len(self._connections)].start(next(requests), due)
        return self._drain(outcomes, count)

    def open_streams(self, request: bytes, count: int) -> None:
        """On each of `count` streams, send one message, take its answer, and fall silent."""
        for number in range(count):
            connection = self._connections[number % len(self._connections)]
            connection.start(request, time.perf_counter(), stays_open=True)
            while len(connection.answered) < len(connection.began):
                self._ended()

    def streams_open(self) -> int:
        self._ended(0)
        return sum(len(connection.began) for connection in self._connections)
