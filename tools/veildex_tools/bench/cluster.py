"""The cluster suite: three members and etcd on this machine, beside a single server."""

import signal
import statistics
from collections.abc import Callable, Iterator
from functools import partial

from veildex import Client
from veildex_tools.bench.load import Callers
from veildex_tools.bench.overload import SERVICE, enrolments
from veildex_tools.bench.report import Row, target
from veildex_tools.bench.search import one_in_ten, ours
from veildex_tools.bench.stage import Stage
from veildex_tools.bench.timing import Timed, median_ms, race, timed
from veildex_tools.cli.local_cluster import LocalCluster
from veildex_tools.cli.steady_writer import SteadyWriter

_WRITERS = 32
_ROUNDS = 3
_WRITES_AROUND = 20  # a fault, before it and after


class Cluster:
    def __init__(self, stage: Stage) -> None:
        self.work, self.seconds = stage.settings.workload(), stage.settings.seconds
        self.subjects = self.work.subjects()
        self.single, self.alone = stage.serve(stage.folder())
        self.local = stage.enter_context(LocalCluster("--threads", str(stage.settings.threads)))
        for name in "abc":
            self.local.start(name)
        self.leader, self.follower, _ = self.local.roles()
        self.clients = {
            "single server": self.alone,
            "leader": self.local.connect(self.leader),
            "follower": self.local.connect(self.follower),
        }

    def row(self, name: str, value: float, unit: str) -> Row:
        return {"table": f"Cluster, {self.work.size:,} templates", "name": name, "value": value, "unit": unit}

    def compared(self, what: str, values: list[float], unit: str, **bound: float) -> Iterator[Row]:
        """`values` are in the order of `clients`."""
        for where, value in zip(self.clients, values, strict=True):
            yield self.row(f"{what}, {where}", value, unit)
            if where != "single server":
                yield target(f"{what}, {where} (times a single server's)", value / values[0], **bound)

    def _load(self, db: Client, turn: int) -> Timed:
        for name in db.galleries():
            db.drop_gallery(name)
        db.purge()
        return timed(db.create_gallery("bench", self.work.format).enrol, self.subjects, self.work.templates)

    def bulk(self) -> Iterator[Row]:
        tasks = [partial(self._load, client) for client in self.clients.values()]
        rates = [1000 * self.work.size / median_ms(each) for each in race(tasks, 0, _ROUNDS)]
        yield from self.compared("bulk enrolment", rates, "a second", least=1 / 3)
        took_s = timed(self.local.start, "d").seconds
        self.clients["leader"].remove_member("d")
        self.local.members.pop("d").process.wait()
        yield self.row("a new member, from its start to serving", took_s, "seconds")
        yield target(
            "a new member's catching up (times the bulk rate)",
            self.work.size / took_s / rates[0],
            least=1 / 3,
        )

    def searches(self) -> Iterator[Row]:
        nearest = self.alone.gallery("bench").search_many(self.work.strangers, k=1)
        threshold = one_in_ten([each.candidates[0].distance or 0 for each in nearest])
        for client in self.clients.values():
            client.gallery("bench").configure(threshold=threshold)
            client.compact()
        for name, recall in ("exact", None), ("recall 0.9", 0.9):
            galleries = [client.gallery("bench") for client in self.clients.values()]
            tasks = [ours("", gallery, recall=recall).task(self.work) for gallery in galleries]
            times = [median_ms(each) for each in race(tasks, 10 * self.seconds)]
            yield from self.compared(f"one search, {name}", times, "ms", most=1.1)

    def small_writes(self) -> Iterator[Row]:
        templates = self.work.templates[:1000]

        def one_write(enrol: Callable[..., object], turn: int) -> None:
            enrol(f"new{turn}", templates[turn % len(templates)])

        tasks = [partial(one_write, client.gallery("bench").enrol) for client in self.clients.values()]
        times = [median_ms(each) for each in race(tasks, 10 * self.seconds)]
        yield from self.compared("one small write", times, "ms", most=10)

        members = [self.local.members[name].address for name in (self.leader, self.follower)]
        servers = [(self.single.address, self.single.token), *((each, self.local.token) for each in members)]
        rates: list[list[float]] = [[] for _ in servers]
        for _ in range(_ROUNDS):
            for (address, token), own in zip(servers, rates, strict=True):
                with Callers(address, token, f"{SERVICE}Enrol", _WRITERS) as writers:
                    calls = writers.flat_out(enrolments("bench", templates), 5 * self.seconds)
                own.append(sum(call.is_answered for call in calls) / (calls[-1].ended - calls[0].began))
        medians = [statistics.median(own) for own in rates]
        yield from self.compared(f"{_WRITERS} writers", medians, "a second", least=1 / 3)

    def _pause_s(self, fault: str) -> float:
        """The longest that a client of all three members waited for a write."""
        name = self.local.roles()[0]
        leader, client = self.local.members[name].process, self.local.connect()
        with SteadyWriter(client.gallery("bench"), self.work.templates, fault) as writer:
            writer.wait_for(_WRITES_AROUND)
            if fault == "steps down":
                client.step_down()
            else:
                leader.send_signal(signal.SIGKILL if fault == "is killed" else signal.SIGSTOP)
            try:
                writer.wait_for(_WRITES_AROUND)
            finally:
                leader.send_signal(signal.SIGCONT)
        if fault == "is killed":
            self.local.start(name)
        return writer.longest_pause_s()

    def failovers(self) -> Iterator[Row]:
        rounds = _ROUNDS if self.seconds else 1
        for fault, most_s in ("steps down", 1), ("is paused", 5), ("is killed", 5):
            worst_s = max(self._pause_s(fault) for _ in range(rounds))
            yield self.row(f"writes resume after the leader {fault}, worst of {rounds}", worst_s, "seconds")
            yield target(f"writes resume after the leader {fault} (seconds)", worst_s, most=most_s)


def run(stage: Stage) -> Iterator[Row]:
    cluster = Cluster(stage)
    for part in cluster.bulk, cluster.searches, cluster.small_writes, cluster.failovers:
        yield from part()
