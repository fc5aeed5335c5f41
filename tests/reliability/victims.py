"""What the processes run that the tests kill."""

import os
import signal
import sys

import veildex
from reliability import harness
from reliability.model import Workload
from veildex_server.storage import disk
from veildex_tools import cli

SCRIPT = (
    *("create", "enrol", "enrol", "enrol_many", "compact", "delete", "enrol", "purge", "enrol", "open"),
    *("replace", "merge", "adjudicate", "rename", "sync", "expire", "tree", "compact"),
    *("begin_renewal", "renew", "renew_from_templates", "finish_renewal", "create", "drop"),
)


class Run:
    """Plays the script, and calls `fault` at the failpoint with the given place in it."""

    def __init__(self, folder, seed, place=None, fault=None):
        self.folder, self.workload, self.db = folder, Workload(seed), None
        self.place, self.fault, self.reached, self.kind = place, fault, [], "open"

    def failpoint(self, name):
        self.reached.append((self.kind, name))
        if len(self.reached) - 1 == self.place:
            self.fault(self)

    def play(self):
        for self.kind in ("open", *SCRIPT):
            if self.kind == "open":
                self.close()
                if self.workload.world:
                    (self.folder / "0999999999.block").write_bytes(b"left by a crash")
                self.db = veildex.open(self.folder)
            elif step := self.workload.plan(self.kind):
                self.workload.do(self.db, step)
        self.kind = "close"
        self.close()

    def close(self):
        db, self.db = self.db, None
        if db:
            db.close()


def play_and_die(folder, seed, place, pipe):
    def die(run):
        pipe.send(run.workload)
        os.kill(os.getpid(), signal.SIGKILL)

    harness.shrink()
    run = Run(folder, seed, place, die)
    disk.failpoint = run.failpoint
    run.play()


def serve(folder, output):
    harness.shrink(background=True)
    os.dup2(output.fileno(), sys.stdout.fileno())
    free = ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]
    cli.veildex(
        ["serve", "--data", str(folder), *free, "--erasure-deadline-s", "0.2", "--log-level", "error"]
    )
