"""The clients of the fault test. They write, race, renew and read all the time, and record it in a history.

The facts are ("face", NAME), the versions of those whom a face matches; ("token", NAME), True while the
token works; and RENEWAL, the number of templates of each live format in the gallery that is being renewed.
"""

import itertools
import random
import threading
import time
import traceback
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial

import numpy as np

import veildex
from cluster.history import History, Read
from support import external, ids

# A write that ends with one of these may have been made, or not.
OUTAGES = (veildex.UnavailableError, veildex.DeadlineError, veildex.OverloadedError)
DOORS, RENEWED, RENEWAL = "doors", "renewed", ("renewal", "")
THRESHOLD = 20  # of 256 bits, so that no two random faces match
_WRITERS = 3
_PAUSE_S = 0.05
_READ_TIMEOUT_S, _WRITE_TIMEOUT_S, _FAILOVER_TIMEOUT_S = 1, 3, 10


class AbandonedError(Exception):
    """The test has ended before a write was acknowledged."""


def faces(names, key="doors"):
    """A name always has the same template, and no other is near it."""
    data = b"".join(random.Random(f"{key} {name}").randbytes(32) for name in names)
    return veildex.Templates(np.frombuffer(data, np.uint8).reshape(-1, 32), external(name=key))


class Connection:
    def __init__(self, db):
        self.db, self.gallery = db, cache(db.gallery)


class Caller:
    """One thread's way to write: through one member or a client that fails over, until it tries another."""

    def __init__(self, clients, name):
        self.name, self.chance = name, random.Random(f"{clients.seed} {name}")
        self._clients, self._numbers = clients, itertools.count()
        self._connection = self.chance.choice(clients.connections)

    def new_name(self):
        return f"{self.name}-{next(self._numbers)}"

    def insist(self, kind, call):
        """Repeat `call(connection)` until it is answered."""
        clients = self._clients
        while not clients.abandoned.is_set():
            if self.chance.random() < 0.1:
                self._connection = self.chance.choice(clients.connections)
            try:
                with clients.calling(kind):
                    return call(self._connection)
            except OUTAGES:
                clients.count("unknown outcomes")
                self._connection = self.chance.choice(clients.connections)
                time.sleep(_PAUSE_S)
        raise AbandonedError

    def request(self, gallery, method, *arguments, **options):
        """A call for `insist`, which has the same request id whenever it is sent."""
        options["request_id"] = self.new_name()
        return lambda connection: getattr(connection.gallery(gallery), method)(*arguments, **options)


