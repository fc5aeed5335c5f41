"""A network that can be cut, made of TCP relays on loopback.

A cut is silent, as a real one is: nothing is refused, and nothing gets through. What was sent meanwhile
arrives once the cut is mended, even if its sender has given up, as when TCP sends a lost packet again.
"""

import os
import socket
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

_LINGER_S = 0.5


class Network:
    """Its hosts are names. `process_ids()` gives the process that each one is now."""

    def __init__(self, process_ids):
        self._process_ids = process_ids
        self._cuts, self._changed = Counter(), threading.Condition()
        self._listeners = []

    def relay(self, host, address, caller=None):
        """An address that leads to the host's own. Unless one `caller` alone is given it, any host may."""
        listener = socket.create_server(("127.0.0.1", 0))
        self._listeners.append(listener)
        _in_background(self._accept, listener, host, address, caller)
        return f"127.0.0.1:{listener.getsockname()[1]}"

    @contextmanager
    def cut(self, senders, receivers, *, both_ways=True):
        routes = Counter((sender, receiver) for sender in senders for receiver in receivers)
        if both_ways:
            routes += Counter((receiver, sender) for sender, receiver in routes)
        with self._changed:
            self._cuts += routes
        try:
            yield
        finally:
            with self._changed:
                self._cuts -= routes
                self._changed.notify_all()

    def close(self):
        for listener in self._listeners:
            _hang_up(listener)
            listener.close()

    def _wait_for_route(self, sender, receiver):
        """Returns whether it was cut."""
        with self._changed:
            was_cut = (sender, receiver) in self._cuts
            self._changed.wait_for(lambda: (sender, receiver) not in self._cuts)
        return was_cut

    def _accept(self, listener, host, address, caller):
        with suppress(OSError):  # It has been closed.
            while True:
                _in_background(self._connect, listener.accept()[0], host, address, caller)

    def _connect(self, near, host, address, caller):
        with near, suppress(OSError):  # The host is down.
            caller = caller or self._caller(near)
            if not caller:
                return
            with socket.create_connection(("127.0.0.1", int(address.split(":")[1]))) as far:
                answers = _in_background(self._carry, far, near, host, caller)
                self._carry(near, far, caller, host)
                answers.join()

    def _carry(self, source, sink, sender, receiver):
        was_late = False
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                was_late = self._wait_for_route(sender, receiver)
                sink.sendall(data)
        if was_late:  # A server drops a request if it learns at the same time that its caller has left.
            time.sleep(_LINGER_S)
        self._wait_for_route(sender, receiver)
        _hang_up(sink)

    def _caller(self, connection):
        """The host whose process has the other end, unless it has closed that already."""
        ports = connection.getpeername()[1], connection.getsockname()[1]
        ends = {f"socket:[{inode}]" for inode in _inodes(*ports)}
        return next((host for host, pid in self._process_ids().items() if ends & _open_files(pid)), None)


def _inodes(local_port, remote_port):
    for table in Path("/proc/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            fields = line.split()
            if fields[1].endswith(f":{local_port:04X}") and fields[2].endswith(f":{remote_port:04X}"):
                yield fields[9]


def _open_files(pid):
    names = set()
    with suppress(OSError):  # It has ended.
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                names.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return names


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _in_background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
