"""Arguments and habits that are unusual but real."""

import numpy as np
import pandas as pd
import pytest

import veildex
from support import external, random_templates
from veildex import wire
from veildex.blocking.streaming import StreamTransport
from veildex_server.engine import maintenance

OLD_KEY, NEW_KEY = veildex.Key(bytes(32)), veildex.Key(bytes([1] * 32))
OLD, NEW = (veildex.Protector(key, dimension=64, bits=256) for key in (OLD_KEY, NEW_KEY))
SIGN = veildex.Protector(None, dimension=64, scheme="sign")
FACES = np.random.default_rng(0).standard_normal((12, 64))


def test_one_id_is_never_split_into_letters(gallery, templates):
    gallery.enrol(np.array("bob"), templates[:3])
    with pytest.raises(veildex.InvalidInputError, match="a list"):
        gallery.enrol_batches([veildex.Rows("eve", templates[3:6])])
    assert gallery.subjects() == ["bob"]


@pytest.mark.parametrize("groups", [["guest", "vault", "guest"], [map(str, [row]) for row in range(4)]])
def test_groups_that_would_be_misread_are_refused(gallery, templates, groups):
    with pytest.raises(veildex.InvalidInputError, match="groups"):
        gallery.enrol(list("abcd"), templates[:4], groups=groups)
    assert gallery.subjects() == []


def test_columns_of_numpy_and_pandas(gallery, templates):
    table = pd.DataFrame({"id": ["a", "b"], "more": [{"n": "1"}, {"n": "2"}]}, index=[7, 0])
    ids = np.array(gallery.enrol(table["id"], templates[:2], attributes=table["more"]))
    assert gallery.enrol_if_new_many(np.array([b"c"]), templates[2], attributes=iter([{"n": "3"}]))[0]
    assert [gallery.subject(id).attributes["n"] for id in "abc"] == ["1", "2", "3"]
    assert {each.subject for each in gallery.search(ids[0]).candidates} == {"b", "c"}


def test_replayed_refusal_keeps_its_reason(gallery, templates):
    gallery.enrol("a", templates[0])
    first, again = (gallery.enrol_if_new("a", templates[1], request_id="taken") for _ in range(2))
    assert first.subject_exists and again == first


def test_renewal_that_ends_within_a_batch_skips_nobody(embedded_client, monkeypatch):
    wide = veildex.Protector(OLD_KEY, dimension=64, bits=1024)
    gallery = embedded_client.create_gallery("staff", wide.format, threshold=240)
    gallery.begin_renewal(NEW.format, threshold=60)
    third = veildex.Protector(NEW_KEY.derive("third"), dimension=64, bits=256)
    ring, subjects = veildex.KeyRing(wide, NEW, third), [f"s{row:02}" for row in range(12)]
    monkeypatch.setattr(wire, "PAYLOAD_BYTES_MAX", 640)  # Three subjects a message at first, and then six.
    transport, calls = gallery._transport, []

    class Renewing:
        def call(self, call):
            calls.append(call.method)
            if call.method == "EnrolIfNew" and calls.count("EnrolIfNew") == 2:
                gallery.finish_renewal()
                gallery.begin_renewal(third.format)
            return transport.call(call)

    admissions = veildex.Gallery(Renewing(), "staff", gallery.formats).enrol_if_new_many(
        subjects, ring.protect(FACES)
    )
    assert [each.subject for each in admissions] == subjects == gallery.subjects()


def test_ring_of_keys_sends_nothing_unprotected_unasked(client):
    held, ring = client.create_gallery("staff", OLD.format), veildex.KeyRing(OLD_KEY)
    client.drop_gallery("staff")
    client.create_gallery("staff", SIGN.format, threshold=5)
    with pytest.raises(veildex.FormatMismatchError, match="unprotected"):
        held.enrol("a", ring.protect(FACES[0]))
    assert [each.format for each in ring.probe(FACES[0]).templates([OLD.format, SIGN.format])] == [OLD.format]
    held.enrol("a", veildex.KeyRing(OLD_KEY, SIGN).protect(FACES[0]))
    held.begin_renewal(OLD.format, threshold=60)
    with pytest.raises(veildex.FormatMismatchError, match="old format"):
        held.identify(ring.probe(FACES[0]))
    assert held.identify(veildex.KeyRing(OLD_KEY, SIGN).probe(FACES[0])).match.subject == "a"


@pytest.fixture
def with_block(embedded_client, random, monkeypatch):
    monkeypatch.setattr(maintenance, "_READERS_WAIT_S", 1)
    gallery, count = embedded_client.create_gallery("staff", external()), 5000  # enough to be mapped
    gallery.enrol([str(row) for row in range(count)], random_templates(random, count, external()))
    return gallery


def test_idle_stream_holds_up_no_purge(embedded_client, with_block, templates):
    with with_block.stream() as camera:
        camera.search(templates[0])
        with_block.delete("0")
        embedded_client.purge()
        assert camera.subjects(limit=1) == ["1"]


def test_interrupted_export_holds_up_no_purge(embedded_client, with_block):
    def receive(rows):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as kept:  # as a notebook keeps the last traceback
        with_block.export_rows(receive)
    with_block.delete("0")
    embedded_client.purge()
    assert kept.tb and with_block.subjects(limit=1) == ["1"]


def test_handle_that_outlives_its_stream_opens_no_other(grpc_client, templates):
    gallery = grpc_client.create_gallery("staff", external(), threshold=60)
    gallery.enrol("a", templates[0])
    with gallery.stream() as camera:
        assert camera.identify(templates[0])
    assert camera.identify(templates[0]) and not camera._transport.inner._open


def test_stream_that_ends_unanswered_is_no_miss(templates):
    class Silent:
        def call(self, call):
            yield from ()

    with pytest.raises(veildex.UnavailableError):
        veildex.Gallery(StreamTransport(Silent()), "staff", []).identify(templates[0])
