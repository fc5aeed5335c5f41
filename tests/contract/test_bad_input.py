"""Each mistake and each limit has its own error, and changes nothing."""

import numpy as np
import pytest

import veildex
from support import external, random_templates
from veildex import FormatMismatchError, InvalidInputError, LimitError, wire
from veildex.calls import Call
from veildex.v1 import gallery_pb2 as pb

KEY = veildex.Key(bytes(32))


def search_with_threshold(gallery, templates):
    """Python's `search` has no such keyword, but other clients can send one."""
    query = {"gallery": gallery.name, "probes": [wire.templates_message(templates[0])], "threshold": 3}
    gallery._transport.call(Call("Search", pb.SearchRequest(query=query)))


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"key": veildex.Key(bytes([1] * 32))}, "expected key"),
        ({"model": "v2"}, "expected model 'v1', received 'v2'"),
        ({"dimension": 65}, "expected dimension 64, received 65"),
        ({"bits": 1024}, "expected bits 2048, received 1024"),
        ({"scheme": "iom-grp"}, "expected scheme 'biohash', received 'iom-grp'"),
    ],
)
def test_another_key_model_or_scheme_is_named(client, random, other, named):
    settings = {"key": KEY, "dimension": 64, "model": "v1"}
    gallery = client.create_gallery("g", veildex.Protector(**settings).format, threshold=9)
    protector = veildex.Protector(**settings | other)
    templates = protector.protect(random.standard_normal(protector.format.dimension))
    for call in (
        gallery.identify,
        gallery.search_many,
        lambda each: gallery.enrol("s", each),
        lambda each: gallery.enrol_batches([veildex.Rows(["s"], each)]),
        lambda each: gallery.enrol_if_new("s", each),
        lambda each: gallery.verify("s", each),
        lambda each: gallery.calibrate(each, fpir=0.1),
    ):
        with pytest.raises(FormatMismatchError, match=named):
            call(templates)
    assert gallery.info().templates == 0


MISTAKES = [
    (lambda g, t: g.enrol(["a"], t[:2]), InvalidInputError, "2 templates, but subjects for 1"),
    (lambda g, t: g.enrol(["a", ""], t[:2]), LimitError, "subject id in row 1 must be from 1 to 256"),
    (lambda g, t: g.enrol(["a", "é" * 129], t[:2]), LimitError, "row 1 .* received 258"),
    (lambda g, t: g.enrol(["x" * 10**7], t[0]), LimitError, "4 MiB"),
    (lambda g, t: g.enrol(["a", "b\0"], t[:2]), InvalidInputError, "row 1 holds a NUL"),
    (lambda g, t: g.enrol([7], t[0]), InvalidInputError, "subjects must be valid Unicode text"),
    (lambda g, t: g.enrol(["\ud800"], t[0]), InvalidInputError, "subjects must be valid Unicode text"),
    (lambda g, t: g.enrol(7, t[0]), InvalidInputError, "expected a subject id"),
    (lambda g, t: g.enrol({"a", "b"}, t[:2]), InvalidInputError, "received set"),
    (lambda g, t: g.enrol("a", t.bits), InvalidInputError, "expected Templates"),
    (lambda g, t: g.enrol("a", t[0], attributes={"n": 1}), InvalidInputError, "text to text"),
    (lambda g, t: g.enrol("a", t[0], attributes={"n": "x" * 1024}), LimitError, "attributes .* 1,024"),
    (lambda g, t: g.enrol("a", t[0], groups="a\nb"), InvalidInputError, "printable"),
    (lambda g, t: g.enrol("a", t[0], groups={str(n) for n in range(65)}), LimitError, "groups .* 64"),
    (lambda g, t: g.enrol_if_new_many([*map(str, range(300)), ""], t[:301]), LimitError, "row 300"),
    (lambda g, t: g.delete(["a"]), InvalidInputError, "subjects must be"),
    (lambda g, t: g.identify(t[:2]), InvalidInputError, "use identify_many"),
    (lambda g, t: g.identify(np.ones(64)), InvalidInputError, "expected Templates"),
    (lambda g, t: g.identify([t[0], t[1]]), InvalidInputError, "Templates.concatenate"),
    (lambda g, t: g.identify(t[0], k=0), LimitError, "k must be from 1 to 1,000"),
    (lambda g, t: g.identify(t[0], k=10**9), LimitError, "k must be from 1 to 1,000"),
    (lambda g, t: g.identify(t[0], k=-1), InvalidInputError, "k must be a whole number"),
    (lambda g, t: g.identify(t[0], threshold=0.55), InvalidInputError, "threshold must be a whole number"),
    (lambda g, t: g.identify(t[0], threshold=257), LimitError, "threshold must be from 0 to 256"),
    (lambda g, t: g.identify(t[0], recall=99), InvalidInputError, "recall must be"),
    (lambda g, t: g.identify(t[0], recall=float("nan")), InvalidInputError, "recall must be"),
    (lambda g, t: g.identify(t[0], strategy="hnsw"), InvalidInputError, "strategy must be one of"),
    (lambda g, t: g.identify(t[0], strategy="sieve", max_bins=2), InvalidInputError, "max_bins goes with"),
    (lambda g, t: g.identify(t[0], groups=[]), InvalidInputError, "no groups"),
    (search_with_threshold, InvalidInputError, "no threshold"),
    (lambda g, t: g.search(2**64 - 1), veildex.EnrolmentNotFoundError, "no enrolment"),
    (lambda g, t: g.verify("a", t[:2]), InvalidInputError, "one probe"),
    (lambda g, t: g.calibrate(fpir=1), InvalidInputError, "fpir must be"),
]


