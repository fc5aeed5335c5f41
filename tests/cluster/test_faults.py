"""The cluster keeps its promises while members and etcd nodes are killed, paused and cut off.

`faults` does the damage, `clients` make the calls, and `history` judges what they saw.
"""

import random

import pytest

from cluster.faults import MEMBERS, UPKEEP, BrokenPromiseError, Rig
from reliability.harness import SCALE, SEED, amount, report

# For each safeguard: the faults that need it, how long they wait for harm, and what the history then shows.
SAFEGUARDS = {
    "fence": (Rig.delay_a_commit, 20, "stale answer"),
    "read_lease": (Rig.strand_a_follower, 20, "stale answer"),
    "majority": (Rig.lose_a_lone_leader, 20, "lost write"),
}
if SCALE:  # Its harm lasts for a part of a lease, so it takes some tries.
    SAFEGUARDS["wait_for_leases"] = (Rig.strand_a_follower, 0, "stale answer")
CALLS_MIN = {
    "acknowledged writes": 100,
    "repeats to another leader": 3,
    **dict.fromkeys(["races", "revocations", "renewals", "purges"], 2),
    **{f"reads on {name}": 50 for name in MEMBERS},
}


def test_no_promise_is_broken_under_faults(tmp_path):
    faults = amount(12, 500)
    print(f"seed {SEED}, logs in {tmp_path}")
    with Rig(tmp_path, SEED) as rig:
        clients = rig.clients
        for schedule in (Rig.strand_a_follower, Rig.delay_a_commit, Rig.lose_a_lone_leader):
            schedule(rig)
        rig.strike_at_random(random.Random(SEED), faults)
        rig.recover()
        for kind, least in CALLS_MIN.items():  # A slow machine takes longer over them.
            rig.wait_for(kind, lambda kind=kind, least=least: clients.counts[kind] >= least)
        rig.wait_for("the last writes", clients.finish)
        rig.assert_no_violations()
        contents = [rig.contents(name) for name in MEMBERS]
        rig.assert_no_violations()
        assert contents[0] == contents[1] == contents[2]
        assert all(member.is_running for member in rig.members.values())
        logs = "".join(rig.logs().values())

    leader_changes = logs.count("this member leads the cluster") - 1
    report("faults", random_faults=faults, leader_changes=leader_changes, seconds=round(rig.history.now()))
    report("faults by kind", **dict(sorted(rig.counts.items())))
    report("calls", facts_read=len(rig.history.reads), **dict(sorted(clients.counts.items())))
    assert [line for line in logs.splitlines() if "Traceback" in line] == []
    assert leader_changes >= amount(2, 50)
    assert all(rig.counts[f"during {kind}"] for kind in UPKEEP)


@pytest.mark.parametrize("safeguard", SAFEGUARDS)
def test_a_promise_is_broken_without(tmp_path, safeguard):
    schedule, wait_s, violation = SAFEGUARDS[safeguard]
    with Rig(tmp_path, SEED, without=safeguard) as rig, pytest.raises(BrokenPromiseError) as broken:
        for _ in range(20):
            schedule(rig, wait_s)
            rig.assert_no_violations()
    report(f"without {safeguard}", tries=rig.counts[schedule.__name__], **broken.value.kinds)
    assert violation in broken.value.kinds, broken.value
