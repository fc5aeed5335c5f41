"""A data folder as dictionaries, and random writes with what each must do to them."""

import contextlib
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import veildex
from reliability import formats
from support import brute_force, external, near, unpack
from veildex.calls import Call
from veildex.v1 import gallery_pb2

BITS, THRESHOLD = 128, 30
SHARED = "shared"  # Several workloads may write to this gallery, each with subjects of its own.
GROUPS = ("red", "blue")
NO_DETAILS = {"groups": [], "attributes": {}, "suspended": False, "expires_at": None, "aliases": []}
FAR_OFF = 4e9  # in Unix seconds


@dataclass
class Gallery:
    keys: list[str]  # the names of the live formats
    tree: bool = False
    rows: dict = field(default_factory=dict)  # a template's bytes: (subject, key)
    details: dict = field(default_factory=dict)  # by subject
    marks: frozenset = frozenset()  # of pairs of ids, each a frozenset; one of the two may not be enrolled

    def copy(self):
        return Gallery(list(self.keys), self.tree, dict(self.rows), dict(self.details), self.marks)

    def keep(self, wanted):
        self.rows = {bits: row for bits, row in self.rows.items() if wanted(bits, *row)}
        left = {subject: self.details[subject] for subject, _ in self.rows.values()}
        gone, self.details = self.details.keys() - left.keys(), left
        self.marks = frozenset(pair for pair in self.marks if not pair & gone and pair & left.keys())

    def owner(self, id):
        return next((subject for subject, own in self.details.items() if id in own["aliases"]), id)

    def change(self, subject, **details):
        self.details[subject] = self.details.get(subject, NO_DETAILS) | details

    def carry_marks(self, id, to):
        moved = (frozenset(to if each == id else each for each in pair) for pair in self.marks)
        self.marks = frozenset(pair for pair in moved if len(pair) == 2)

    def holders(self, key):
        return sorted({subject for subject, own in self.rows.values() if own == key})


