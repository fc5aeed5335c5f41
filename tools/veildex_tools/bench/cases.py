"""What the sweep times. Each case makes its inputs, which is not timed, and returns the call that is."""

from collections.abc import Callable
from functools import partial as call
from typing import Any, NamedTuple

import veildex
from veildex_tools.bench.scene import BATCH, PROJECTED_ROWS, Scene

_STRANGERS = 200
_OWN_PROBES = 5000  # that calibration samples from a large gallery


class Case(NamedTuple):
    name: str
    floor: str  # beside the way's own emptiest call
    make: Callable[[Scene], Any]
    times: Callable[[int], float] = lambda size: 1  # that the floor is needed
    once: bool = False  # too long to repeat; the heap is watched instead


def _once(name: str, floor: str, make: Callable[[Scene], Any], **more: Any) -> Case:
    return Case(name, floor, make, once=True, **more)


def _batches(s: Scene) -> list[veildex.Rows]:
    return [veildex.Rows(names, templates[-1]) for names, templates in (s.fresh(BATCH) for _ in range(10))]


def _on_stream(s: Scene) -> Any:
    if not s.stream:
        opened = s.gallery.stream()
        if hasattr(opened, "__enter__"):
            s.stream = s.undo.enter_context(opened)
        else:
            s.stream = s.clock(opened.__aenter__).value
            s.undo.callback(s.clock, call(opened.__aexit__, None, None, None))
    return call(s.stream.identify, s.probe())


def _by_ring(s: Scene) -> Any:
    return call(s.gallery.identify, veildex.KeyRing(s.work.protector).probe(s.embeddings(1)))


def _cancel(s: Scene) -> Any:
    s.admin.begin_renewal(s.work.rekeyed.format)
    return s.gallery.cancel_renewal


def _formats(s: Scene) -> Any:
    return s.gallery.formats if isinstance(s.gallery, veildex.aio.Gallery) else lambda: s.gallery.formats


