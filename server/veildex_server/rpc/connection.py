"""Read and write one call's messages, and notice a client that keeps the server waiting too long."""

import math
import time
from typing import Any

import grpc

from veildex_server.settings import Settings

# A long transfer must keep up these rates, so that a trickle times out as silence does.
_UPLOAD_BYTES_PER_S = 1 << 10
_DOWNLOAD_BYTES_PER_S = 1 << 16


class Connection:
    """Nothing here runs a timer. `Guard.end_stalled` looks at `deadline` a few times a second."""

    __slots__ = (
        "_context",
        "_read_allowance_s",
        "_read_timeout_s",
        "_write_allowance_s",
        "_write_timeout_s",
        "deadline",
    )

    def __init__(self, context: Any, settings: Settings, *, takes_stream: bool) -> None:
        self.deadline = math.inf  # finite while we wait for the client
        self._context = context
        self._read_timeout_s = settings.idle_timeout_s if takes_stream else settings.stall_timeout_s
        self._write_timeout_s = settings.stall_timeout_s
        self._read_allowance_s, self._write_allowance_s = self._read_timeout_s, self._write_timeout_s

    async def read(self, *, paced: bool = False) -> bytes | None:
        """The next message, or None at the end. If `paced`, waits add up, less what the bytes have earned."""
        self.deadline = deadline = time.monotonic() + self._read_allowance_s
        data = await self._context.read()
        self.deadline = math.inf
        if data is grpc.aio.EOF:
            return None
        if paced:
            left_s = deadline - time.monotonic() + len(data) / _UPLOAD_BYTES_PER_S
            self._read_allowance_s = min(left_s, self._read_timeout_s)
        return data  # type: ignore[no-any-return]

    async def require_clean_end(self) -> None:
        """gRPC reads a stream that has failed as one that has ended. Sending the headers tells them apart."""
        await self._context.send_initial_metadata(())

    async def write(self, data: bytes, *, paced: bool = False) -> None:
        self.deadline = deadline = time.monotonic() + self._write_allowance_s
        await self._context.write(data)
        self.deadline = math.inf
        if paced:
            left_s = deadline - time.monotonic() + len(data) / _DOWNLOAD_BYTES_PER_S
            self._write_allowance_s = min(left_s, self._write_timeout_s)
