"""Joining, leaving and handing over; and folders that must not be let in."""

import json
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import veildex
from cluster.members import Cluster, Etcd, free_address
from operations.tools import Authority, audited, eventually
from support import VEILDEX, Server, external, ids, program, random_templates
from veildex.v1 import replication_pb2

FORMAT = external()


def contents(server, gallery="staff"):
    with server.connect() as client:
        client.gallery(gallery).export_rows((parts := []).append)
    rows = (
        zip(each.enrolments, each.subjects, map(bytes, each.templates.bits), strict=True) for each in parts
    )
    return sorted(row for part in rows for row in part)


def data_files(folder):
    kinds = (".block", ".tail", ".lmdb", ".json", ".token")
    files = (path for path in folder.iterdir() if path.suffix in kinds)
    return {
        path.name: path.read_bytes().rstrip(b"\0") for path in files
    }  # Opening trims a tail's spare page.


def command(*arguments, member=None):
    where = ["--server", member.address] if member else []
    env = {"VEILDEX_TOKEN": member.token} if member else {}
    return subprocess.run(
        [*VEILDEX, *arguments, *where], capture_output=True, text=True, env={**os.environ, **env}
    )


def test_a_single_server_becomes_a_cluster_and_is_single_again(tmp_path, etcd, random):
    faces = random_templates(random, 5003, FORMAT)
    with Server(tmp_path / "a") as single, single.connect() as client:
        gallery = client.create_gallery("staff", FORMAT, threshold=40, tree=True)
        first = gallery.enrol(ids(5000), faces[:5000], request_id="before")
        gallery.delete("s7")
        door = client.create_token("door", "identify")
        before, old_tokens = contents(single), (single.data / "tokens.json").read_text()

    with Cluster(tmp_path, etcd, "ab") as cluster:
        assert cluster.token == single.token and not (tmp_path / "b" / "admin.token").exists()
        assert contents(cluster["b"]) == before
        with cluster["b"].connect(token=door) as client:
            assert client.gallery("staff").identify(faces[9]).match.subject == "s9"
        with cluster["b"].connect() as client:
            gallery = client.gallery("staff")
            assert gallery.enrol(ids(5000), faces[:5000], request_id="before") == first
            gallery.enrol("in-cluster", faces[5000])
            client.revoke_token("door")

        # The leader is removed through the other member, and stops by itself.
        assert command("cluster", "remove", "a", member=cluster["b"]).returncode == 0
        assert cluster["a"].process.wait(30) == 1
        assert "has been removed" in cluster["a"].log.read_text()
        assert "has been removed" in cluster.refusal("a", tmp_path / "a")
        with pytest.raises(veildex.FolderError, match="belongs to a member of a cluster"):
            veildex.open(tmp_path / "a")
        assert cluster["b"].stop() == 0

        (tmp_path / "b" / "tokens.json").write_text(old_tokens)  # as if a full disk had kept it from changing
        with Server(tmp_path / "b") as single, single.connect(token=cluster.token) as client:
            assert [token.name for token in client.tokens()] == ["admin"]
            client.gallery("staff").enrol("alone", faces[5001])
            with pytest.raises(veildex.StateError, match="--etcd"):
                client.members()

        cluster["b"].start()
        cluster.members.pop("a").kill()
        copy = shutil.copytree(tmp_path / "b", tmp_path / "copy")
        veildex.open(copy).close()
        assert "is running already" in cluster.refusal("b", copy)  # before it has founded the cluster anew
        cluster.add("c")
        subjects = {subject for _, subject, _ in contents(cluster["c"])}
        assert subjects == {*ids(5000), "in-cluster", "alone"} - {"s7"}


def test_a_rolling_restart_fails_no_call(trio, random):
    faces, done, enrolled = random_templates(random, 20_000, FORMAT), threading.Event(), {}

    def use(first):
        with trio.connect() as client:
            gallery = client.gallery("staff")
            for row in range(first, len(faces), 2):
                if done.wait(0.02):
                    return
                (enrolled[f"s{row}"],) = gallery.enrol(f"s{row}", faces[row])
                assert gallery.identify(faces[row]).match.subject == f"s{row}"

    with trio.connect() as client, ThreadPoolExecutor() as pool:
        client.create_gallery("staff", FORMAT, threshold=40)
        users = [pool.submit(use, first) for first in range(2)]
        try:
            for member in trio.members.values():
                assert member.stop() == 0
                member.start()
                trio.settle()
        finally:
            done.set()
        for user in users:
            user.result()
    assert len(enrolled) > 20
    for member in trio.members.values():
        assert {subject: id for id, subject, _ in contents(member)} == enrolled


