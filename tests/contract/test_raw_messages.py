"""The server refuses malformed messages, which only a client in another language would send."""

import pytest

import veildex
from support import external
from veildex.calls import Call
from veildex.v1 import gallery_pb2 as pb

OLD, NEW = external(100, name="old"), external(100, name="new")
ROW = bytes(13)


def packed(bits=ROW, format=OLD, **fields):
    return {"format_id": format.id, "bits": bits, **fields}


def enrolment(templates, mode=0, old_templates=(), dry_run=False, **rows):
    rows = {"subjects": ["a"], "templates": templates, **rows}
    request = pb.EnrolRequest(
        gallery="g", mode=mode, rows=rows, old_templates=old_templates, dry_run=dry_run, total_rows=1
    )
    return Call("Enrol", iter([request]), sink=id)


def search(*probes):
    return Call("Search", pb.SearchRequest(query={"gallery": "g", "probes": probes}))


def send(client, call):
    answer = client._transport.call(call)
    return list(answer) if call.sink else answer


@pytest.fixture
def gallery(client):
    return client.create_gallery("g", OLD, threshold=20)


def test_rows_that_do_not_add_up_are_refused(client, gallery):
    two_details = [{"groups": {"names": [name]}} for name in "xy"]
    for call, words in [
        (enrolment(packed(ROW * 2)), "1 subjects, but 2 templates"),
        (enrolment(packed(ROW + b"\0")), "expected 13 bytes"),
        (enrolment(packed(bytes(12) + b"\1")), "pad|zero"),
        (enrolment(packed(), details=two_details), "need detail_indexes"),
        (enrolment(packed(), details=two_details, detail_indexes=[2]), "a place in details"),
        (enrolment(packed(), details=two_details, detail_indexes=[0, 1]), "a place in details"),
    ]:
        with pytest.raises(veildex.VeildexError, match=words):
            send(client, call)
    assert gallery.subjects() == []


def test_probes_that_do_not_add_up_are_refused(client, gallery):
    for call, words in [
        (search(packed(), packed()), "one entry for each format"),
        (search(packed(ROW * 2)), "one probe"),
        (search(packed(hints=bytes(99))), "expected 100 bytes for each probe"),
    ]:
        with pytest.raises(veildex.InvalidInputError, match=words):
            send(client, call)


def test_both_formats_of_a_renewal_need_the_same_number_of_templates(client, gallery):
    send(client, enrolment(packed()))
    gallery.begin_renewal(NEW, threshold=20)
    for call in (
        search(packed(ROW * 2), packed(format=NEW)),
        enrolment(packed(format=NEW), pb.ENROL_MODE_RENEW, [packed(ROW * 2)]),
    ):
        with pytest.raises(veildex.InvalidInputError, match="as many templates as the other"):
            send(client, call)


def test_a_dry_run_of_a_small_enrolment_stores_nothing(client, gallery):
    send(client, enrolment(packed(), dry_run=True))
    assert gallery.subjects() == []


def test_enrol_if_new_takes_a_limited_number_of_subjects(client, gallery):
    rows = {"subjects": map(str, range(201)), "templates": packed(ROW * 201)}
    with pytest.raises(veildex.LimitError, match="from 1 to 200"):
        send(client, Call("EnrolIfNew", pb.EnrolIfNewRequest(gallery="g", rows=rows)))
