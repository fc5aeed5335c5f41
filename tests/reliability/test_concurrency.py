"""Readers beside writers, compaction, erasure and renewal: each answer is that of one moment of its call."""

import contextlib
import itertools
import math
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import veildex
from reliability import harness
from reliability.harness import SEED, amount, report
from reliability.model import BITS, THRESHOLD, format_of, templates

KEYS, WRITERS, READERS = ("one", "two"), "abc", 3
clock = itertools.count().__next__


@dataclass
class Version:
    """One writer's subjects, each with their templates. It came true at some tick between these two."""

    subjects: dict
    asked: int
    answered: float = math.inf


def in_both_formats(rows):
    return [templates(rows, key) for key in KEYS]


def write_once(gallery, name, history, chance):
    subjects = dict(history[-1].subjects)
    chosen = [f"{name}{number}" for number in chance.sample(range(40), chance.choice([1, 3, 20]))]
    kind = chance.choice(["replace", "replace", "delete", "renew"])
    try:
        if kind == "renew":
            chosen = [subject for subject in gallery.pending_renewal() if subject in subjects]
        if kind == "delete":
            subjects = {subject: rows for subject, rows in subjects.items() if subject not in chosen}
        else:
            subjects |= {subject: [chance.randbytes(BITS // 8) for _ in range(2)] for subject in chosen}
        if not chosen:
            return
        history.append(version := Version(subjects, clock()))
        if kind == "delete":
            gallery.delete(*chosen, missing_ok=True)
        else:
            owners, rows = zip(*((each, row) for each in chosen for row in subjects[each]), strict=True)
            if kind == "renew":  # The faces are new, hence the force.
                gallery.renew(owners, in_both_formats(rows), force=True)
            else:
                gallery.enrol(owners, in_both_formats(rows), replace=True, force=True)
        version.answered = clock()
    except veildex.RenewalError:  # None is running.
        pass
    except veildex.FormatMismatchError:  # One began during the call, which changed nothing.
        version.subjects, version.answered = history[-2].subjects, clock()


def brute_force(subjects, probe):
    number = int.from_bytes(probe)
    return {
        s: min((int.from_bytes(row) ^ number).bit_count() for row in rows) for s, rows in subjects.items()
    }


def assert_one_moment(histories, firsts, probe, began, ended, candidates):
    listed = [(each.distance, each.subject) for each in candidates]
    assert listed == sorted(listed)
    assert len({subject for _, subject in listed}) == len(listed)
    spans = []  # for each writer, when they may have had the subjects that were listed
    for (name, history), first in zip(histories.items(), firsts, strict=True):
        own = {subject: distance for distance, subject in listed if subject.startswith(name)}
        versions = itertools.pairwise([*history[first:], Version({}, 0)])
        spans.append(
            [(v.asked, later.answered) for v, later in versions if brute_force(v.subjects, probe) == own]
        )
    assert any(
        max(began, *(start for start, _ in choice)) < min(ended, *(end for _, end in choice))
        for choice in itertools.product(*spans)
    )


def test_each_answer_is_brute_force_on_a_state_that_existed_during_the_call(folder, monkeypatch):
    harness.shrink(monkeypatch.setattr, background=True)
    histories = {name: [Version({}, clock(), clock())] for name in WRITERS}
    answers, renewals, stop = [], [], threading.Event()

    def until_stopped(action, seed):
        chance = random.Random(f"{SEED}/{seed}")
        try:
            while not stop.is_set():
                action(chance)
        finally:
            stop.set()

    def read(chance):
        probes, firsts = [chance.randbytes(BITS // 8) for _ in range(chance.choice([1, 8]))], []
        for history in histories.values():
            firsts.append(max(len(history) - 2, 0))
        began = clock()
        results = gallery.search_many(in_both_formats(probes), k=1000)
        ended = clock()
        for probe, result in zip(probes, results, strict=True):
            assert_one_moment(histories, firsts, probe, began, ended, result.candidates)
        answers.append(len(probes))
        time.sleep(0.002)
        if len(answers) >= amount(300, 20_000) and len(renewals) >= amount(2, 40):
            stop.set()

    def administer(chance):
        chance.choice([db.purge, db.compact, lambda: gallery.configure(tree=chance.random() < 0.5)])()
        if len(formats := gallery.formats) == 1:
            gallery.begin_renewal(format_of(KEYS[formats[0].model == KEYS[0]]), threshold=THRESHOLD)
        with contextlib.suppress(veildex.RenewalError):  # Somebody is still to be renewed.
            renewals.append(gallery.finish_renewal())
        assert db.check() == []

    with veildex.open(folder) as db, ThreadPoolExecutor(8) as pool:
        gallery = db.create_gallery("g", format_of(KEYS[0]), threshold=THRESHOLD)
        writers = [
            lambda chance, name=name: write_once(gallery, name, histories[name], chance) for name in WRITERS
        ]
        actions = [*writers, *[read] * READERS, administer]
        for task in [pool.submit(until_stopped, action, seed) for seed, action in enumerate(actions)]:
            task.result()
        assert gallery.subjects() == sorted(s for each in histories.values() for s in each[-1].subjects)
    report(
        "concurrency", answers=sum(answers), writes=sum(map(len, histories.values())), renewals=len(renewals)
    )