def test_status_step_down_and_a_lost_majority(trio, random):
    def status():
        lines = command("cluster", "status", "--json", member=trio["a"]).stdout.splitlines()
        return {each["member"]: (each["role"], each["reason"]) for each in map(json.loads, lines)}

    faces = random_templates(random, 2, FORMAT)
    assert status() == {"a": ("leader", ""), "b": ("follower", ""), "c": ("follower", "")}
    assert command("cluster", "step-down", member=trio["c"]).returncode == 0
    assert trio.leader().name != "a"
    with trio["a"].connect(timeout_s=8) as client:
        gallery = client.create_gallery("staff", FORMAT, threshold=40)
        gallery.enrol("ann", faces[0])
        (line,) = eventually(lambda: audited(trio.leader(), method="Enrol"))
        assert line["token"] == "admin" and not audited(trio["a"], method="Enrol")
        assert trio["a"].metric("cluster_leader_changes_total") == 1

        trio["b"].kill()
        trio["c"].kill()
        eventually(lambda: trio["a"].metric("cluster_leader"))
        assert status() == {"a": ("leader", ""), "b": ("away", "not running"), "c": ("away", "not running")}
        assert trio["a"].metric("cluster_quorum") == 0 and trio["a"].metric("cluster_members_current") == 1
        with pytest.raises(veildex.UnavailableError, match=r"majority .* away: b, c"):
            gallery.enrol("bob", faces[1])
        assert gallery.identify(faces[0]).match and not gallery.identify(faces[1]).match

        with pytest.raises(veildex.NotFoundError, match="no member 'd'"):
            client.remove_member("d")
        client.remove_member("b")
        client.remove_member("c")
        gallery.enrol("bob", faces[1])
        with pytest.raises(veildex.StateError, match="none can take over"):
            client.remove_member("a")


def test_a_lost_folder_is_replaced_and_the_old_one_is_then_refused(trio, random):
    with trio.connect() as client:
        client.create_gallery("staff", FORMAT).enrol(ids(3000), random_templates(random, 3000, FORMAT))
    trio["c"].stop()
    old = trio["c"].data.rename(trio.folder / "old")
    trio["c"].start()
    trio.settle()
    assert contents(trio["c"]) == contents(trio["a"])
    assert "has had its folder replaced" in trio.refusal("c", old)


def test_what_does_not_belong_is_refused_and_left_as_it_is(tmp_path, etcd, random):
    with Cluster(tmp_path / "other", etcd, "b") as other:
        other["b"].stop()
    with veildex.open(tmp_path / "own") as client:
        client.create_gallery("staff", FORMAT).enrol("ann", random_templates(random, 1, FORMAT))
    (tmp_path / "wrong").write_text("w" * 32)
    (tmp_path / "short").write_text("w" * 31 + "\n")

    with Cluster(tmp_path / "ours", etcd, "ab") as cluster:
        with cluster.connect() as client:
            client.create_gallery("staff", FORMAT).enrol("ann", random_templates(random, 1, FORMAT))
        cluster["b"].stop()
        ours, empty = cluster["b"].data, tmp_path / "empty"
        cases = [
            ("b", ours, ["--cluster-secret", tmp_path / "wrong"], "is not the secret of the cluster 'ours'"),
            ("b", ours, ["--cluster-secret", tmp_path / "short"], "32 bytes or more"),
            ("b", ours, ["--cluster", "mistyped"], "etcd has no record of the cluster 'mistyped'"),
            ("b", ours, ["--etcd", f"http://{free_address()}"], "cannot use etcd at http://127.0.0.1"),
            ("c", ours, [], "belongs to the member 'b', not 'c'"),
            ("b", other["b"].data, [], "belongs to another cluster"),
            ("c", tmp_path / "own", [], "has galleries or tokens of its own"),
            ("a", empty, [], f"a member named 'a' is running already, at {cluster['a'].address}"),
        ]
        copies = [tmp_path / f"copy{index}" for index in range(len(cases))]
        empty.mkdir()

        def refuse(case, copy):
            name, folder, flags, complaint = case
            before = data_files(shutil.copytree(folder, copy))
            assert complaint in cluster.refusal(name, copy, *flags)
            assert before.items() <= data_files(copy).items()

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(refuse, cases, copies))

        head = etcd.value("/veildex/ours/now/head")
        etcd.put("/veildex/ours/now/head", json.dumps(json.loads(head) | {"protocol": 2, "release": "9.0"}))
        assert "the cluster runs veildex 9.0 with protocol 2" in cluster.refusal("b", ours)
        etcd.put("/veildex/ours/now/head", head)
        cluster["b"].start()
        cluster.settle()
        assert contents(cluster["b"]) == contents(cluster["a"])


