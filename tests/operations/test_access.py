"""Who may call what, and what each role is shown."""

import json
import stat
import time
from queue import SimpleQueue

import grpc
import numpy as np
import pytest
from click.testing import CliRunner
from google.protobuf.message_factory import GetMessageClass

import veildex
from operations.tools import audit_text, audited, bare, ending, eventually, query
from support import Server, near, random_templates
from veildex import wire
from veildex.v1 import cluster_pb2, token_pb2
from veildex.v1 import gallery_pb2 as pb
from veildex_server.rpc.guard import Method, ServerCall
from veildex_server.rpc.policy import POLICIES
from veildex_tools.cli import veildex as command

# Written out again here, so that opening a method takes two edits.
ANYONE = {"ListGalleries", "GetGallery"}
DECIDE = {"Identify", "IdentifyStream", "Verify"}
READ = {"GetSubject", "ListSubjects"}
CHANGE = {"Enrol", "EnrolIfNew", "DeleteSubjects", "DeleteEnrolment", "UpdateSubject", "MergeSubjects"}
CHANGE |= {"MoveEnrolment", "RenameSubject", "Adjudicate", "Sync"}
WHOLE = {"Backup", "Purge", "Compact", "Check", "CreateToken", "ListTokens", "RotateToken", "RevokeToken"}
WHOLE |= {"GetCluster", "RemoveMember", "StepDown"}
METHODS = {
    method.name: method
    for file in (pb, token_pb2, cluster_pb2)
    for service in file.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
ALLOWED = {
    "identify": ANYONE | DECIDE,
    "search": ANYONE | DECIDE | READ | {"Search", "SearchStream"},
    "enrol": ANYONE | READ | CHANGE,
    "admin": set(METHODS),
}


def naming(method, gallery):
    """A request that names a gallery, if it can, and is otherwise empty."""
    kind = GetMessageClass(METHODS[method].input_type)
    values = {"gallery": gallery, "query": {"gallery": gallery}, "formats_only": True}
    return kind(**{name: value for name, value in values.items() if name in kind.DESCRIPTOR.fields_by_name})


def test_every_method_against_every_role_and_no_token(site):
    assert set(POLICIES) == set(METHODS) == set(wire.METHODS)
    revoked = site.admin.create_token("revoked", "admin")
    site.admin.revoke_token("revoked")
    expired = site.admin.create_token("expired", "admin", expires_at=(end := time.time() + 2))
    eventually(lambda: time.time() > end)
    with bare(site.server) as start:

        def let_in(token):
            codes = {name: ending(start(name, [naming(name, "absent")], token)) for name in METHODS}
            assert not {"INTERNAL", "UNKNOWN", "UNIMPLEMENTED", "UNAUTHENTICATED"} & {*codes.values()}
            return {name for name, code in codes.items() if code != "PERMISSION_DENIED"}

        for role, allowed in ALLOWED.items():
            assert let_in(site.admin.create_token(f"all-{role}", role)) == allowed
            assert let_in(site.admin.create_token(f"one-{role}", role, galleries="absent")) == allowed - WHOLE
            assert let_in(site.tokens[role]) == {"ListGalleries"}
        for role in ("identify", "search"):
            assert let_in(site.admin.create_token(f"night-{role}", role, groups="night")) == ALLOWED[role]
        assert let_in(site.admin.create_token("nightly", "backup")) == {"ListGalleries", "Backup"}
        for token in (None, "vdx_wrong", revoked, expired):
            assert {ending(start(name, [naming(name, "café")], token)) for name in METHODS} == {
                "UNAUTHENTICATED"
            }
    assert site.admin.gallery("café").info().subjects == 4


def test_a_method_that_has_no_policy_is_open_to_nobody(monkeypatch):
    monkeypatch.delitem(POLICIES, "Export")
    assert Method(METHODS["Export"]).policy.views == {}


def test_a_secret_counts_only_as_a_bearer_token(site):
    with grpc.insecure_channel(site.server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.stream_stream("/veildex.v1.GalleryService/ListGalleries")
        codes = [
            ending(call(iter([b""]), 60, [("authorization", f"{scheme} {site.server.token}")]))
            for scheme in ("bearer", "Digest")
        ]
    assert codes == ["OK", "UNAUTHENTICATED"]


def test_every_write_that_the_client_retries_has_a_request_id():
    writes = [each for each in wire.SERVICES[0].methods if POLICIES[each.name].writes]
    without = {each.name for each in writes if "request_id" not in each.input_type.fields_by_name}
    assert without == {"Purge", "Compact"}  # which are harmless twice


def test_a_gallery_out_of_scope_looks_the_same_whether_or_not_it_exists(site):
    with site.server.connect(token=site.tokens["admin"]) as client:
        assert client.galleries() == ["café"] == [client.gallery("cafe\u0301").name]
        texts = set()
        for name in ("other", "ghost"):
            with pytest.raises(veildex.PermissionDeniedError) as refusal:
                client.gallery(name)
            texts.add(str(refusal.value).replace(name, ""))
        assert len(texts) == 1


def test_scope_holds_for_each_message_of_a_stream(site):
    with bare(site.server) as start:
        names = ("cafe\u0301", "other")
        call = start("SearchStream", [query(name, site.faces[0]) for name in names], site.tokens["search"])
        assert next(call)
        assert ending(call) == "PERMISSION_DENIED"
        parts = [
            pb.DeleteSubjectsRequest(gallery="café"),
            pb.DeleteSubjectsRequest(gallery="other", subjects=["alice"], total_rows=1),
        ]
        assert ending(start("DeleteSubjects", parts, site.tokens["enrol"])) == "PERMISSION_DENIED"
    assert all(site.admin.gallery(name).subject("alice") for name in names)


def test_a_scoped_token_must_name_its_gallery_in_each_search_and_first_message(site):
    with bare(site.server) as start:
        call = start(
            "SearchStream", [query(name, site.faces[0]) for name in ("café", "")], site.tokens["search"]
        )
        assert next(call)
        assert ending(call) == "PERMISSION_DENIED"
        assert ending(start("GetGallery", [b""], site.tokens["search"])) == "PERMISSION_DENIED"


def test_a_rotated_token_keeps_its_role_scope_and_rate(site):
    site.admin.create_token("kiosk", "identify", galleries="café", probes_per_s=7)
    with site.server.connect(token=site.admin.rotate_token("kiosk")) as client:
        assert client.galleries() == ["café"]
    [kiosk] = (each for each in site.admin.tokens() if each.name == "kiosk")
    assert (kiosk.role, kiosk.probes_per_s) == ("identify", 7)


def test_a_scoped_administrator_is_no_successor_to_the_first(embedded_client, tmp_path):
    embedded_client.create_token("local", "admin", galleries="g")
    with pytest.raises(veildex.StateError, match="last token that can manage"):
        embedded_client.revoke_token("admin")
    embedded_client.create_token("successor", "admin")
    assert (tmp_path / "data" / "admin.token").exists()
    embedded_client.revoke_token("admin")
    assert not (tmp_path / "data" / "admin.token").exists()


def test_the_check_that_waiting_work_makes_fails_once_its_token_is_revoked(embedded_client):
    tokens = embedded_client._transport._tokens
    call = ServerCall.__new__(ServerCall)
    call.token = tokens.authenticate(f"Bearer {embedded_client.create_token('desk', 'enrol')}")
    call.is_abandoned = False
    call.check()
    embedded_client.revoke_token("desk")
    with pytest.raises(veildex.AuthenticationError, match="revoked"):
        call.check()


def test_identify_gets_a_decision_and_nothing_else(site):
    twin = site.admin.gallery("café").identify(site.faces[1])
    assert [(each.subject, each.distance) for each in twin.candidates] == [("twin-b", 0), ("twin-a", 10)]
    match = twin.match._replace(distance=None)
    decision = veildex.Identification([match], None, None, None, "", ambiguous=True, truncated=False)
    with site.server.connect(token=site.tokens["identify"]) as client:
        gallery = client.gallery("café")
        assert gallery.formats == [site.format]
        assert gallery.identify(site.faces[1], k=1000) == decision == gallery.identify_many(site.faces)[1]
        assert gallery.verify("twin-b", site.faces[1]) == veildex.Verification(match, None, False)
        for subject in ("alice", "barred", "nobody"):  # another face, suspended, and not enrolled
            assert gallery.verify(subject, site.faces[2]) == veildex.Verification(None, None, False)
        choices = [{"threshold": 0}, {"recall": 0.5}, {"strategy": "bins"}, {"max_bins": 1}]
        for attempt in [
            *(lambda each=each: gallery.identify(site.faces[0], **each) for each in choices),
            *(lambda each=each: gallery.identify_many(site.faces, **each) for each in choices),
            lambda: gallery.identify(match.enrolment),
            lambda: gallery.verify("alice", site.faces[0], threshold=0),
            gallery.info,
        ]:
            with pytest.raises(veildex.PermissionDeniedError, match="'identify'"):
                attempt()


def test_enrol_learns_who_is_in_the_way_but_not_how_near(site):
    with site.server.connect(token=site.tokens["enrol"]) as client:
        admission = client.gallery("café").enrol_if_new("newcomer", site.faces[1])
    shown = [(each.subject, each.distance, each.attributes) for each in admission.candidates]
    assert shown == [("twin-a", None, {}), ("twin-b", None, {})]


def test_revocation_ends_open_streams_busy_or_idle(site):
    token, request, later = (
        site.admin.create_token("camera", "identify"),
        query("café", site.faces[0]),
        SimpleQueue(),
    )
    with bare(site.server) as start:
        idle = start("IdentifyStream", [request], token, hold=True)
        busy = start("IdentifyStream", iter(later.get, None), token)
        later.put(request)
        assert next(idle) == next(busy)
        site.admin.revoke_token("camera")
        later.put(request)
        later.put(None)
        with pytest.raises(grpc.RpcError, match=r"UNAUTHENTICATED|CANCELLED"):
            next(busy)
        assert ending(idle) == "CANCELLED"


def test_bad_messages_are_refused_with_no_detail_and_no_effect(site):
    with bare(site.server) as start:
        for method in METHODS:
            call = start(method, [b"\x0a\xff\xff"], site.server.token)
            assert ending(call) == "INVALID_ARGUMENT"
            assert call.details() == f"the message is not a valid {method}Request"
        assert ending(start("DropGallery", [], site.server.token)) == "INVALID_ARGUMENT"
        assert ending(start("/grpc.health.v1.Health/Check", [b"\x0a\xff"], None)) == "INVALID_ARGUMENT"
        whole = pb.DeleteSubjectsRequest(gallery="café", subjects=["alice"], total_rows=1)
        for _ in range(20):  # The end of the stream races with the news of its failure.
            too_long = start("DeleteSubjects", [whole, bytes(5 << 20)], site.server.token)
            assert ending(too_long) == "RESOURCE_EXHAUSTED"
    assert site.admin.gallery("café").subject("alice")
    assert {
        json.loads(line)["level"] for line in site.server.log.read_text().splitlines() if line[0] == "{"
    } == {"INFO"}


@pytest.mark.parametrize(
    ("name", "role", "options", "error"),
    [
        ("admin", "search", {}, veildex.AlreadyExistsError),
        ("a", "root", {}, veildex.InvalidInputError),
        ("a\n", "search", {}, veildex.InvalidInputError),
        ("", "search", {}, veildex.InvalidInputError),
        ("a", "search", {"galleries": []}, veildex.InvalidInputError),
        ("a", "search", {"probes_per_s": -1}, veildex.InvalidInputError),
    ],
)
def test_a_bad_token_is_not_made(site, name, role, options, error):
    before = site.admin.tokens()
    with pytest.raises(error):
        site.admin.create_token(name, role, **options)
    assert site.admin.tokens() == before


def test_tokens_from_the_command_line_with_and_without_a_server(tmp_path):
    def run(*arguments, code=0):
        result = CliRunner().invoke(command, ["token", *arguments, *where])
        assert result.exit_code == code, result.output
        return result.stdout.removesuffix("\n")

    def works(token):
        with bare(server) as start:
            return ending(start("ListGalleries", [b""], token)) == "OK"

    data = tmp_path / "data"
    where = ["--data", str(data)]
    door, lost = (
        run("create", "door", "--role", "identify", "--gallery", "a"),
        run("create", "b", "--role", "enrol"),
    )
    run("revoke", "b")
    run("revoke", "b", code=4)
    run("revoke", "admin", code=1)
    with Server(data) as server:
        where = ["--server", server.address, "--token-file", str(data / "admin.token")]
        desk, first, second = run("create", "desk", "--role", "enrol"), server.token, run("rotate", "admin")
        assert (data / "admin.token").read_text() == f"{second}\n"
        assert list(map(works, (door, desk, second, lost, first))) == [True, True, True, False, False]
        listed = [json.loads(line) for line in run("list", "--json").splitlines()]
        assert [tuple(each.values())[:4] for each in listed] == [
            ("admin", "admin", None, 0),
            ("desk", "enrol", None, 1000),
            ("door", "identify", ["a"], 1000),
        ]
        run("revoke", "desk")
        server.kill()
        assert audited(server, method="RevokeToken", token="admin", target="desk", code="OK")
        with next(data.glob("audit-*")).open("a") as file:
            file.write('{"cut short')
        server.start()
        assert list(map(works, (door, second, desk))) == [True, True, False]
    assert json.loads(audit_text(server).split('{"cut short\n')[1].splitlines()[0])["token"] == "door"
    for path in [data / "tokens.json", data / "admin.token", *data.glob("audit-*")]:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert door not in path.read_text()
    (data / "tokens.json").write_text("[")
    with veildex.open(data) as client, pytest.raises(veildex.DamageError, match=r"tokens\.json"):
        client.tokens()


def test_the_audit_log_names_enrolments_and_never_subjects(site, random):
    name, faces = 'a "quoted" name', random_templates(random, 1500, site.format)
    site.admin.create_gallery(name, site.format, threshold=40)
    with site.server.connect(token=site.admin.create_token("auditee", "admin", galleries=name)) as client:
        gallery = client.gallery(name)
        ids = gallery.enrol([f"person-{row}" for row in range(1500)], faces)
        gallery.identify(near(random, faces[7], 5))
        gallery.identify_many(faces[2:4])
        gallery.verify("person-3", faces[3])
        gallery.subject("person-4")
        gallery.suspend("person-5")
        with pytest.raises(veildex.SubjectNotFoundError):
            gallery.delete("person-8", "person-unknown")
        with (
            pytest.raises(veildex.AuthenticationError),
            site.server.connect(token="vdx_mistyped") as stranger,
        ):
            stranger.purge()
        gallery.delete("person-9")
    records = audited(site.server, token="auditee", gallery=name)
    assert [(each["method"], each["code"], each.get("enrolments")) for each in records[2:]] == [
        ("Identify", "OK", [ids[7]]),
        ("IdentifyStream", "OK", ids[2:4]),
        ("Verify", "OK", [ids[3]]),
        ("GetSubject", "OK", [ids[4]]),
        ("UpdateSubject", "OK", [ids[5]]),
        ("DeleteSubjects", "NOT_FOUND", None),
        ("DeleteSubjects", "OK", [ids[9]]),
    ]
    assert records[1]["enrolment_ranges"] == [[min(ids), max(ids)]]
    assert name in site.server.metrics().replace('\\"', '"')
    for text in (audit_text(site.server), site.server.log.read_text(), site.server.metrics()):
        assert not any(secret in text for secret in ("person-", "vdx_", "north-wing"))
    site.admin.drop_gallery(name)
    eventually(lambda: "quoted" not in site.server.metrics())


def test_the_commands_work_with_the_roles_that_they_are_for(site, random, tmp_path):
    def run(role, *arguments):
        where = ["--key", str(tmp_path / "key"), "--server", site.server.address]
        result = CliRunner().invoke(command, [*arguments, *where], env={"VEILDEX_TOKEN": tokens[role]})
        assert result.exit_code == 0, result.output
        return result.stdout

    tokens = {role: site.admin.create_token(f"cli-{role}", role, galleries="cli") for role in ALLOWED}
    veildex.Key.generate().save(tmp_path / "key")
    np.savez(faces := str(tmp_path / "faces.npz"), embeddings=random.normal(size=(1, 64)), subjects=["ann"])
    run("admin", "create", "cli", "--dimension", "64", "--cosine-similarity", "0.7")
    run("enrol", "enrol", "cli", faces)
    for role, arguments, distance in [
        ("identify", ("identify", "cli"), None),
        ("identify", ("verify", "cli", "ann"), None),
        ("search", ("identify", "cli"), 0),
    ]:
        found = json.loads(run(role, *arguments, faces, "--json"))
        assert (found["match"], found["distance"]) == ("ann", distance)
    site.admin.drop_gallery("cli")
