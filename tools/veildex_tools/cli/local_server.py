"""A real server process for the length of a `with` block, on free loopback ports."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from veildex.errors import UnavailableError

_STOP_S = 30


class LocalServer(NamedTuple):
    address: str
    metrics_address: str
    token: str
    process: "subprocess.Popen[str]"


def _stop(process: "subprocess.Popen[str]") -> None:
    try:
        process.terminate()
        process.wait(_STOP_S)
    except subprocess.TimeoutExpired:
        pass
    finally:
        process.kill()


@contextmanager
def local_server(data: Path | None = None, *flags: str) -> Iterator[LocalServer]:
    """Serve `data`, or else a temporary folder that goes with the server. `flags` are those of `serve`."""
    with ExitStack() as parts:
        data = data or Path(parts.enter_context(tempfile.TemporaryDirectory(prefix="veildex-")))
        log = parts.enter_context(tempfile.TemporaryFile("w+"))
        ports = ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]
        command = [sys.executable, "-P", "-m", "veildex", "serve", "--data", str(data), *ports, *flags]
        process = parts.enter_context(
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, text=True)
        )
        parts.callback(_stop, process)
        assert process.stdout
        ready = re.match(r"ready on (\S+), metrics on (\S+)", process.stdout.readline())
        if not ready:
            _stop(process)
            log.seek(0)
            reason = log.read().strip().rpartition("\n")[2].removeprefix("Error: ")
            raise UnavailableError(f"the server did not start: {reason}")
        token = data / "admin.token"  # Of a cluster's members, only the founder has it.
        yield LocalServer(ready[1], ready[2], token.read_text().strip() if token.exists() else "", process)
