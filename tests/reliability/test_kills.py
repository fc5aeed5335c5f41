"""kill -9 of a real server at random moments, under concurrent clients, compaction and erasure."""

import random
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import veildex
from reliability.harness import SEED, amount, processes, report
from reliability.model import SHARED, THRESHOLD, Workload, assert_answers, contents, format_of
from reliability.victims import serve
from veildex import retries

CLIENTS = 4
KILLS_FOR_A_FOLDER = 100


def write_until_cut_off(workload, db):
    try:
        while True:
            workload.do(db, workload.plan())
    except veildex.UnavailableError:
        pass


def live_until_killed(folder, workloads, chance, pool, last=False):
    ours, theirs = socket.socketpair()
    server = processes.Process(target=serve, args=(folder, theirs))
    with ours, theirs:
        server.start()
        theirs.close()
        try:
            if not last and chance.random() < 0.1:  # during recovery, or before it
                return time.sleep(chance.uniform(0, 0.05))
            address = re.match(r"ready on (\S+),", ours.makefile().readline())[1]
            with veildex.connect(address, (folder / "admin.token").read_text(), timeout_s=None) as db:
                if not any(each.world for each in workloads):
                    db.create_gallery(SHARED, format_of("key"), threshold=THRESHOLD, tree=True)
                    for each in workloads:
                        each.world = contents(db)[0]
                found = contents(db)
                for each in workloads:
                    each.settle(found)
                assert_answers(db, {SHARED: found[0][SHARED]}, chance.getrandbits(16))
                assert db.check() == []
                if not last:
                    clients = [pool.submit(write_until_cut_off, each, db) for each in workloads]
                    time.sleep(chance.uniform(0, 0.2))
                    server.kill()
                    for client in clients:
                        client.result(60)
        finally:
            server.kill()
            server.join()


def test_nothing_acknowledged_is_lost_and_nothing_deleted_returns(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "OUTAGE_S_MAX", 0)  # No server comes back on the same port.
    chance, kills, writes = random.Random(SEED), amount(15, 1000), 0
    with ThreadPoolExecutor(CLIENTS) as pool:
        for first in range(0, kills, KILLS_FOR_A_FOLDER):
            folder = tmp_path / str(first)
            workloads = [Workload(chance.random(), f"c{client}-") for client in range(CLIENTS)]
            for _ in range(min(KILLS_FOR_A_FOLDER, kills - first)):
                live_until_killed(folder, workloads, chance, pool)
            live_until_killed(folder, workloads, chance, pool, last=True)
            writes += sum(each.acknowledged for each in workloads)
    report("kills", kills=kills, acknowledged_calls=writes)
    assert writes > kills
