"""Three members and three etcd nodes under load, and all that can be done to them.

Nothing here fails for being slow, short of `PATIENCE_S`. A seed fixes the faults and what each client tries,
but not how they interleave.
"""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import veildex
from cluster.clients import OUTAGES, Clients
from cluster.history import Read
from cluster.members import Cluster, Etcd, Member, free_address
from cluster.network import Network
from support import ROOT, Server

MEMBERS, NODES = ("a", "b", "c"), ("node0", "node1", "node2")
UPKEEP = ("compactions", "renewal steps", "purges")
PATIENCE_S = 90
_ROUND_S = 10.0  # in which its faults begin
_LASTING_S = (0.2, 1.0, 2.0, 3.0, 4.0)  # on both sides of the read lease, and of the leader's lease in etcd
# A member that starts while etcd is in trouble may give up, and is then started again.
_REASONS_NOT_TO_START = ("cannot use etcd", "is running already")
_LAUNCHER = [sys.executable, "-m", "cluster.launcher"]
_ENV = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))}


class BrokenPromiseError(AssertionError):
    def __init__(self, violations):
        self.kinds = Counter(each.kind for each in violations)
        super().__init__("\n".join([str(dict(self.kinds)), *map(": ".join, violations[:10])]))


class RelayedMember(Member):
    """Clients call it directly. All that it has to do with etcd and its peers goes through the network."""

    def __init__(self, cluster, name, network, without):
        self._address = free_address()
        urls = [f"http://{network.relay(n.folder.name, n.address, caller=name)}" for n in cluster.etcd.nodes]
        first = MEMBERS.index(name)
        flags = ["--etcd", ",".join(urls[first:] + urls[:first]), "--erasure-deadline-s", "2"]
        flags += ["--advertise", network.relay(name, self._address)]
        cluster.members[name] = self  # The network must know its process before it is ready.
        super().__init__(cluster, name, *flags, command=[*_LAUNCHER, without], env=_ENV)

    def addresses(self):
        return self._address, free_address()

    def start(self):
        give_up_at = time.monotonic() + PATIENCE_S
        while True:
            try:
                return super().start()
            except AssertionError:
                self.process.stdout.close()
                self.process.wait()
                last_words = self.log.read_text().splitlines()[-1]
                is_excused = any(reason in last_words for reason in _REASONS_NOT_TO_START)
                if not is_excused or time.monotonic() > give_up_at:
                    raise AssertionError(f"{self.name} did not start: {last_words}") from None


