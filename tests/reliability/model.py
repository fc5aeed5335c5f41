"""A data folder as dictionaries, and random writes with what each must do to them."""

import contextlib
import random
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
NO_DETAILS = {"groups": [], "attributes": {}, "suspended": False}


@dataclass
class Gallery:
    keys: list[str]  # the names of the live formats
    tree: bool = False
    rows: dict = field(default_factory=dict)  # a template's bytes: (subject, key)
    details: dict = field(default_factory=dict)  # by subject

    def copy(self):
        return Gallery(list(self.keys), self.tree, dict(self.rows), dict(self.details))

    def keep(self, wanted):
        self.rows = {bits: row for bits, row in self.rows.items() if wanted(bits, *row)}
        self.details = {subject: self.details[subject] for subject, _ in self.rows.values()}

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
        for bits, enrolment, subject, *details in formats.rows(sections):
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
            if name == SHARED and (kind in ("drop", "tree") or kind.endswith("renewal")):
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

    def _some(self, population, most):
        return self.random.sample(sorted(population), min(self.random.randint(1, most), len(population)))

    def _one(self, population):
        return self.random.choice(sorted(population)) if population else None

    def _details(self):
        options = {"groups": sorted(self._some(GROUPS, 2)), "attributes": {"n": str(self.random.random())}}
        return {name: value for name, value in options.items() if self.random.random() < 0.4}

    def _add(self, model, subjects, method, **options):
        rows, key = [self.random.randbytes(BITS // 8) for _ in subjects], model.keys[-1]
        details = {name: options[name] for name in NO_DETAILS if name in options}
        for bits, subject in zip(rows, subjects, strict=True):
            model.rows[bits] = subject, key
            model.details[subject] = model.details.get(subject, NO_DETAILS) | details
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
        return self._add(model, subjects, "enrol", **self._details())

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
        if subject not in model.details:  # Random templates are never within the threshold of each other.
            model.rows[bits], model.details[subject] = (subject, model.keys[-1]), NO_DETAILS

        def change(gallery):
            for enrolment in gallery.enrol_if_new(
                subject, [templates([bits], k) for k in model.keys]
            ).enrolments:
                self.ids[bits] = enrolment

        return change

    def _replace(self, model):
        subjects = [self._subject(), *self._some(model.details, 10)]
        model.rows = {bits: row for bits, row in model.rows.items() if row[0] not in subjects}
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
        """Groups and suspension follow the face, and attributes the last of a subject's templates."""
        source = model.rows[moving[0]][0]
        brought, held = model.details[source], model.details.get(to, NO_DETAILS)
        model.rows |= {bits: (to, model.rows[bits][1]) for bits in moving}
        emptied = all(subject != source for subject, _ in model.rows.values())
        model.details[to] = {
            "groups": sorted({*brought["groups"], *held["groups"]}),
            "attributes": (brought["attributes"] if emptied else {}) | held["attributes"],
            "suspended": brought["suspended"] or held["suspended"],
        }
        model.keep(lambda *row: True)

    def _move(self, model):
        if bits := self._one(model.rows):
            self._hand_over(model, [bits], to := self._subject())
            return lambda gallery: gallery.move_enrolment(self.ids[bits], to=to)

    def _merge(self, model):
        if len(model.details) > 1:
            gone, into = self.random.sample(sorted(model.details), 2)
            self._hand_over(model, [bits for bits, (who, _) in model.rows.items() if who == gone], into)
            return lambda gallery: gallery.merge(gone, into=into)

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
