"""Write `veildex.blocking` from `veildex.aio`, so that each client method is written once.

`make blocking` runs it. Given a folder, it writes there instead, as the test for drift has it do.
"""

import re
import subprocess
import sys
from pathlib import Path

import unasync

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "client" / "veildex" / "aio"
TARGET = ROOT / "client" / "veildex" / "blocking"
# unasync drops `async` and `await`, and knows the names of the iterator and context protocols.
BLOCKING_NAMES = {
    "aio": "blocking",
    "asyncio": "threading",
    "aclosing": "closing",
    "AsyncRetrying": "Retrying",
    "AsyncStream": "Stream",
    "AsyncTransport": "Transport",
}
HEADER = "# Generated from veildex/aio/{name} by `make blocking`. Edit that file, not this one.\n"


def finish(text: str) -> str:
    """Make the changes that are more than one name for another."""
    text = re.sub(r"Awaitable\[(\w+)\]", r"\1", text)
    return text.replace("    def formats(", "    @property\n    def formats(")


def ruff(*arguments: str | Path) -> None:
    command = [sys.executable, "-m", "ruff", *arguments, "--quiet", "--config", ROOT / "pyproject.toml"]
    subprocess.run(command, cwd=ROOT, check=True)


def generate(target: Path) -> None:
    sources = [path for path in SOURCE.glob("*.py") if path.name != "__init__.py"]
    rule = unasync.Rule(str(SOURCE), str(target), BLOCKING_NAMES)
    unasync.unasync_files([str(path) for path in sources], [rule])
    for source in sources:
        path = target / source.name
        path.write_text(HEADER.format(name=source.name) + finish(path.read_text()))
    (target / "__init__.py").write_text('"""The blocking client, generated from `veildex.aio`."""\n')
    ruff("check", "--select", "F401,I", "--fix", target)
    ruff("format", target)


if __name__ == "__main__":
    generate(Path(sys.argv[1]).resolve() if len(sys.argv) > 1 else TARGET)
