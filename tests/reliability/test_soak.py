"""Mixed load over gRPC on a gallery of constant size: memory, open files and disk use stay level."""

import contextlib
import re
import statistics
import time

import numpy as np

import veildex
from reliability.harness import SEED, amount, report
from support import Server, external

SECONDS = amount(3, 1800)
PEOPLE = 3000 if SECONDS < 60 else 50_000
ROUNDS_A_SECOND, SAMPLES = 20, 30
BITS, THRESHOLD = 2048, 700
FORMATS = [external(BITS, name=name) for name in ("one", "two")]
REQUEST_ID_BYTES_MAX = 300  # in the catalog, which keeps one for each write of the last 24 hours


class Load:
    def __init__(self, db, scratch):
        self.db, self.scratch, self.random = db, scratch, np.random.default_rng(SEED)
        self.gallery = db.create_gallery("g", FORMATS[0], threshold=THRESHOLD, tree=True)
        self.rows, self.names = self.fresh(PEOPLE), np.array([f"person-{n}" for n in range(PEOPLE)])
        self.gallery.enrol(self.names, self.templates(self.rows))
        self.writes = self.probes = self.renewals = 0

    def fresh(self, count):
        return self.random.integers(256, size=(count, BITS // 8), dtype=np.uint8)

    def templates(self, rows):
        return [veildex.Templates(rows, format) for format in FORMATS]

    def some(self, count):
        return self.random.choice(PEOPLE, count, replace=False)

    def search(self, number):
        people = self.some(16 if number % 10 == 0 else 1)
        options = [{}, {"recall": 0.9}, {"recall": 0.9, "strategy": "tree"}, {"strategy": "bins"}][number % 4]
        results = self.gallery.identify_many(self.templates(self.rows[people]), **options)
        assert [[each.subject for each in r.candidates] for r in results] == self.names[people, None].tolist()
        assert self.gallery.verify(self.names[people[0]], self.templates(self.rows[people[0]]))
        assert not self.gallery.identify(self.templates(self.fresh(1)))
        self.probes += len(people) + 2

    def write(self, number):
        people = self.some(100 if number % 50 == 0 else 1)
        self.rows[people], name = self.fresh(len(people)), self.names[people[0]]
        if number % 5 == 1:
            self.gallery.delete(name)
            assert self.gallery.enrol_if_new(name, self.templates(self.rows[people]))
        else:
            details = {"groups": f"site {number % 7}", "attributes": {"round": str(number)}}
            others = self.templates(self.rows[people])  # of other faces, hence the force
            self.gallery.enrol(self.names[people], others, replace=True, force=True, **details)
        self.writes += 1 + (number % 5 == 1)

    def administer(self):
        self.db.backup(self.scratch / "backup", overwrite=True)
        self.gallery.begin_renewal(FORMATS[1 - self.renewals % 2], threshold=THRESHOLD)
        for people in np.array_split(np.arange(PEOPLE), 5):
            self.gallery.renew(self.names[people], self.templates(self.rows[people]))
            self.search(0)
        self.gallery.finish_renewal()
        assert self.db.check() == []
        self.renewals, self.writes = self.renewals + 1, self.writes + 7


def sample(server):
    metrics = dict(re.findall(r"^process_(\w+) (\S+)$", server.metrics(), re.MULTILINE))
    sizes = dict.fromkeys(["rows MiB", "catalog MiB", "other MiB"], 0)
    for path in server.data.rglob("*"):
        kind = {".block": "rows", ".tail": "rows", ".lmdb": "catalog"}.get(path.suffix, "other")
        with contextlib.suppress(FileNotFoundError):
            sizes[f"{kind} MiB"] += path.stat().st_size / 2**20
    return {
        "memory MiB": float(metrics["resident_memory_bytes"]) / 2**20,
        "open files": float(metrics["open_fds"]),
        **sizes,
        "CPU s": float(metrics["cpu_seconds_total"]),
    }


def test_resources_stay_level_under_mixed_load(tmp_path, folder):
    deadline_s = max(SECONDS / SAMPLES, 1)
    with Server(folder, "--erasure-deadline-s", str(deadline_s)) as server, server.connect() as db:
        load, samples, rounds = Load(db, tmp_path), [], SECONDS * ROUNDS_A_SECOND
        print(f"\n{'seconds':>12}", *(f"{name:>12}" for name in sample(server)))
        began = time.monotonic()
        for number in range(rounds):
            time.sleep(max(began + number / ROUNDS_A_SECOND - time.monotonic(), 0))
            load.search(number)
            load.write(number)
            if number % (rounds // min(SECONDS, 15)) == 0:
                load.administer()
            if (number + 1) % (rounds // SAMPLES) == 0:
                samples.append(sample(server))
                print(
                    *(f"{value:12.1f}" for value in (time.monotonic() - began, *samples[-1].values())),
                    flush=True,
                )
        assert load.gallery.info().templates == PEOPLE
    report(
        "soak",
        seconds=SECONDS,
        subjects=PEOPLE,
        probes=load.probes,
        writes=load.writes,
        renewals=load.renewals,
    )

    # The first third warms up. Medians pass over the moments when a block exists twice.
    third = len(samples) // 3
    middle, last = (
        {n: statistics.median(s[n] for s in samples[at:][:third]) for n in samples[0]}
        for at in (third, -third)
    )
    assert last["memory MiB"] < 1.15 * middle["memory MiB"]
    assert last["open files"] < middle["open files"] + 8
    assert last["rows MiB"] < 1.25 * max(each["rows MiB"] for each in samples[: 2 * third])
    assert last["catalog MiB"] < middle["catalog MiB"] + 1 + load.writes / 3 * REQUEST_ID_BYTES_MAX / 2**20
    assert "ERROR" not in server.log.read_text()
