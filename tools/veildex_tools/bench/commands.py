"""The sweep's commands. Each case makes its files, and returns the words that follow `veildex`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from veildex import Key
from veildex_tools.bench.cases import Case
from veildex_tools.bench.scene import BATCH, PROJECTED_ROWS, Scene, new_name

_FILE_ROWS_MAX = 50_000


def _key(s: Scene, key: Key | None = None) -> Path:
    (key or s.work.key).save(path := s.path())
    return path


def _file(s: Scene, embeddings: Any, subjects: list[str] | None = None) -> list[Any]:
    path = s.path().with_suffix(".npz")
    np.savez(path, embeddings=embeddings, subjects=subjects or [new_name() for _ in embeddings])
    return [path, "--key", _key(s)]


def _probes(s: Scene, count: int = 1) -> list[Any]:
    return _file(s, np.resize(s.work.people.mated, (count, len(s.work.people.mean))))


def _bulk(s: Scene) -> list[Any]:
    return _file(s, s.embeddings(min(s.work.size, _FILE_ROWS_MAX)))


def _renew(s: Scene) -> list[Any]:
    name, embeddings = s.gallery_name(made=True), s.embeddings(min(s.work.size, _FILE_ROWS_MAX))
    subjects = s.work.subjects(slice(len(embeddings)))
    s.admin_db.gallery(name).enrol(subjects, s.work.protector.protect(embeddings))
    return ["renew", name, *_file(s, embeddings, subjects), "--new-key", _key(s, s.work.key.derive("next"))]


def _sync(s: Scene) -> list[Any]:
    """The first person leaves."""
    name, embeddings = s.gallery_name(made=True), s.embeddings(min(s.work.size, _FILE_ROWS_MAX))
    subjects = s.work.subjects(slice(len(embeddings)))
    s.admin_db.gallery(name).enrol(subjects, s.work.protector.protect(embeddings))
    return ["sync", name, *_file(s, embeddings[1:], subjects[1:]), "--yes"]


def _adjudicate(s: Scene) -> list[Any]:
    (path := s.path()).write_text(f"subject_a,subject_b,verdict\n{s.spare()[0]},{s.spare()[0]},same\n")
    return ["adjudicate", "bench", path, "--yes"]


def _restore(s: Scene) -> list[Any]:
    s.admin_db.backup(backup := s.path())
    return ["restore", backup, "--data", s.path()]


def _cases(*entries: tuple[str, str, Callable[[Scene], list[Any]]]) -> list[Case]:
    def times(floor: str, size: int) -> float:
        return min(size, _FILE_ROWS_MAX) / PROJECTED_ROWS if floor == "projections" else 1

    return [Case(name, floor, make, partial(times, floor), once=True) for name, floor, make in entries]


ALONE = _cases(  # which need no gallery
    ("--help", "", lambda s: ["--help"]),
    ("key new", "sync", lambda s: ["key", "new", s.path()]),
    ("key id", "", lambda s: ["key", "id", _key(s)]),
    ("protect, up to 50,000", "projections", lambda s: ["protect", *_bulk(s), "--out", s.path()]),
    ("restore", "cp of the folder", _restore),
)
EMBEDDED = _cases(  # These are also tried with --data, which adds much the same start to any.
    ("info", "", lambda s: ["info", "bench"]),
    ("identify", "scan", lambda s: ["identify", "bench", *_probes(s)]),
    ("enrol", "sync", lambda s: ["enrol", "bench", *_file(s, s.embeddings(1), [s.name()])]),
    ("delete", "sync", lambda s: ["delete", "bench", s.spare()[0], "--yes"]),
)
REMOTE = EMBEDDED + _cases(
    ("identify, 100", "scans", lambda s: ["identify", "bench", *_probes(s, BATCH)]),
    ("search", "scan", lambda s: ["search", "bench", *_probes(s)]),
    (
        "verify",
        "",
        lambda s: ["verify", "bench", s.known[0], *_file(s, s.work.people.references[:1], [s.known[0]])],
    ),
    ("enrol, up to 50,000", "projections", lambda s: ["enrol", s.gallery_name(made=True), *_bulk(s)]),
    ("renew, up to 50,000", "projections", _renew),
    ("sync, up to 50,000", "projections", _sync),
    ("adjudicate", "sync", _adjudicate),
    ("subject export", "", lambda s: ["subject", "export", "bench", s.someone()]),
    ("subject rename", "sync", lambda s: ["subject", "rename", "bench", s.spare()[0], "--to", s.name()]),
    (
        "create",
        "sync",
        lambda s: ["create", s.gallery_name(made=False), "--dimension", "512", "--key", _key(s)],
    ),
    ("drop", "sync", lambda s: ["drop", s.gallery_name(made=True), "--yes"]),
    ("configure", "sync", lambda s: s.keeping_threshold(["configure", "bench", "--threshold", "1"])),
    (
        "calibrate",
        "scans",
        lambda s: s.keeping_threshold(
            ["calibrate", "bench", *_file(s, s.embeddings(BATCH)), "--fpir", "0.1"]
        ),
    ),
    ("subject list", "list of the ids", lambda s: ["subject", "list", "bench"]),
    ("subject show", "", lambda s: ["subject", "show", "bench", s.someone()]),
    ("subject update", "sync", lambda s: ["subject", "update", "bench", s.spare()[0], "--group", "staff"]),
    ("subject suspend", "sync", lambda s: ["subject", "suspend", "bench", s.spare()[0]]),
    ("subject resume", "sync", lambda s: ["subject", "resume", "bench", s.suspended()]),
    (
        "subject merge",
        "sync",
        lambda s: ["subject", "merge", "bench", s.spare()[0], "--into", s.spare()[0], "--yes"],
    ),
    (
        "subject move-enrolment",
        "sync",
        lambda s: ["subject", "move-enrolment", "bench", s.spare()[1], "--to", s.name()],
    ),
    (
        "subject delete-enrolment",
        "sync",
        lambda s: ["subject", "delete-enrolment", "bench", s.spare()[1], "--yes"],
    ),
    ("token create", "sync", lambda s: ["token", "create", s.token_name(made=False), "--role", "identify"]),
    ("token list", "", lambda s: ["token", "list"]),
    ("token rotate", "sync", lambda s: ["token", "rotate", s.token_name(made=True)]),
    ("token revoke", "sync", lambda s: ["token", "revoke", s.token_name(made=True)]),
    ("compact", "sync", lambda s: ["compact"]),
    ("purge", "cp of the folder", lambda s: s.after_a_delete(["purge"])),
    ("export", "list of the ids + cp of the folder", lambda s: ["export", "bench", s.path()]),
    ("check", "read of the folder", lambda s: ["check"]),
    ("backup", "cp of the folder", lambda s: ["backup", s.path()]),
)
