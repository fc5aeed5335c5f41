"""A relay on loopback between a client and a server, which fails as networks do."""

import math
import socket
import threading
import time
from contextlib import suppress

_FRAME_HEADER_BYTES = 9  # of HTTP/2: three of length, and then the type
_DATA_FRAME = 0
_GOAWAY_FRAME = 7


class Relay:
    """Like a NAT, it silently drops all traffic of a connection once that has been idle for `memory_s`."""

    def __init__(self, server_address, memory_s=math.inf):
        host, _, port = server_address.rpartition(":")
        self._server, self._memory_s = (host, int(port)), memory_s
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self._bytes_until_cut = math.inf
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.connections = self.cuts = 0
        self.goodbyes = []  # the payloads of the server's GOAWAY frames
        threading.Thread(target=self._accept, daemon=True).start()

    def cut_answer(self, after_bytes=0):
        """Break the connection, once, in place of passing on more of the server's messages than this."""
        self._bytes_until_cut = after_bytes

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(self._server)
                self._sockets += client, server
                self.connections += 1
                last_traffic = [time.monotonic()]
                for chunks, target in ((_chunks(client), server), (self._frames(server), client)):
                    arguments = chunks, target, last_traffic, (client, server)
                    threading.Thread(target=self._forward, args=arguments, daemon=True).start()

    def _frames(self, server):
        with server.makefile("rb") as stream:
            while len(header := stream.read(_FRAME_HEADER_BYTES)) == _FRAME_HEADER_BYTES:
                payload = stream.read(int.from_bytes(header[:3]))
                if header[3] == _GOAWAY_FRAME:
                    self.goodbyes.append(payload)
                if header[3] == _DATA_FRAME:
                    self._bytes_until_cut -= len(payload)
                    if self._bytes_until_cut < 0:
                        self._bytes_until_cut = math.inf
                        self.cuts += 1
                        return
                yield header + payload

    def _forward(self, chunks, target, last_traffic, both_ends):
        with suppress(OSError):
            for chunk in chunks:
                if time.monotonic() - last_traffic[0] < self._memory_s:
                    last_traffic[0] = time.monotonic()
                    target.sendall(chunk)
        _shut_down(both_ends)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        _shut_down(self._sockets)
        for each in self._sockets:
            each.close()


def _chunks(connection):
    while chunk := connection.recv(1 << 16):
        yield chunk


def _shut_down(sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