def templates(rows, key):
    return veildex.Templates(np.frombuffer(b"".join(rows), np.uint8).reshape(-1, BITS // 8), format_of(key))


def format_of(key):
    return external(BITS, name=key)


def contents(db):
    """The galleries and each template's enrolment id, read from a backup."""
    call = Call("Backup", gallery_pb2.BackupRequest(), sink=id)
    first, *pieces, _ = formats.bundles(b"".join(each.data for each in db._transport.call(call)))
    world, ids = {}, {}
    for each in first[0]["galleries"]:
        world[each["name"]] = Gallery([one["format"]["model"] for one in each["collections"]], each["tree"])
    for facts, sections in pieces:
        gallery = world[facts["gallery"]]
        for bits, enrolment, subject, *details, others in formats.rows(sections):
            gallery.marks |= {frozenset((subject, other)) for other in others}
            assert bits not in ids
            ids[bits], gallery.rows[bits] = enrolment, (subject, gallery.keys[facts["collection"]])
            details = dict(zip(NO_DETAILS, details, strict=True))
            assert gallery.details.setdefault(subject, details) == details
    return world, ids


def assert_answers(db, world, seed=0):
    """Searches agree with brute force, and lists and counts with the dictionaries."""
    noise = np.random.default_rng(seed)
    for name, model in world.items():
        gallery = db.gallery(name)
        info = gallery.info()
        assert (info.subjects, info.templates) == (len(model.details), len(model.rows))
        assert gallery.subjects() == sorted(model.details)
        for id in sorted({id for pair in model.marks for id in pair} & model.details.keys())[:3]:
            others = {other for pair in model.marks if id in pair for other in pair} - {id}
            assert gallery.subject(id).distinct_from == sorted(others)
        for group in (None, GROUPS[seed % 2]):
            visible = [
                bits
                for bits, (subject, _) in model.rows.items()
                if not model.details[subject]["suspended"]
                and group in (None, *model.details[subject]["groups"])
            ]
            if visible:
                _assert_searches(gallery, model, visible, group, noise)


def _assert_searches(gallery, model, visible, group, noise):
    stored = templates(visible, model.keys[0])
    mate = stored[int(noise.integers(len(stored)))]
    probe = near(noise, mate, THRESHOLD)
    columns = [model.rows[bits][0] for bits in visible], [0] * len(visible), unpack(stored), unpack(probe)[0]

    def found(method, probe, **options):
        probes = [veildex.Templates(probe.bits, format_of(key)) for key in model.keys]
        candidates = method(probes, groups=group, **options).candidates
        assert all(each.attributes == model.details[each.subject]["attributes"] for each in candidates)
        return [(each.subject, 0, each.distance) for each in candidates]

    assert found(gallery.search, probe, k=1000) == brute_force(*columns, 1000)
    assert found(gallery.identify, probe) == brute_force(*columns, 10, THRESHOLD)
    strategy = "tree" if model.tree else "sieve"
    owner = model.rows[mate.bits.tobytes()][0]
    assert found(gallery.identify, mate, strategy=strategy, recall=0.9)[0] == (owner, 0, 0)
    assert found(gallery.identify, mate, strategy="bins")[0] == (owner, 0, 0)


def joined(held, brought):
    """Of one person's two records. `brought` may lack some details."""
    expiries = held["expires_at"], brought.get("expires_at", held["expires_at"])
    return {
        "groups": sorted({*held["groups"], *brought.get("groups", ())}),
        "attributes": brought.get("attributes", {}) | held["attributes"],
        "suspended": held["suspended"] or brought.get("suspended", False),
        "expires_at": None if None in expiries else max(expiries),
        "aliases": sorted({*held["aliases"], *brought.get("aliases", ())}),
    }


class Step(NamedTuple):
    kind: str
    run: Callable  # takes a client
    after: dict


class Workload:
    """`world` is what has been acknowledged. While `pending` is not None, that may be the truth instead."""

    WEIGHTS = (
        *["enrol"] * 6,
        *["enrol_many", "replace", "delete", "renew", "compact"] * 2,
        *["enrol_again", "enrol_if_new", "merge", "regroup", "suspend", "move", "delete_enrolment"],
        *["sync", "rename", "adjudicate", "adjudicate", "set_expiry", "expire", "renew_from_templates"],
        *["create", "drop", "tree", "begin_renewal", "finish_renewal", "cancel_renewal", "purge"],
    )
    KINDS = tuple(dict.fromkeys(WEIGHTS))

    def __init__(self, seed, prefix=""):
        self.random, self.prefix = random.Random(seed), prefix
        self.world, self.pending, self.ids, self.acknowledged = {}, None, {}, 0

    def plan(self, kind=None):
        """The next step, or None if one of this kind is not possible now."""
        while kind is None:
            if step := self.plan(self.random.choice(self.WEIGHTS)):
                return step
        after = {name: each.copy() for name, each in self.world.items()}
        if kind in ("purge", "compact"):
            return Step(kind, lambda db: getattr(db, kind)(), after)
        names = [self.prefix + letter for letter in "ab"]
        if kind == "create":
            name = next((name for name in names if name not in after), None)
            return name and Step(kind, self._create(after, name), after)
        for name in self.random.sample(sorted(after), len(after)):
            if name == SHARED and (kind in ("drop", "tree", "sync") or kind.endswith("renewal")):
                continue
            if kind == "drop" and len(after) > 1:
                del after[name]
                return Step(kind, lambda db, name=name: db.drop_gallery(name), after)
            if kind != "drop" and (change := getattr(self, f"_{kind}")(after[name])):
                return Step(kind, lambda db, name=name, change=change: change(db.gallery(name)), after)
        return None

    def do(self, db, step):
        self.pending = step.after
        step.run(db)
        self.world, self.pending = step.after, None
        self.acknowledged += 1

    def settle(self, found):
        """Given `contents`: all that was acknowledged is there, and the rest is whole or absent."""
        world = {name: each for name, each in found[0].items() if name.startswith(self.prefix)}
        if self.prefix:
            world[SHARED] = found[0][SHARED].copy()
            world[SHARED].keep(lambda bits, subject, key: subject.startswith(self.prefix))
        assert world == self.world or world == self.pending
        self.world, self.pending = world, None
        for bits in (bits for gallery in world.values() for bits in gallery.rows):
            assert self.ids.setdefault(bits, found[1][bits]) == found[1][bits]
        assert len(set(self.ids.values())) == len(self.ids)

    def verify(self, db):
        self.settle(contents(db))
        assert db.galleries() == sorted(self.world)
        assert_answers(db, self.world, self.acknowledged)
        assert db.check() == []

    def _subject(self):
        number = self.random.randrange(60)
        return f"{self.prefix}{('s', 'é', '名')[number % 3]}{number}"

    def _unaliased_subject(self, model):
        return model.owner(self._subject())

    def _some(self, population, most):
        return self.random.sample(sorted(population), min(self.random.randint(1, most), len(population)))

    def _one(self, population):
        return self.random.choice(sorted(population)) if population else None

    def _details(self):
        options = {"groups": sorted(self._some(GROUPS, 2)), "attributes": {"n": str(self.random.random())}}
        options["expires_at"] = FAR_OFF + self.random.randrange(1000)
        return {name: value for name, value in options.items() if self.random.random() < 0.4}

    def _add(self, model, subjects, method, **options):
        rows, key = [self.random.randbytes(BITS // 8) for _ in subjects], model.keys[-1]
        details = {name: options[name] for name in NO_DETAILS if name in options}
        for bits, id in zip(rows, subjects, strict=True):
            subject = model.owner(id)
            model.rows[bits] = subject, key
            if subject in subjects:
                model.change(subject, **details)
            else:  # Under an alias alone, details join the subject's own.
                model.change(subject, **joined(model.details[subject], details))
        if "groups" in options:
            options["groups"] = set(options["groups"])

        def change(gallery):
            ids = getattr(gallery, method)(subjects, templates(rows, key), **options)
            self.ids.update(zip(rows, ids, strict=True))

        return change

    def _create(self, world, name):
        model = world[name] = Gallery([f"key{self.random.getrandbits(32)}"], self.random.random() < 0.5)
        return lambda db: db.create_gallery(
            name, format_of(model.keys[0]), threshold=THRESHOLD, tree=model.tree
        )

    def _enrol(self, model, low=1, high=4):
        subjects = [self._subject() for _ in range(self.random.randint(low, high))]
        details = self._details()
        return self._add(model, subjects, "enrol", force="expires_at" in details, **details)

    def _enrol_many(self, model):
        return len(model.rows) < 300 and self._enrol(model, 17, 70)

    def _enrol_again(self, model):
        if bits := self._one([bits for bits, (_, key) in model.rows.items() if key == model.keys[-1]]):

            def change(gallery):
                assert gallery.enrol(model.rows[bits][0], templates([bits], model.keys[-1])) == [
                    self.ids[bits]
                ]

            return change

    def _enrol_if_new(self, model):
        subject, bits = self._subject(), self.random.randbytes(BITS // 8)
        if model.owner(subject) not in model.details:  # Random templates never match each other.
            model.rows[bits], model.details[subject] = (subject, model.keys[-1]), NO_DETAILS

        def change(gallery):
            for enrolment in gallery.enrol_if_new(
                subject, [templates([bits], k) for k in model.keys]
            ).enrolments:
                self.ids[bits] = enrolment

        return change

    def _replace(self, model):
        subjects = [self._subject(), *self._some(model.details, 10)]
        model.rows = {
            bits: row for bits, row in model.rows.items() if row[0] not in map(model.owner, subjects)
        }
        return self._add(model, subjects, "enrol", replace=True, **self._details())

    def _renew(self, model):
        if len(model.keys) > 1 and (subjects := self._some(model.holders(model.keys[0]), 30)):
            old = {(subject, model.keys[0]) for subject in subjects}
            model.rows = {bits: row for bits, row in model.rows.items() if row not in old}
            return self._add(model, subjects, "renew")

    def _delete(self, model):
        if subjects := self._some(model.details, self.random.choice([1, 20])):
            model.keep(lambda bits, subject, key: subject not in subjects)
            return lambda gallery: gallery.delete(*subjects)

    def _delete_enrolment(self, model):
        if gone := self._one(model.rows):
            model.keep(lambda bits, subject, key: bits != gone)
            return lambda gallery: gallery.delete_enrolment(self.ids[gone])

    def _hand_over(self, model, moving, to):
        """Groups and suspension follow the face, and the rest the last of a subject's templates."""
        source = model.rows[moving[0]][0]
        model.change(source, aliases=[alias for alias in model.details[source]["aliases"] if alias != to])
        brought = model.details[source]
        held = model.details.get(to, NO_DETAILS | {"expires_at": brought["expires_at"]})
        model.rows |= {bits: (to, model.rows[bits][1]) for bits in moving}
        if any(subject == source for subject, _ in model.rows.values()):
            brought = {name: brought[name] for name in ("groups", "suspended")}
        else:
            model.carry_marks(source, to)
        model.details[to] = joined(held, brought)
        model.keep(lambda *row: True)

    def _rows_of(self, model, subject):
        return [bits for bits, (who, _) in model.rows.items() if who == subject]

    def _move(self, model):
        if bits := self._one(model.rows):
            source, to = model.rows[bits][0], self._subject()
            if model.owner(to) in (to, source):
                self._hand_over(model, [bits], to)
                return lambda gallery: gallery.move_enrolment(self.ids[bits], to=to)

    def _rename(self, model):
        subject, to = self._one(model.details), self._subject()
        if subject and to not in model.details and model.owner(to) in (to, subject):
            self._hand_over(model, self._rows_of(model, subject), to)
            return lambda gallery: gallery.rename(subject, to=to)

    def _fold(self, model, gone, into):
        if gone in model.details:
            self._hand_over(model, self._rows_of(model, gone), into)
        model.carry_marks(gone, into)
        model.change(into, aliases=sorted([*model.details[into]["aliases"], gone]))

    def _merge(self, model):
        if len(model.details) > 1:
            gone, into = self.random.sample(sorted(model.details), 2)
            self._fold(model, gone, into)
            return lambda gallery: gallery.merge(gone, into=into)

    def _adjudicate(self, model):
        """The second of a pair may be an applicant."""
        if len(model.details) > 3:
            into, *firsts = self.random.sample(sorted(model.details), 4)
            gone, seconds = self._unaliased_subject(model), [self._subject() for _ in firsts]
            same = [(into, gone)] if gone != into else []
            if same:
                self._fold(model, gone, into)
            different = [p for p in zip(firsts, seconds, strict=True) if len(set(map(model.owner, p))) == 2]
            model.marks |= {frozenset(map(model.owner, pair)) for pair in different}
            return lambda gallery: gallery.adjudicate(same=same, different=different)

    def _set_expiry(self, model):
        if subject := self._one(model.details):
            moment = self.random.choice([None, FAR_OFF + self.random.random()])
            model.change(subject, expires_at=moment)
            return lambda gallery: gallery.update(subject, expires_at=moment or "never")

    def _expire(self, model):
        """From the commit of a past expiry on, the subject is as good as deleted."""
        if subject := self._one(model.details):
            model.keep(lambda bits, who, key: who != subject)
            return lambda gallery: gallery.update(subject, expires_at=time.time() - 1)

    def _sync(self, model):
        """Some leave, some join, some get another template, and the others are listed with or without."""
        key, leavers = model.keys[-1], self._some(model.details, 3)
        enrolling = {self._unaliased_subject(model) for _ in range(4)} - {*leavers}
        model.keep(lambda bits, subject, key: subject not in leavers)
        kept = self._some([bits for bits, row in model.rows.items() if row[1] == key], 5)
        given = {bits: model.rows[bits][0] for bits in kept}
        given |= {self.random.randbytes(BITS // 8): subject for subject in sorted(enrolling)}
        model.rows = {bits: row for bits, row in model.rows.items() if row[0] not in given.values()}
        model.rows |= {bits: (subject, key) for bits, subject in given.items()}
        for subject in given.values():
            model.change(subject)
        listed = sorted(model.details.keys() - given.values())
        groups = [self.random.choice([None, None, ["red"], []]) for _ in listed]
        for subject, own in zip(listed, groups, strict=True):
            model.change(subject, **({} if own is None else {"groups": own}))
        roster = [veildex.Rows([*given.values()], templates(given, key)), veildex.Listed(listed, groups)]

        def change(gallery):
            gallery.sync_batches(roster, force=True)
            for bits in given.keys() - kept:
                self.ids[bits] = max(gallery.subject(given[bits]).enrolments)

        return change

    def _renew_from_templates(self, model):
        if len(model.keys) > 1 and (subjects := self._some(model.holders(model.keys[0]), 30)):
            old = {bits: who for bits, (who, key) in model.rows.items() if key == model.keys[0]}
            old = {bits: who for bits, who in old.items() if who in subjects}
            model.rows = {bits: row for bits, row in model.rows.items() if bits not in old}
            return self._add(
                model, [*old.values()], "renew", from_enrolments=[self.ids[bits] for bits in old]
            )

    def _regroup(self, model):
        if subject := self._one(model.details):
            details = {"groups": []} | self._details()
            model.details[subject] = model.details[subject] | details
            return lambda gallery: gallery.update(subject, **details)

    def _suspend(self, model):
        if subject := self._one(model.details):
            method = "resume" if model.details[subject]["suspended"] else "suspend"
            model.details[subject] = model.details[subject] | {"suspended": method == "suspend"}
            return lambda gallery: getattr(gallery, method)(subject)

    def _tree(self, model):
        model.tree = not model.tree
        return lambda gallery: gallery.configure(tree=model.tree)

    def _begin_renewal(self, model):
        if len(model.keys) == 1:
            model.keys.append(f"key{self.random.getrandbits(32)}")
            return lambda gallery: gallery.begin_renewal(format_of(model.keys[1]), threshold=THRESHOLD)

    def _finish_renewal(self, model):
        if len(model.keys) > 1:
            old = model.keys.pop(0)
            model.keep(lambda bits, subject, key: key != old)
            return lambda gallery: gallery.finish_renewal(drop_pending=True)

    def _cancel_renewal(self, model):
        if len(model.keys) > 1 and not model.holders(model.keys[1]):
            model.keys.pop()
            return lambda gallery: gallery.cancel_renewal()


def close_anyway(db):
    """Closing erases, which a failing disk may not allow."""
    with contextlib.suppress(veildex.StorageError):
        db.close()