class Rig:
    """`without` names a safeguard for `launcher` to take out. faults.log, in the folder, has each fault."""

    def __init__(self, folder, seed, without="nothing"):
        self.folder, self.counts, self._hosts = folder, Counter(), {}
        self._busy = defaultdict(threading.Lock)  # One fault at a time has a host's process.
        self.members = {}
        with ExitStack() as parts:
            self.network = network = Network(self._process_ids)
            parts.callback(network.close)
            etcd = Etcd(folder / "etcd", 3, advertised=self._advertise)
            self.cluster = parts.enter_context(Cluster(folder, parts.enter_context(etcd)))
            self.members = self.cluster.members
            join = partial(RelayedMember, self.cluster, network=network, without=without)
            self.cluster.token = join(MEMBERS[0]).token
            with ThreadPoolExecutor() as pool:
                list(pool.map(join, MEMBERS[1:]))
            self._hosts |= self.members
            self.clients = Clients(self.cluster, seed)
            self.history = self.clients.history
            parts.callback(self.clients.close)
            self.clients.start()
            self._parts = parts.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._parts.close()

    def _advertise(self, node):
        self._hosts[node.folder.name] = node
        return self.network.relay(node.folder.name, node.peer_address)

    def _process_ids(self):
        hosts = self._hosts | self.members
        return {name: host.process.pid for name, host in hosts.items() if hasattr(host, "process")}

    def _note(self, fault, host):
        self.counts.update([fault, *(f"during {kind}" for kind in UPKEEP if self.clients.in_flight[kind])])
        self._log(f"{fault}: {host}, with {self.clients.leader} leading")

    def _log(self, text):
        with open(self.folder / "faults.log", "a") as log:
            print(f"{time.strftime('%T', time.gmtime())} ({self.history.now():.3f} s) {text}", file=log)

    # Waiting

    def wait_for(self, what, condition):
        give_up_at = time.monotonic() + PATIENCE_S
        while not (value := condition()):
            if self.history.errors:
                self.assert_no_violations()
            for name in MEMBERS:
                assert self._busy[name].locked() or self.members[name].is_running, f"{name} has exited"
            if time.monotonic() > give_up_at:
                self.assert_no_violations()
                raise AssertionError(f"waited in vain for {what}; the logs are in {self.folder}")
            time.sleep(0.05)
        return value

    def _wait_at_most(self, limit_s, condition):
        give_up_at = time.monotonic() + limit_s
        while not condition() and time.monotonic() < give_up_at:
            time.sleep(0.005)

    def _more(self, kind, count):
        """A condition: that so many more calls have succeeded."""
        wanted = self.clients.counts[kind] + count
        return lambda: self.clients.counts[kind] >= wanted

    def _new_writes(self):
        return self._more("acknowledged writes", 10)  # Six may be in flight already.

    def _new_reads(self, name):
        return self._more(f"reads on {name}", 7)  # That is one of each kind.

    def _leader_of_all(self):
        with suppress(*OUTAGES), self.cluster.connect(timeout_s=5) as db:
            names = {member.role: member.name for member in db.members()}
            return "away" not in names and names.get("leader")

    def recover(self):
        """Until writes succeed and every member serves, which must take no help. Returns the leader."""
        conditions = {"writes": self._new_writes()} | {f"reads on {n}": self._new_reads(n) for n in MEMBERS}
        for what, condition in conditions.items():
            self.wait_for(what, condition)
        leader = self.wait_for("every member to be up to date", self._leader_of_all)
        self.clients.leader = leader
        self._log("recovered")
        return leader

    def logs(self):
        return {name: member.log.read_text() for name, member in self.members.items()}

    # Faults. Each lasts as long as its block.

    @contextmanager
    def _process_of(self, name):
        with self._busy[name]:
            assert self._hosts[name].process.poll() is None, f"{name} has exited"
            yield self._hosts[name]

    @contextmanager
    def kill(self, name):
        with self._process_of(name) as host:
            host.kill()
            yield
            host.start()

    @contextmanager
    def wipe(self, name):
        with self.kill(name):
            shutil.rmtree(self.members[name].data)
            yield

    @contextmanager
    def restart(self, name):
        with self._process_of(name) as member:
            assert member.stop() == 0, member.log.read_text()[-2000:]
            member.start()
        yield

    @contextmanager
    def pause(self, name):
        with self._process_of(name) as host:
            host.process.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, host.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            try:
                yield
            finally:
                host.process.send_signal(signal.SIGCONT)

    @contextmanager
    def step_down(self, name):
        with suppress(*OUTAGES), self.members[name].connect(timeout_s=3) as db:
            try:
                db.step_down()
            except veildex.StateError as error:
                assert "none can take over" in str(error)
        yield

    def cut_from_peers(self, name):
        return self.network.cut([name], MEMBERS if name in MEMBERS else NODES)

    def cut_from_etcd(self, name):
        return self.network.cut([name], NODES)

    def deafen_to_etcd(self, name):
        """Its transactions take effect, and it never learns that they did."""
        return self.network.cut(NODES, [name], both_ways=False)

    def isolate(self, name):
        return self.network.cut([name], MEMBERS + NODES)

    # Faults at random

    def strike_at_random(self, chance, count):
        """In rounds of faults that overlap. A round has one of each kind, and so loses only one disk."""
        of_both = [self.kill, self.pause, self.cut_from_peers]
        of_members = [self.wipe, self.restart, self.step_down, self.cut_from_etcd, self.deafen_to_etcd]
        kinds = [(fault, MEMBERS) for fault in [*of_both, *of_members, self.isolate]]
        kinds += [(fault, NODES) for fault in of_both]
        for done in range(0, count, len(kinds)):
            self.recover()
            hand = chance.sample(kinds, min(len(kinds), count - done))
            with ThreadPoolExecutor(len(hand)) as pool:
                strikes = [
                    pool.submit(
                        self._strike,
                        fault,
                        chance.choice(hosts),
                        prefers_leader=hosts is MEMBERS and chance.random() < 0.4,
                        delay_s=chance.uniform(0, _ROUND_S),
                        aim=aim,
                        lasting_s=chance.choice(_LASTING_S),
                    )
                    for (fault, hosts), aim in zip(hand, itertools.cycle(UPKEEP))
                ]
            for strike in strikes:
                strike.result()

    def _strike(self, fault, name, *, prefers_leader, delay_s, aim, lasting_s):
        time.sleep(delay_s)
        self._wait_at_most(1, lambda: self.clients.in_flight[aim])
        name = (prefers_leader and self.clients.leader) or name
        self._note(f"{fault.__name__}{' (etcd)' * (name in NODES)}", name)
        with fault(name):
            time.sleep(lasting_s)
        self._log(f"end of {fault.__name__}: {name}")

    # Faults in the order that needs one safeguard most. Each allows `wait_s` for what should not happen.

    def strand_a_follower(self, wait_s=0.5):
        """The others go on without it, while its clients can still reach it."""
        leader = self.recover()
        follower = next(name for name in MEMBERS if name != leader)
        self._note("strand_a_follower", follower)
        with self.isolate(follower):
            self.wait_for("writes without a follower", self._new_writes())
            self._wait_at_most(wait_s, self._new_reads(follower))

    def delay_a_commit(self, wait_s=1.5):
        """A leader's last transaction reaches etcd after its successor's, and it is first to look there."""
        leader = self.recover()
        others = [name for name in MEMBERS if name != leader]
        self._note("delay_a_commit", leader)
        with ExitStack() as later:
            with self.cut_from_etcd(leader):
                self.wait_for("another leader", lambda: self.clients.leader in others)
                self.wait_for("its writes", self._new_writes())
                later.enter_context(self.network.cut(others, NODES))
                time.sleep(0.2)  # for what they had sent already
            self._wait_at_most(wait_s, self._new_reads(leader))

    def lose_a_lone_leader(self, wait_s=3):
        """A leader is cut off from the others, and then loses its disk. One of theirs must have every write.

        The disks are read as an operator would salvage them, since a cluster that has lost a write refuses
        to go on, and so gives no wrong answer to catch.
        """
        leader = self.recover()
        others = [name for name in MEMBERS if name != leader]
        self._note("lose_a_lone_leader", leader)
        with ExitStack() as cut:
            cut.enter_context(self.cut_from_peers(leader))
            self._wait_at_most(wait_s, self._new_writes())
            with self.wipe(leader):
                cut.close()
                self.history.survivors.append(self._read_disks(others))
                self.assert_no_violations()

    def _read_disks(self, names):
        began = self.history.now()
        with ExitStack() as pauses:
            for name in names:
                pauses.enter_context(self.pause(name))
            for name in names:
                shutil.copytree(self.members[name].data, self.folder / f"copy-{name}")
        with ThreadPoolExecutor() as pool:
            return list(pool.map(partial(self._read_copy, began, self.history.now()), names))

    def _read_copy(self, began, ended, name):
        copy, command = self.folder / f"copy-{name}", [*_LAUNCHER, "nothing"]
        detach = [*command, "cluster", "detach", "--yes", "--data", copy]
        detached = subprocess.run(detach, env=os.environ | _ENV, capture_output=True, text=True)
        assert detached.returncode == 0, detached.stderr
        with (
            Server(copy, command=command, env=_ENV) as server,
            server.connect(token=self.cluster.token) as db,
        ):
            values = self.clients.look_at_every_face(db)
        shutil.rmtree(copy)
        return [Read(f"the disk of {name}", fact, value, began, ended) for fact, value in values.items()]

    # The verdict

    def assert_no_violations(self):
        if violations := self.history.violations():
            raise BrokenPromiseError(violations)

    def contents(self, name):
        def attempt():
            with suppress(*OUTAGES):  # On a busy machine a lease can lapse with no fault.
                return self.clients.read_everything(self.members[name])

        return self.wait_for(f"{name} to be read", attempt)
