"""What a member tells of its cluster: ClusterService, and the metrics."""

import time

from veildex.v1 import cluster_pb2 as pb
from veildex_server.cluster.leader import Leader
from veildex_server.cluster.member import Member
from veildex_server.cluster.registry import ClusterView, Head
from veildex_server.rpc.caller import Caller
from veildex_server.rpc.metrics import Metrics


def _described(name: str, view: ClusterView, head: Head) -> pb.Member:
    member = pb.Member(name=name, address=view.addresses.get(name), unerased_since=head.unerased.get(name))
    if name in view.running_holders:
        member.role = "leader" if name == view.leader else "follower"
    elif name in view.addresses:
        member.role, member.reason = "away", "joining" if name in head.joining else "catching up"
    else:
        member.role, member.reason = "away", "not running"
    return member


class ClusterService:
    def __init__(self, member: Member) -> None:
        self._member = member

    def GetCluster(self, request: pb.GetClusterRequest, caller: Caller) -> pb.GetClusterResponse:
        view = self._member.look()
        assert view.head
        return pb.GetClusterResponse(
            members=[_described(name, view, view.head) for name in sorted(view.head.members)]
        )

    def RemoveMember(self, request: pb.RemoveMemberRequest, caller: Caller) -> pb.RemoveMemberResponse:
        self._member.remove(request.name)
        caller.did(target=request.name)
        return pb.RemoveMemberResponse()

    def StepDown(self, request: pb.StepDownRequest, caller: Caller) -> pb.StepDownResponse:
        self._member.step_down()
        return pb.StepDownResponse()


def watch(member: Member, metrics: Metrics) -> None:
    def has_quorum() -> bool:
        view, role = member.view, member.role
        if isinstance(role, Leader):
            return not member.trouble and not role.refusal()
        return bool(
            not member.trouble and view.head and view.leader and view.head.is_majority(view.running_holders)
        )

    def erasure_owed_s() -> float:
        head = member.view.head
        return time.time() - min(head.unerased.values()) if head and head.unerased else 0

    def members() -> int:
        head = member.view.head
        return len(head.members) if head else 0

    for name, meaning, read in (
        ("leader", "1 on the member that leads.", lambda: isinstance(member.role, Leader)),
        ("members", "Members of the cluster.", members),
        (
            "members_current",
            "Those that run, and hold the last write.",
            lambda: len(member.view.running_holders),
        ),
        ("quorum", "1 if there is a leader with a majority.", has_quorum),
        ("serving", "1 while this member is sure to have every acknowledged write.", member.lease.is_held),
        ("lag_seconds", "For how long it has not been sure of that.", member.lease.lapsed_for_s),
        ("erasure_owed_seconds", "Age of the oldest deletion whose erasure a member missed.", erasure_owed_s),
        ("leader_changes_total", "New leaders that this member has seen.", lambda: member.leader_changes),
        ("etcd_up", "1 if etcd answers, and knows this member's cluster.", lambda: not member.trouble),
    ):
        metrics.watch(f"cluster_{name}", meaning, read)
