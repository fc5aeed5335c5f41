"""How a command ends: with an exit code and at most one line of explanation, never a traceback."""

import gc
import os
import signal
import sys
import threading
from enum import IntEnum
from typing import Any, NoReturn

import click

from veildex import errors
from veildex_tools.cli.output import say

THRESHOLD_ADVICE = (
    "Set the face model's own with `veildex configure GALLERY --cosine-similarity C --key FILE`, "
    "or measure one with `veildex calibrate GALLERY --fpir 0.01`."
)
_EXTRAS = {
    "server": (
        "grpc_health",
        "grpc_reflection",
        "llvmlite",
        "lmdb",
        "numba",
        "prometheus_client",
        "pythonjsonlogger",
        "uvloop",
        "xxhash",
    ),
    "evaluate": ("jinja2", "matplotlib", "scipy", "threadpoolctl"),
    "cluster": ("dask", "distributed", "etcd3gw", "requests"),
}


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    NO = 3
    NOT_FOUND = 4
    UNAVAILABLE = 5
    INTERRUPTED = 130
    BROKEN_PIPE = 141
    TERMINATED = 143


MEANINGS = {
    Exit.DONE: "Done. `identify` also ends so when a probe is a stranger.",
    Exit.FAILED: "Refused or failed: a wrong key or token, a name that is taken, a full disk, damage.",
    Exit.BAD_INPUT: "The command line or an input file is wrong.",
    Exit.NO: "The answer is no: `verify` did not match, `enrol --if-new` refused somebody, `renew` "
    "left subjects pending, or `subject export` lacks a member's history.",
    Exit.NOT_FOUND: "There is no such data folder, gallery, subject or enrolment.",
    Exit.UNAVAILABLE: "The server is unreachable, overloaded or late, or an extra is not installed.",
    Exit.INTERRUPTED: "Interrupted by Ctrl-C.",
    Exit.BROKEN_PIPE: "The reader of standard output went away.",
    Exit.TERMINATED: "Stopped by SIGTERM.",
}


def _fail(code: Exit, message: object) -> NoReturn:
    say(f"Error: {message}")
    sys.exit(code)


class Program(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()  # Left until Python exits, a failure here could not be caught.
        except errors.NoThresholdError:
            _fail(Exit.FAILED, f"the gallery has no threshold, so it cannot decide. {THRESHOLD_ADVICE}")
        except errors.InvalidInputError as error:
            _fail(Exit.BAD_INPUT, error)
        except errors.NotFoundError as error:
            _fail(Exit.NOT_FOUND, error)
        except (errors.UnavailableError, errors.OverloadedError, errors.DeadlineError) as error:
            _fail(Exit.UNAVAILABLE, error)
        except errors.VeildexError as error:
            _fail(Exit.UNAVAILABLE if isinstance(error.__cause__, ImportError) else Exit.FAILED, error)
        except ModuleNotFoundError as error:
            module = (error.name or "").partition(".")[0]
            extra = next((extra for extra, modules in _EXTRAS.items() if module in modules), None)
            advice = f'; run: pip install "veildex[{extra}]"' if extra else ""
            _fail(Exit.UNAVAILABLE, f"this command needs {module}, which is not installed{advice}")
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(Exit.BROKEN_PIPE)
        except OSError as error:
            _fail(Exit.FAILED, error)
        except KeyboardInterrupt:
            say("Interrupted.")
            sys.exit(Exit.INTERRUPTED)


def run(program: Program) -> None:
    """Run as the whole process."""
    gc.freeze()  # The modules live to the end, and sweeping them is a tenth of a short command's time.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(Exit.TERMINATED))  # so that a command cleans up
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        program(prog_name="veildex")
    except SystemExit as ending:
        # A stream's thread may still be waiting on standard input, and Python would abort on finding it so.
        if isinstance(ending.code, int) and ending.code and threading.active_count() > 1:
            os._exit(ending.code)
        raise