CORE = [  # These are also tried on every shape.
    Case("identify", "scan", lambda s: call(s.gallery.identify, s.probe())),
    Case("identify, recall 0.9", "scan", lambda s: call(s.gallery.identify, s.probe(), recall=0.9)),
    Case("search", "scan", lambda s: call(s.gallery.search, s.probe())),
    Case("identify_many", "scans", lambda s: call(s.gallery.identify_many, s.probe(BATCH))),
    Case("verify", "", lambda s: call(s.gallery.verify, s.someone(), s.probe())),
    Case("info", "", lambda s: s.gallery.info),
    Case("subjects, 100", "", lambda s: call(s.gallery.subjects, limit=100)),
    Case("enrol", "sync", lambda s: call(s.gallery.enrol, *s.fresh())),
    Case("delete", "sync", lambda s: call(s.gallery.delete, s.spare()[0])),
]
CALLS = [
    *CORE,
    Case("identify, on a stream", "scan", _on_stream),
    Case("identify, by a key ring", "scan + projection", _by_ring),
    Case("identify, bins", "scan", lambda s: call(s.gallery.identify, s.probe(), strategy="bins")),
    Case(
        "identify, by enrolment",
        "scan",
        lambda s: call(s.gallery.identify, s.admin.subject(s.someone()).enrolments[0]),
    ),
    Case(
        "identify, matching everyone",
        "scan",
        lambda s: call(s.gallery.identify, s.probe(), threshold=s.work.format.symbols),
    ),
    Case("search, k 1,000", "scan", lambda s: call(s.gallery.search, s.probe(), k=1000)),
    Case("search, recall 0.9", "scan", lambda s: call(s.gallery.search, s.probe(), recall=0.9)),
    Case("search_many", "scans", lambda s: call(s.gallery.search_many, s.probe(BATCH))),
    _once("search_many, k 1,000", "scans", lambda s: call(s.gallery.search_many, s.probe(BATCH), k=1000)),
    Case("subject", "", lambda s: call(s.gallery.subject, s.someone())),
    Case("formats", "", _formats),
    Case("gallery", "", lambda s: call(s.db.gallery, "bench")),
    Case("galleries", "", lambda s: s.db.galleries),
    Case(
        "enrol, replacing", "sync", lambda s: call(s.gallery.enrol, s.spare()[0], s.fresh()[1], replace=True)
    ),
    Case("enrol, 1,000", "sync", lambda s: call(s.gallery.enrol, *s.fresh(1000))),
    Case("enrol_batches, 1,000", "sync", lambda s: call(s.gallery.enrol_batches, _batches(s))),
    Case("enrol_if_new", "scan + sync", lambda s: call(s.gallery.enrol_if_new, *s.fresh())),
    Case("enrol_if_new_many", "scans + sync", lambda s: call(s.gallery.enrol_if_new_many, *s.fresh(BATCH))),
    Case("update", "sync", lambda s: call(s.gallery.update, s.spare()[0], groups="staff")),
    Case("suspend", "sync", lambda s: call(s.gallery.suspend, s.spare()[0])),
    Case("resume", "sync", lambda s: call(s.gallery.resume, s.suspended())),
    Case("merge", "sync", lambda s: call(s.gallery.merge, s.spare()[0], into=s.spare()[0])),
    Case("rename", "sync", lambda s: call(s.gallery.rename, s.spare()[0], to=s.name())),
    Case("mark_distinct", "sync", lambda s: call(s.gallery.mark_distinct, s.spare()[0], s.spare()[0])),
    _once("export_subject", "read of the folder", lambda s: call(s.gallery.export_subject, s.someone())),
    Case("move_enrolment", "sync", lambda s: call(s.gallery.move_enrolment, s.spare()[1], to=s.name())),
    Case("delete_enrolment", "sync", lambda s: call(s.gallery.delete_enrolment, s.spare()[1])),
    Case("identify, after a write", "scan", lambda s: s.spare() and call(s.gallery.identify, s.probe())),
    Case("configure", "sync", lambda s: call(s.gallery.configure, tree=False)),
    Case("cancel_renewal", "sync", _cancel),
    Case(
        "create_gallery",
        "sync",
        lambda s: call(s.db.create_gallery, s.gallery_name(made=False), s.work.format),
    ),
    Case("drop_gallery", "sync", lambda s: call(s.db.drop_gallery, s.gallery_name(made=True))),
    Case("create_token", "sync", lambda s: call(s.db.create_token, s.token_name(made=False), "identify")),
    Case("rotate_token", "sync", lambda s: call(s.db.rotate_token, s.token_name(made=True))),
    Case("revoke_token", "sync", lambda s: call(s.db.revoke_token, s.token_name(made=True))),
    Case("tokens", "", lambda s: s.db.tokens),
    _once("compact", "sync", lambda s: s.spare() and s.db.compact),
    _once("purge, one subject", "cp of the folder", lambda s: s.after_a_delete(s.db.purge)),
    _once(
        "calibrate",
        "scans",
        lambda s: s.keeping_threshold(call(s.gallery.calibrate, s.work.strangers[:_STRANGERS], fpir=0.1)),
        times=lambda size: _STRANGERS / BATCH,
    ),
    _once("subjects, all", "list of the ids", lambda s: s.gallery.subjects),
    _once("export_rows", "list of the ids + read of the folder", lambda s: call(s.gallery.export_rows, id)),
    _once("export", "list of the ids + cp of the folder", lambda s: call(s.gallery.export, s.path())),
    _once("check", "read of the folder", lambda s: s.db.check),
    _once("backup", "cp of the folder", lambda s: call(s.db.backup, s.path())),
]
FIRST = [case._replace(name=f"{case.name}, first after a start", once=True) for case in (*CORE[:3], CORE[7])]
LIFE = [  # of another gallery of the same size, each step building on the last
    _once(
        "enrol, all",
        "write of the templates",
        lambda s: call(s.gallery.enrol, s.work.subjects(), s.work.templates),
    ),
    _once(
        "calibrate, by its own subjects",
        "scans",
        lambda s: call(s.gallery.calibrate, fpir=0.1),
        times=lambda size: min(size, _OWN_PROBES) / BATCH,
    ),
    _once(
        "sync, all",
        "write of the templates",
        lambda s: call(s.gallery.sync, s.work.subjects(), s.work.templates),
    ),
    _once("begin_renewal", "sync", lambda s: call(s.gallery.begin_renewal, s.work.rekeyed.format)),
    _once("pending_renewal, 1,000", "", lambda s: call(s.gallery.pending_renewal, limit=1000)),
    _once(
        "renew, all",
        "write of the templates",
        lambda s: call(s.gallery.renew, s.work.subjects(), s.work.rekeyed),
    ),
    _once("finish_renewal", "sync", lambda s: s.gallery.finish_renewal),
    _once(
        "delete, half",
        "list of the ids + sync",
        lambda s: call(s.gallery.delete, *s.work.subjects(slice(0, None, 2))),
    ),
    _once("drop_gallery, full", "sync", lambda s: call(s.db.drop_gallery, s.gallery.name)),
]


def _restore(s: Scene) -> Any:
    s.admin_db.backup(backup := s.path())
    return call(veildex.restore, backup, s.path())


IN_PROCESS = [  # which have no remote form
    Case(
        "Protector.for_format",
        "projections",
        lambda s: call(veildex.Protector.for_format, s.work.key, s.work.format),
    ),
    Case("protect", "projection", lambda s: call(s.work.protector.protect, s.embeddings(1))),
    Case("probe", "projection", lambda s: call(s.work.protector.probe, s.embeddings(1))),
    Case(
        "protect, many", "projections", lambda s: call(s.work.protector.protect, s.embeddings(PROJECTED_ROWS))
    ),
    Case("probe, many", "projections", lambda s: call(s.work.protector.probe, s.embeddings(PROJECTED_ROWS))),
    _once("restore", "cp of the folder", _restore),
]