def test_mistakes_are_named_and_change_nothing(gallery, templates):
    for mistake, error, words in MISTAKES:
        with pytest.raises(error, match=words):
            mistake(gallery, templates)
    assert gallery.info().templates == 0


def test_malformed_hints_are_refused(client, random):
    protector = veildex.Protector(KEY, dimension=64, bits=256)
    gallery, probe = (
        client.create_gallery("g", protector.format, threshold=60),
        protector.probe(random.random(64)),
    )
    for hints in (np.zeros_like(probe.hints), probe.hints + 1, np.full_like(probe.hints, 255)):
        with pytest.raises(InvalidInputError, match="malformed hints"):
            gallery.identify(veildex.Templates(probe.bits, probe.format, hints), recall=0.9)
        # An exact search does not send them.
        assert not gallery.identify(veildex.Templates(probe.bits, probe.format, hints))


def test_everything_just_under_the_limits_works(client, random):
    gallery = client.create_gallery("g" * 128, external(32), threshold=32, pattern_bits=16)
    templates = veildex.Templates(
        np.arange(11_001, dtype=np.uint32).view(np.uint8).reshape(-1, 4), external(32)
    )
    longest, groups = "é" * 128, {f"{number:0128}" for number in range(64)}
    gallery.enrol(longest, templates[:10_000], groups=groups, attributes={"n": "x" * 1023})
    gallery.enrol([str(row) for row in range(1000)], templates[10_000:11_000])
    assert len(gallery.identify(templates[0], k=1000).candidates) == 1000
    for past in (lambda: gallery.enrol(longest, templates[11_000]), lambda: gallery.merge("0", into=longest)):
        with pytest.raises(LimitError, match="at most 10,000 templates"):
            past()
    gallery.enrol(longest, templates[11_000], replace=True)
    assert gallery.info().templates == 1001


def test_gallery_settings_have_limits(client):
    for name, settings in [("", {}), ("g" * 129, {}), ("g", {"pattern_bits": 17}), ("g", {"threshold": 257})]:
        with pytest.raises(LimitError):
            client.create_gallery(name, external(), **settings)
    assert client.galleries() == []


def test_a_folder_holds_a_thousand_galleries(embedded_client, random):
    template = random_templates(random, 1, external())
    for number in range(1000):
        last = embedded_client.create_gallery(str(number), template.format)
    with pytest.raises(LimitError, match="1,000 galleries"):
        embedded_client.create_gallery("more", template.format)
    last.enrol("s", template)
    assert last.search(template).candidates[0].subject == "s"


def test_endless_enrolment_stops_at_the_staging_limit(embedded_client, templates, monkeypatch):
    def endless():
        while True:
            yield veildex.Rows([str(row) for row in range(3000)], templates)

    monkeypatch.setattr(veildex.limits, "STAGED_ROWS_MAX", 9000)
    gallery = embedded_client.create_gallery("g", templates.format)
    with pytest.raises(LimitError, match="at most 9,000"):
        gallery.enrol_batches(endless())
    assert gallery.info().templates == 0


def test_staged_text_and_kept_strangers_have_limits(embedded_client, templates, monkeypatch):
    gallery = embedded_client.create_gallery("g", templates.format)
    gallery.enrol("a", templates[0])
    monkeypatch.setattr(veildex.limits, "STAGED_TEXT_BYTES_MAX", 100)
    monkeypatch.setattr(veildex.limits, "KEPT_STRANGERS_MAX", 1000)
    with pytest.raises(LimitError, match="of ids and attributes"):
        gallery.enrol("b", templates[1], attributes={"note": "x" * 100})
    with pytest.raises(LimitError, match="strangers must be from 0 to 1,000"):
        gallery.calibrate(templates[1:], fpir=0.01, keep_strangers=True)


@pytest.mark.parametrize("bits", [31, 16_385, 10**12])
def test_template_widths_have_limits(bits):
    with pytest.raises(LimitError, match="32 to 16,384"):
        external(bits)


def test_templates_must_fit_their_format():
    with pytest.raises(veildex.TemplateSizeError, match="rows of 5 bytes"):
        veildex.Templates(np.zeros((2, 4), np.uint8), external(33))
    with pytest.raises(veildex.TemplateSizeError, match="row 1 has bits set past bit 33"):
        veildex.Templates(np.packbits([[0] * 33, [1] * 33], axis=1, bitorder="little"), external(33))
    with pytest.raises(InvalidInputError, match="packbits"):
        veildex.Templates(np.ones((1, 33), bool), external(33))
