"""What holds on every member: deletions, tokens, erasure, request ids, and the repair of damage."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import veildex
from cluster.members import Cluster, Etcd
from operations.tools import bare, ending, eventually
from reliability.test_erasure import found
from support import external, ids, random_templates
from veildex import renewal
from veildex.v1 import gallery_pb2, token_pb2
from veildex_server.storage import manifest

FORMAT = external()


def test_purge_reaches_every_disk_and_etcd_never_has_a_trace(tmp_path, random):
    faces = random_templates(random, 3003, FORMAT)
    personal = [b"victim-7f3a", b"ward-91c2", b"born-55e1"]
    traces = {"personal": personal, "templates": [faces.bits[3000].tobytes(), faces.bits[3001].tobytes()]}
    with (
        Etcd(tmp_path / "etcd") as etcd,
        Cluster(tmp_path, etcd, "abc") as cluster,
        cluster.connect() as client,
    ):
        gallery = client.create_gallery("staff", FORMAT, threshold=40, tree=True)
        gallery.enrol([*ids(3000), "victim-7f3a"], faces[:3001])
        client.compact()
        gallery.enrol("victim-7f3a", faces[3001], groups=["ward-91c2"], attributes={"a": "born-55e1"})
        assert all(found(cluster[name].data, traces) == set(traces) for name in "abc")

        cluster["c"].kill()
        gallery.delete("victim-7f3a")
        for _ in range(2):  # The second has nothing left to erase here, and must still not succeed.
            with pytest.raises(veildex.StateError, match="erased everywhere but on c;"):
                client.purge()
        assert [found(cluster[name].data, traces) for name in "abc"] == [set(), set(), set(traces)]
        assert [bool(member.unerased_since) for member in client.members()] == [False, False, True]
        eventually(lambda: cluster["b"].metric("cluster_erasure_owed_seconds") > 0)

        cluster["c"].start()
        with cluster["c"].connect() as returned:
            assert not returned.gallery("staff").identify(faces[3000]).match
            assert found(cluster["c"].data, traces) == set()  # before it served, and with no purge
        client.purge()

        hashes = [hashlib.sha256(each).hexdigest().encode() for each in personal]
        assert found(etcd.folder, traces | {"hashes": hashes, "its own": [b"now/head"]}) == {"its own"}


def test_purge_waits_for_a_reader_on_a_follower(trio, random):
    with trio["b"].connect() as client, ThreadPoolExecutor() as pool:
        wide = external(16_384)
        gallery = client.create_gallery("staff", wide)
        gallery.enrol(ids(20_000), random_templates(random, 20_000, wide))
        gallery.delete("s1")
        with bare(trio["b"], ("grpc.http2.bdp_probe", 0)) as start:
            backup = start("Backup", [gallery_pb2.BackupRequest()], trio.token)
            next(backup)
            purge = pool.submit(client.purge)
            eventually(lambda: not trio["b"].metric("erasure_age_seconds"))
            time.sleep(1)
            assert not purge.done()
            backup.cancel()
            purge.result()


def test_a_member_that_was_paused_serves_nothing_stale(trio, random):
    faces = random_templates(random, 2, FORMAT)
    with trio["a"].connect() as admin:
        gallery = admin.create_gallery("staff", FORMAT, threshold=40)
        gallery.enrol(["ann", "bob"], faces)
        door = admin.create_token("door", "identify")
    with (
        trio["a"].connect() as asking,
        trio["a"].connect(token=door) as revoked,
        trio["b"].connect() as admin,
    ):
        galleries = asking.gallery("staff"), revoked.gallery("staff")
        trio["a"].pause()  # the leader
        admin.gallery("staff").delete("ann")
        admin.revoke_token("door")
        with ThreadPoolExecutor() as pool:
            answers = [pool.submit(each.identify, faces[0]) for each in galleries]
            admitted = pool.submit(galleries[0].enrol_if_new, "ann-again", faces[0])
            time.sleep(0.2)  # so that they are waiting in its socket when it wakes
            trio["a"].resume()
        assert "ann" not in [candidate.subject for candidate in answers[0].result().candidates]
        assert isinstance(answers[1].exception(), veildex.AuthenticationError)
        assert admitted.result().enrolments


def test_without_etcd_only_a_member_that_may_be_stale_answers(tmp_path, random):
    face = random_templates(random, 1, FORMAT)
    with Etcd(tmp_path / "etcd") as etcd, Cluster(tmp_path, etcd, "a") as cluster:
        cluster.add("door", "--stale-reads-s", "600")
        with cluster["a"].connect(timeout_s=3) as strict, cluster["door"].connect(timeout_s=8) as lenient:
            strict.create_gallery("staff", FORMAT, threshold=40).enrol("ann", face)
            etcd.nodes[0].kill()
            eventually(lambda: not any(each.metric("cluster_serving") for each in cluster.members.values()))
            with pytest.raises(veildex.UnavailableError, match="'a' cannot serve: cannot use etcd"):
                strict.galleries()
            assert lenient.gallery("staff").identify(face).match.subject == "ann"
            with pytest.raises(veildex.UnavailableError):
                lenient.gallery("staff").delete("ann")
            assert [each.is_ready() for each in cluster.members.values()] == [False, True]

        etcd.nodes[0].start()
        with cluster.connect() as client:
            client.gallery("staff").enrol("bob", face)


def test_a_member_that_catches_up_learns_every_request_id(trio, random):
    faces = random_templates(random, 1300, FORMAT)
    trio["c"].stop()
    with trio["a"].connect() as client, ThreadPoolExecutor(16) as pool:
        gallery = client.create_gallery("staff", FORMAT)
        enrolled = list(
            pool.map(lambda row: gallery.enrol(f"s{row}", faces[row], request_id=f"r{row}"), range(1300))
        )
        eventually((trio["a"].data / "requests.sqlite").exists)  # Most have left the catalog.
    trio["c"].start()
    trio.settle()
    with trio["c"].connect() as client:
        client.remove_member("b")
        client.step_down()
        assert trio["c"].metric("cluster_leader")
        for row in (0, 1, 700, 1299):
            client.gallery("staff").delete(f"s{row}")  # Or its bits alone would give it the same id.
            assert client.gallery("staff").enrol(f"s{row}", faces[row], request_id=f"r{row}") == enrolled[row]


@pytest.mark.parametrize("name", ["a", "c"], ids=["leader", "follower"])
def test_a_damaged_file_is_fetched_again(trio, random, name):
    faces = random_templates(random, 3000, FORMAT)
    with trio.connect() as client, trio[name].connect() as own:
        gallery = client.create_gallery("staff", FORMAT, threshold=40)
        gallery.enrol(ids(3000), faces)
        client.compact()
        (block,) = trio[name].data.glob("*.block")
        whole = block.read_bytes()
        with block.open("r+b") as file:
            file.seek(whole.index(faces.bits[5].tobytes()))
            file.write(bytes(8))
        assert "'staff'" in own.check()[0]
        assert gallery.identify(faces[5]).match.subject == "s5"
        eventually(lambda: not own.check())
        assert own.gallery("staff").identify(faces[5]).match.distance == 0
        assert block.read_bytes() == whole


def test_rotating_the_admin_token_leaves_no_file_with_a_dead_secret(trio):
    with trio["b"].connect() as client:
        trio.token = client.rotate_token("admin")
    assert (trio["a"].data / "admin.token").read_text().strip() == trio.token
    with trio.connect() as client:
        client.step_down()
        client.rotate_token("admin")
    assert not (trio["a"].data / "admin.token").exists()


def test_a_write_that_never_reached_a_dead_leader_waits_for_the_next(trio):
    with bare(trio["b"]) as start:  # which does not try again
        trio["a"].kill()
        token = {"name": "door", "role": "identify", "all_galleries": True}
        assert ending(start("CreateToken", [token_pb2.CreateTokenRequest(token=token)], trio.token)) == "OK"


def test_a_long_upload_through_a_follower_gets_the_leaders_error(follower_client, random):
    wide = external(16_384)
    gallery, faces = follower_client.create_gallery("staff", wide), random_templates(random, 1000, wide)
    follower_client.drop_gallery("staff")
    for _ in range(10):
        with pytest.raises(veildex.GalleryNotFoundError):
            gallery.enrol_batches(veildex.Rows(ids(1000, f"{part}-"), faces) for part in range(50))


def test_a_followers_check_finds_damage_while_the_leader_replaces_files(tmp_path, random, monkeypatch):
    """As on a follower, the tail is replaced while the block, which is damaged, is being verified."""
    faces = random_templates(random, 3001, FORMAT)
    with veildex.open(tmp_path / "data") as db:
        gallery = db.create_gallery("staff", FORMAT)
        gallery.enrol(ids(3000), faces[:3000])
        db.compact()
        gallery.enrol("late", faces[3000])
        (block,) = (tmp_path / "data").glob("*.block")
        with block.open("r+b") as file:
            file.seek(block.read_bytes().index(faces.bits[5].tobytes()))
            file.write(bytes(8))

        def load_while_compacting(*arguments):
            monkeypatch.undo()
            gallery.delete("late")
            db.purge()
            return manifest.load_gallery(*arguments)

        monkeypatch.setattr(manifest, "load_gallery", load_while_compacting)
        assert block.name in db.check()[0]


def test_a_persons_history_has_every_members_calls_and_names_one_that_is_away(trio, random):
    faces = random_templates(random, 2, FORMAT)
    with trio.connect() as client:
        gallery = client.create_gallery("staff", FORMAT, threshold=40)
        gallery.enrol("a", faces[0])
        for name in "abc":
            with trio[name].connect(token=client.create_token(f"door-{name}", "identify")) as door:
                assert door.gallery("staff").identify(faces[0])
        client.step_down()  # So one log has the replacement, and the others what it leads back to.
        trio.settle()
        gallery.enrol("a", faces[1], replace=True)

        def doors():
            record = gallery.export_subject("a")
            return [each.token for each in record.history if each.method == "Identify"], record.members_away

        assert doors() == (["door-a", "door-b", "door-c"], [])
        away = trio.followers()[0]
        away.kill()
        assert doors() == ([f"door-{name}" for name in "abc" if name != away.name], [away.name])


def test_a_visitor_expires_on_a_follower_that_has_no_leader(trio, random):
    face = random_templates(random, 1, FORMAT)
    leader, follower, other = trio.leader(), *trio.followers()
    with follower.connect() as client:
        gallery = client.create_gallery("staff", FORMAT, threshold=40)
        gallery.enrol("guest", face, expires_at=(end := time.time() + 2))
        leader.kill()
        other.kill()
        assert gallery.identify(face) or time.time() >= end
        time.sleep(max(end - time.time(), 0))
        assert not gallery.identify(face) and gallery.subjects() == []


def test_a_renewal_from_templates_outlives_the_leader(trio, random, monkeypatch):
    monkeypatch.setattr(renewal, "_PAGE_SUBJECTS", 6)
    old, new = (veildex.Key(bytes([byte] * 32)) for byte in range(2))
    faces, protector, commits = random.standard_normal((30, 64)), veildex.Protector(old, dimension=64), []

    def kill_after_two_pages(count):
        commits.append(count)
        if len(commits) == 2:
            trio["a"].kill()

    with trio.connect() as client:
        gallery = client.create_gallery("staff", protector.format, threshold=500)
        gallery.enrol(ids(30), protector.protect(faces))
        assert renewal.renew_from_templates(gallery, old, new, progress=kill_after_two_pages) == 30
    assert not trio["a"].is_running
    for name in "bc":
        with trio[name].connect() as client:
            gallery = client.gallery("staff")
            results = gallery.identify_many(veildex.Protector(new, dimension=64).probe(faces))
            assert [each.match.subject for each in results] == ids(30)
            assert (gallery.info().templates, gallery.info().renewals_from_templates) == (30, 1)