class Clients:
    def __init__(self, cluster, seed):
        self.history, self.seed = History(), seed
        self.counts, self.in_flight = Counter(), Counter()  # by kind of call
        self.leader = None  # as a member last said
        self.abandoned, self._finishing = threading.Event(), threading.Event()
        self._cluster, self._lock, self._open = cluster, threading.Lock(), ExitStack()
        self._secrets = {}  # by the token's name
        self._recent = {"face": deque(maxlen=12), "token": deque(maxlen=2), "renewal": deque(maxlen=1)}
        self._renewed_under = {}  # each subject's key
        pinned = [member.connect(timeout_s=_WRITE_TIMEOUT_S) for member in cluster.members.values()]
        clients = [*pinned, cluster.connect(timeout_s=_FAILOVER_TIMEOUT_S)]
        self.connections = [Connection(self._open.enter_context(each)) for each in clients]
        self._threads = []

    def start(self):
        self._set_up(Caller(self, "founder"))
        jobs = {f"writer{index}": self._change_people for index in range(_WRITERS)}
        jobs |= {"racer": self._race, "issuer": self._change_tokens}
        jobs |= {"renewer": self._renew, "compactor": self._compact, "purger": self._purge}
        runs = [partial(job, Caller(self, name)) for name, job in jobs.items()]
        for run in runs + [partial(self._read, member) for member in self._cluster.members.values()]:
            self._threads.append(threading.Thread(target=self._run, args=[run], daemon=True))
            self._threads[-1].start()

    def finish(self):
        """Begin no more writes. Returns whether all have ended."""
        self._finishing.set()
        return not any(thread.is_alive() for thread in self._threads)

    def close(self):
        self._finishing.set()
        self.abandoned.set()
        self._open.close()
        for thread in self._threads:
            thread.join()

    def _run(self, job):
        try:
            job()
        except Exception:
            if not self.abandoned.is_set():
                self.history.errors.append(f"at {self.history.now():.3f} s: {traceback.format_exc()}")

    def _goes_on(self, pause_s=_PAUSE_S):
        return not self._finishing.wait(pause_s)

    def count(self, kind):
        with self._lock:
            self.counts[kind] += 1

    @contextmanager
    def calling(self, kind):
        with self._lock:
            self.in_flight[kind] += 1
        try:
            yield
            self.count(kind)
        finally:
            with self._lock:
                self.in_flight[kind] -= 1

    @contextmanager
    def _writing(self, values):
        with self.history.writing(values):
            yield
        self._watch(values)
        self.count("acknowledged writes")

    def _watch(self, facts):
        with self._lock:
            for kind, name in facts:
                if name in self._recent[kind]:
                    self._recent[kind].remove(name)
                self._recent[kind].append(name)

    # Writing

    def _set_up(self, caller):
        for name, key in ((DOORS, "doors"), (RENEWED, "key0")):
            options = {"threshold": THRESHOLD, "tree": True, "request_id": name}
            create = partial(veildex.Client.create_gallery, name=name, format=external(name=key), **options)
            caller.insist("set-up", lambda connection, create=create: create(connection.db))
        crowd = ids(100, "crowd")
        with self._writing({("face", name): ["0"] for name in crowd}):
            enrol = caller.request(DOORS, "enrol", crowd, faces(crowd), attributes={"version": "0"})
            self.history.enrolments.update(zip(caller.insist("set-up", enrol), crowd, strict=True))

    def _change_people(self, caller):
        lives, sent = [self._life(caller) for _ in range(5)], []
        while self._goes_on():
            life = caller.chance.choice(lives)
            if step := next(life, None):
                name, versions, call = step
                with self._writing({("face", name): versions}):
                    answer = caller.insist("changes", call)
                if isinstance(answer, list):
                    self.history.enrolments.add((answer[0], name))
                sent.append((name, call, answer, self.leader))
            else:
                lives[lives.index(life)] = self._life(caller)
            if caller.chance.random() < 0.2:
                self._repeat(caller, *caller.chance.choice(sent[-caller.chance.choice([20, 2000]) :]))

    def _life(self, caller):
        """One person's writes, each with the versions that their face should then match."""
        name = caller.new_name()
        request = partial(caller.request, DOORS)
        yield name, ["0"], request("enrol", name, faces([name]), attributes={"version": "0"})
        for version in map(str, range(1, caller.chance.randint(1, 4))):
            is_suspended = caller.chance.random() < 0.6
            if is_suspended:
                yield name, None, request("suspend", name)
            update = request("update", name, attributes={"version": version})
            yield name, None if is_suspended else [version], update
            if is_suspended:
                yield name, [version], request("resume", name)
        if caller.chance.random() < 0.9:
            yield name, None, request("delete", name)

    def _repeat(self, caller, name, call, first_answer, first_leader):
        """If an old write were made again, the readers would find that person back in an earlier state."""
        self.history.repeats.append((f"a write of {name}", first_answer, caller.insist("repeats", call)))
        self._watch([("face", name)])
        if first_leader not in (None, self.leader):
            self.count("repeats to another leader")

    def _race(self, caller):
        """Three callers try at once to enrol one face, each under a name of their own."""
        rivals = [Caller(self, f"rival{index}") for index in range(3)]

        def enter(face, rival):
            name = f"{face}-{rival.name}"
            call = rival.request(DOORS, "enrol_if_new", name, faces([face]), attributes={"version": "0"})
            return rival.insist("entries in races", call)

        with ThreadPoolExecutor(len(rivals)) as pool:
            while self._goes_on(4 * _PAUSE_S):
                face = caller.new_name()
                with self._writing({("face", face): ["0"]}):
                    winners = list(filter(None, pool.map(partial(enter, face), rivals)))
                self.history.races.append([each.subject for each in winners])
                self.history.enrolments.update((each.enrolments[0], each.subject) for each in winners)
                self.count("races")

    def _change_tokens(self, caller):
        """These calls have no request id. A token whose secret never came is left as it may be."""

        def create(connection):
            name = caller.new_name()
            with self._writing({("token", name): True}):
                self._secrets[name] = connection.db.create_token(name, "identify")
            return name

        def revoke(name, connection):
            with suppress(veildex.NotFoundError):  # An earlier attempt has done it.
                connection.db.revoke_token(name)

        while self._goes_on(4 * _PAUSE_S):
            name = caller.insist("tokens", create)
            time.sleep(4 * _PAUSE_S)
            with self._writing({("token", name): None}):
                caller.insist("revocations", partial(revoke, name))

    def _renew(self, caller):
        subjects, batch = ids(60), 20

        def step(templates_by_key, method, *arguments, **options):
            with self._writing({RENEWAL: templates_by_key}):
                return caller.insist("renewal steps", caller.request(RENEWED, method, *arguments, **options))

        def give(templates_by_key, method, names, key):
            enrolments = step(templates_by_key, method, names, faces(names, key), force=True)
            self.history.enrolments.update(zip(enrolments, (f"{n} {key}" for n in names), strict=True))
            self._renewed_under |= dict.fromkeys(names, key)

        give({"key0": len(subjects)}, "enrol", subjects, "key0")
        for old, new in itertools.pairwise(f"key{number}" for number in itertools.count()):
            if not self._goes_on():
                return
            step({old: len(subjects), new: 0}, "begin_renewal", external(name=new), threshold=THRESHOLD)
            for done in range(batch, len(subjects) + 1, batch):
                time.sleep(4 * _PAUSE_S)
                give({old: len(subjects) - done, new: done}, "renew", subjects[done - batch : done], new)
            step({new: len(subjects)}, "finish_renewal")
            self.count("renewals")

    def _compact(self, caller):
        while self._goes_on(10 * _PAUSE_S):
            caller.insist("compactions", lambda connection: connection.db.compact())

    def _purge(self, caller):
        while self._goes_on(10 * _PAUSE_S):
            try:
                caller.insist("purges", lambda connection: connection.db.purge())
            except veildex.StateError as error:
                if "erased everywhere but on" not in str(error):
                    raise
                self.count("purges that missed a member")

    # Reading

    def _read(self, member):
        """Only a client that stays with one member, whatever befalls it, can catch it giving old answers."""
        with member.connect(timeout_s=_READ_TIMEOUT_S) as db:
            connection = Connection(db)
            for kind in itertools.cycle(["face", "token", "face", "renewal", "face", "roles"]):
                if not self._goes_on():
                    return
                with suppress(*OUTAGES):
                    if kind == "roles":
                        leaders = [each.name for each in db.members() if each.role == "leader"]
                        self.leader = leaders[0] if leaders else self.leader
                        continue
                    with self._lock:
                        names = list(self._recent[kind])
                    if names:
                        self._record(member, connection, kind, names, _READ_TIMEOUT_S)

    def _record(self, member, connection, kind, names, timeout_s):
        if kind == "token":
            looks = [partial(self._look_at_token, member, name, timeout_s) for name in names]
        elif kind == "face":
            looks = [partial(self._look_at_faces, connection, names, self.history.enrolments)]
        else:
            looks = [partial(self._look_at_renewal, connection)]
        for look in looks:
            began, values, ended = self.history.now(), look(), self.history.now()
            self.history.reads.extend([Read(member.name, *item, began, ended) for item in values.items()])
            self.count(f"reads on {member.name}")

    def _look_at_faces(self, connection, names, enrolments):
        results = connection.gallery(DOORS).identify_many(faces(names))
        enrolments.update([(each.enrolment, each.subject) for found in results for each in found.candidates])
        return {
            ("face", name): [each.attributes["version"] for each in found.candidates] or None
            for name, found in zip(names, results, strict=True)
        }

    def _look_at_token(self, member, name, timeout_s):
        with member.connect(token=self._secrets[name], timeout_s=timeout_s) as db:
            try:
                db.galleries()
            except veildex.AuthenticationError:
                return {("token", name): None}
        return {("token", name): True}

    def _look_at_renewal(self, connection):
        info = connection.gallery(RENEWED).info()
        keys = [each.model for each in info.formats]
        return {RENEWAL: dict(zip(keys, info.templates_by_format, strict=True)) if info.templates else None}

    def _all_faces(self):
        return [name for kind, name in self.history.writes.copy() if kind == "face"]

    def look_at_every_face(self, db):
        """It records no ids, since a salvaged folder's last commit may never have been decided."""
        return self._look_at_faces(Connection(db), self._all_faces(), set())

    def read_everything(self, member):
        """Once the writers have finished. Returns the member's rows and tokens, to compare with another's."""
        with member.connect() as db:
            connection, rows = Connection(db), []
            everything = {"face": self._all_faces(), "token": list(self._secrets), "renewal": [""]}
            for kind, names in everything.items():
                self._record(member, connection, kind, names, _FAILOVER_TIMEOUT_S)
            subjects, (key,) = list(self._renewed_under), set(self._renewed_under.values())
            found = db.gallery(RENEWED).identify_many(faces(subjects, key))
            assert [each.match and each.match.subject for each in found] == subjects
            self.history.enrolments.update((e.match.enrolment, f"{e.match.subject} {key}") for e in found)
            for name in db.galleries():
                db.gallery(name).export_rows(
                    lambda batch: rows.extend(
                        zip(batch.enrolments, batch.subjects, map(bytes, batch.templates.bits), strict=True)
                    )
                )
            assert db.check() == []
            return sorted(rows), db.tokens()