def test_an_etcd_that_was_wiped_or_put_back_overwrites_no_folder(tmp_path, random):
    faces = random_templates(random, 3, FORMAT)
    with Etcd(tmp_path / "etcd") as etcd, Cluster(tmp_path / "ours", etcd, "abc") as cluster:
        with cluster.connect() as client:
            gallery = client.create_gallery("staff", FORMAT, threshold=40)
            gallery.enrol("early", faces[0])
            old_head = etcd.value("/veildex/ours/now/head")
            cluster["c"].kill()
            shutil.copytree(cluster["c"].data, tmp_path / "c-then")
            gallery.enrol("late", faces[1])

        node = etcd.nodes[0]
        node.kill()
        shutil.rmtree(node.folder)
        node.start()
        eventually(lambda: "Was etcd wiped?" in cluster["b"].log.read_text())
        for name in "ab":
            cluster[name].kill()
        assert "Was etcd wiped?" in cluster.refusal("a", cluster["a"].data)

        # As after a restore of etcd: the member that was behind may lead, and the others must not follow it.
        etcd.put("/veildex/ours/now/head", old_head)
        assert "etcd has forgotten" in cluster.refusal("a", cluster["a"].data)

        assert "give --yes" in command("cluster", "detach", "--data", cluster["b"].data).stderr
        assert command("cluster", "detach", "--data", cluster["b"].data, "--yes").returncode == 0
        with Server(cluster["b"].data) as single:
            single.token = cluster.token
            assert [subject for _, subject, _ in contents(single)] == ["early", "late"]


def test_members_and_etcd_over_mutual_tls(tmp_path, random):
    authority, face = Authority(tmp_path, "ca"), random_templates(random, 1, FORMAT)
    certificate, key = authority.issue("everyone")
    of_etcd = "--cert-file", certificate, "--key-file", key, "--trusted-ca-file", authority.path
    flags = ["--tls-certificate", certificate, "--tls-key", key, "--tls-client-ca", authority.path]
    flags += ["--cluster-ca", authority.path, "--etcd-ca", authority.path]
    flags += ["--etcd-certificate", certificate, "--etcd-key", key]
    with (
        Etcd(tmp_path / "etcd", 1, *of_etcd, "--client-cert-auth", scheme="https") as etcd,
        Cluster(tmp_path / "ours", etcd, "ab", *flags) as cluster,
        cluster["b"].connect(tls=veildex.Tls(authority.path, certificate, key)) as client,
    ):
        gallery = client.create_gallery("staff", FORMAT, threshold=40)
        gallery.enrol("ann", face)
        assert gallery.identify(face).match.subject == "ann"


def test_only_a_member_may_follow_or_fetch(shared_cluster):
    leader = shared_cluster.leader()
    request = replication_pb2.FetchRequest(file="0000000001.block", end=100).SerializeToString()
    with grpc.insecure_channel(leader.address, [("grpc.enable_http_proxy", 0)]) as channel:
        for method in ("Follow", "Fetch"):
            for metadata in ([("authorization", f"Bearer {leader.token}")], [("veildex-member", "0" * 64)]):
                call = channel.unary_stream(f"/veildex.v1.ReplicationService/{method}")
                assert call(request, metadata=metadata, timeout=30).code() is grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize(
    "flags, complaint",
    [
        (["--member", "a"], "--member is for a cluster's member"),
        (["--etcd", "http://127.0.0.1:1"], "--etcd needs --member NAME and --cluster-secret FILE"),
        (["*", "--etcd", "127.0.0.1:1"], "expected a URL like"),
        (["*", "--etcd", "http://etcd.example:2379"], "must be https://"),
        (["*", "--advertise", "a.example:7443"], "would travel in clear"),
        (["*", "--member", "a/b"], "a plain name for the member"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, flags, complaint):
    if flags[0] == "*":
        flags = ["--etcd", "http://127.0.0.1:1", "--member", "a", "--cluster-secret", __file__, *flags[1:]]
    ended = command("serve", "--data", tmp_path / "data", *flags)
    assert ended.returncode == 2 and complaint in ended.stderr and not (tmp_path / "data").exists()


def test_a_single_server_imports_nothing_of_the_cluster(tmp_path):
    with Server(tmp_path / "data", env={"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        imported = server.log.read_text()
    assert "veildex_server.app" in imported
    assert "veildex_server.cluster" not in imported and "etcd3gw" not in imported


def test_the_demo_loses_nothing():
    program("etcd")
    report = json.loads(command("cluster", "demo", "--json").stdout)
    assert report["lost"] == 0 and report["acknowledged"] >= 20_400
