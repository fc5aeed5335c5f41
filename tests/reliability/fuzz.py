"""Fuzz the parsers. `python -m reliability.fuzz TARGET SECONDS FOLDER` runs one under atheris.

A target takes any bytes, and may only succeed or refuse them with one of our errors. Checksums are made
right first, so that the bytes reach what lies behind them, and whatever is accepted is then used.
"""

import contextlib
import gc
import json
import shutil
import sys
from pathlib import Path
from types import FunctionType

import xxhash
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

import veildex
from reliability import formats, harness
from reliability.model import THRESHOLD, Workload, contents, format_of, templates
from veildex.calls import Call
from veildex.v1 import gallery_pb2
from veildex_server.engine import subjects
from veildex_server.index.planner import Question
from veildex_server.index.searcher import Searcher
from veildex_server.index.views import Audience
from veildex_server.storage import backup, catalog, check, keys, manifest
from veildex_server.storage.rows import to_words
from veildex_server.storage.state import State

METHODS = gallery_pb2.DESCRIPTOR.services_by_name["GalleryService"].methods
TARGETS = ("block", "tail", "records", "tree_nodes", "key_file", "backup", "requests")


def resealed(data, alignment):
    data, at = bytearray(data), 0
    while at + formats.HEADER.size <= len(data):
        magic, size, table_at, _ = formats.HEADER.unpack_from(data, at)
        checksum = xxhash.xxh3_64_intdigest(data[at + formats.HEADER.size : at + size])
        formats.HEADER.pack_into(data, at, magic, size, table_at, checksum)
        at += max(size + -size % alignment, alignment)
    return bytes(data)


class Targets:
    """Each target is a method, and `seeds` has valid inputs for it. Segments must have been shrunk."""

    def __init__(self, root):
        self.root, self.folder, self.seeds = root, root / "sample", {}
        self.searcher, self.calls = Searcher(1), 0
        self.db = veildex.open(root / "data")
        self.seeds["requests"] = self._fill(self.db)
        shutil.copytree(root / "data", self.folder)
        self.db.backup(root / "backup")
        self.stored = self.db._transport.engine._store.manifest()
        self.record = json.loads(self.stored[keys.gallery("a")][8:])
        own = [segment for _, segment in harness.state_of(self.db).galleries["a"].segments()]
        self.files = {
            "block" if each.block else "tail": each.file_name
            for each in sorted(own, key=lambda s: len(s.rows))
        }
        self.seeds |= {kind: [(self.folder / name).read_bytes()] for kind, name in self.files.items()}
        self.arrays = [key for key in self.stored if key.startswith(keys.SEGMENTS)]
        self.seeds["tree_nodes"] = [bytes([n]) + self.stored[key][8:] for n, key in enumerate(self.arrays)]
        self.seeds["records"] = [self.stored[keys.gallery("a")][8:], manifest.meta(State(), 1)]
        self.seeds["backup"] = [(root / "backup").read_bytes()]
        veildex.Key(bytes(range(32))).save(root / "key")
        self.seeds["key_file"] = [(root / "key").read_bytes()]

    def close(self):
        self.searcher.close()
        with self.db:
            assert self.db.check() == []

    def _fill(self, db):
        """Returns a request of every method."""
        seeds, transport, workload = {}, db._transport, Workload(0)
        forward = transport.call

        def noting(call):
            method = next(each for each in METHODS if each.name == call.method)
            streams = not hasattr(call.request, "DESCRIPTOR")
            messages = list(call.request) if streams else [call.request]
            whole = type(messages[0]).FromString(b"".join(each.SerializeToString() for each in messages))
            if hasattr(whole, "request_id"):
                whole.ClearField("request_id")
            seeds[bytes([method.index]) + whole.SerializeToString(deterministic=True)] = None
            return forward(call._replace(request=iter(messages) if streams else call.request))

        transport.call = noting
        kinds = ("create", "enrol_many", "begin_renewal", "cancel_renewal", "begin_renewal", "renew")
        for kind in (*kinds, "finish_renewal", "enrol_many", "enrol_if_new", "merge", "move", "purge"):
            workload.do(db, workload.plan(kind))
        for kind in ("adjudicate", "sync", "set_expiry"):
            workload.do(db, workload.plan(kind))
        gallery, model = db.gallery("a"), workload.world["a"]
        gallery.configure(tree=True, threshold=THRESHOLD)
        gallery.update(min(model.details), groups="red", attributes={"a": "b"})
        db.compact()
        for kind in ("delete_enrolment", "regroup", "suspend", "enrol"):
            workload.do(db, workload.plan(kind))
        probes, subject = templates(list(model.rows)[:3], model.keys[0]), gallery.subjects()[0]
        for options in ({"groups": "red"}, {"recall": 0.9, "strategy": "tree"}, {"max_bins": 3, "k": 2}):
            for method in (gallery.identify, gallery.search):
                method(probes[0], **options)
            for method in (gallery.identify_many, gallery.search_many):
                method(probes, **options)
        gallery.search(gallery.subject(subject).enrolments[0])
        gallery.verify(subject, probes[0])
        gallery.delete("nobody", missing_ok=True)
        gallery.export_rows(id)
        gallery.export_subject(subject)
        gallery.rename(subject, to="renamed")
        with contextlib.suppress(veildex.CalibrationError):
            gallery.calibrate(probes, fpir=0.5)
        db.drop_gallery(db.create_gallery("b", format_of("key")).name)
        db.galleries(), db.check(), contents(db)
        del transport.call
        assert {seed[0] for seed in seeds} == set(range(len(METHODS)))
        return list(seeds)

    def _use(self, gallery):
        list(check.problems(gallery, 1 << 62))
        list(backup.stream(State({gallery.name: gallery}), 0.0))
        for subject in subjects.page(gallery, "", 5, ["red"], False):
            with contextlib.suppress(veildex.SubjectNotFoundError):  # The index by subject may lie.
                subjects.describe(gallery, subject)
        for collection, threshold in zip(gallery.collections, gallery.thresholds, strict=True):
            probe = to_words(veildex.Templates(bytes(collection.format.row_bytes), collection.format).bits)
            for strategy, recall, bins in (
                ("", 1.0, 0),
                ("sieve", 0.9, 0),
                ("tree", 0.9, 0),
                ("bins", 1.0, 9),
            ):
                question = Question(10, recall, strategy, Audience(), gallery.pattern_bits, bins)
                self.searcher.search(collection, question, threshold, probe, None)

    def _load(self, values):
        stored = self.stored | {key: catalog.sealed(key, value) for key, value in values.items()}
        gallery = manifest.load_gallery(self.folder, keys.gallery("a"), stored)
        if not gallery.damage:
            self._use(gallery)
        return not gallery.damage

    def _with_file(self, kind, data, facts):
        path = self.folder / self.files[kind]
        entries = [
            each | facts if each["number"] == int(path.stem) else each for each in self.record["segments"]
        ]
        path.write_bytes(data)
        return self._load({keys.gallery("a"): json.dumps(self.record | {"segments": entries}).encode()})

    def block(self, data):
        data = resealed(data, 1 << 20)
        _, size, _, checksum = formats.HEADER.unpack_from(data.ljust(formats.HEADER.size))
        return self._with_file("block", data, {"bytes": size, "checksum": checksum})

    def tail(self, data):
        return self._with_file("tail", resealed(data, formats.TAIL_ALIGNMENT), {})

    def records(self, data):
        with contextlib.suppress(veildex.DamageError, veildex.FolderError):
            return bool(manifest.read_meta(catalog.sealed(keys.META, data)))
        return self._load({keys.gallery("a"): data})

    def tree_nodes(self, data):
        """Also bins and dead rows: the first byte picks the record."""
        return self._load({self.arrays[sum(data[:1]) % len(self.arrays)]: data[1:]})

    def key_file(self, data):
        (self.root / "key").write_bytes(data)
        with contextlib.suppress(veildex.KeyFileError):
            assert veildex.Key.load(self.root / "key") == veildex.Key(bytes(range(32)))
            return True
        return False

    def backup(self, data):
        path, folder = self.root / "backup", self.root / "restored"
        path.write_bytes(resealed(data, formats.BACKUP_ALIGNMENT))
        shutil.rmtree(folder, ignore_errors=True)
        try:
            veildex.restore(path, folder)
        except (veildex.DamageError, veildex.FolderError):
            assert harness.segment_files(folder) == []
            return False
        with veildex.open(folder, threads=1) as db:
            assert db.check() == []
            for name, gallery in harness.state_of(db).galleries.items():
                db.gallery(name).info()
                self._use(gallery)
        return True

    def requests(self, data):
        """The first byte picks the method."""
        self.calls += 1
        if self.calls % 100 == 0:  # Start afresh, before the writes that were accepted leave nothing to hit.
            assert self.db.check() == []
            self.db.close()
            shutil.rmtree(self.root / "data")
            self.db = veildex.open(shutil.copytree(self.folder, self.root / "data"))
        method = METHODS[sum(data[:1]) % len(METHODS)]
        try:
            message = GetMessageClass(method.input_type).FromString(data[1:])
            answer = self.db._transport.call(
                Call(method.name, message, id if method.server_streaming else None)
            )
            for each in answer if method.server_streaming else [answer]:
                each.SerializeToString()
        except (DecodeError, veildex.VeildexError) as error:
            assert not isinstance(error, veildex.StorageError)
            return False
        return True


def main(name, seconds, root):
    import atheris

    harness.shrink()
    root = Path(root)
    targets, corpus = Targets(root), root / "corpus"
    corpus.mkdir()
    for number, seed in enumerate(targets.seeds[name]):
        (corpus / str(number)).write_bytes(seed)
    # Not the kernels, which Numba has compiled, nor the libraries.
    parts = ("veildex.", *(f"veildex_server.{part}" for part in ("storage", "engine", "rpc")))
    for function in gc.get_objects():
        if isinstance(function, FunctionType) and function.__globals__.get("__name__", "").startswith(parts):
            atheris.instrument_func(function)
    flags = (
        f"-max_total_time={seconds} -seed={harness.SEED + 1} -timeout=60 -max_len=65536 -print_final_stats=1"
    )

    def target(data):
        getattr(targets, name)(data)

    atheris.Setup(
        [sys.argv[0], *flags.split(), f"-artifact_prefix={root}/", str(corpus)],
        target,
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
