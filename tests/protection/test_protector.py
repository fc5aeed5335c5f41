import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from veildex import KeyRing
from veildex.errors import EmbeddingError, FormatMismatchError, InvalidInputError
from veildex.protection import SCHEMES, Key, Protector, Scheme, fuse
from veildex.templates import TemplateFormat, Templates

KEY = Key(bytes(range(32)))
ROWS = np.random.default_rng(0).standard_normal((40, 64))
CENTER = np.full(64, 0.1)


class Flipped(Scheme):
    name = "flipped"

    def __init__(self, key, dimension, *, top=1):
        super().__init__(dimension, symbols=dimension)
        self.flips, self.top = np.frombuffer(key.stream(dimension, "flips"), np.uint8) > 127, top

    def encode(self, unit):
        return ((unit > 0) ^ self.flips) * self.top


def make(scheme="biohash", dimension=64, **options):
    return Protector(None if scheme == "sign" else KEY, dimension=dimension, scheme=scheme, **options)


def distances(a, b):
    differing = np.unpackbits(a.bits ^ b.bits, axis=1, count=a.format.bits)
    return differing.reshape(len(a), a.format.symbols, -1).any(axis=2).sum(axis=1)


def pairs(similarity, dimension, count=1000):
    first, other = np.linalg.qr(np.random.default_rng(3).standard_normal((count, dimension, 2)))[0].T
    return first.T, (similarity * first + np.sqrt(1 - similarity**2) * other).T


@pytest.mark.parametrize("scheme", SCHEMES)
def test_batching_types_and_magnitudes_change_nothing(scheme):
    protector = make(scheme)
    whole = np.rint(ROWS * 30)
    expected = np.concatenate([protector.protect(row).bits for row in whole])
    for rows in (
        *(whole.astype(dtype) for dtype in (np.int8, np.int64, np.float16, np.float32, ">f4")),
        *(whole * 2.0**power for power in (1015, -1070)),
        *((whole * 2.0**power).astype(np.float32) for power in (120, -149)),
        whole.tolist(),
        np.asfortranarray(whole),
    ):
        assert np.array_equal(protector.protect(rows).bits, expected)
    assert np.array_equal(protector.probe(np.tile(whole, (60, 1))).bits, np.tile(expected, (60, 1)))
    assert len(protector.protect([])) == len(protector.probe(np.empty((0, 64)))) == 0


@pytest.mark.parametrize(
    ("where", "value", "fault"),
    [
        (5, np.nan, "NaN"),
        (5, np.inf, "infinite"),
        (5, -np.inf, "infinite"),
        (..., 0, "zeros"),
        (..., 3, "constant"),
    ],
)
def test_a_bad_embedding_is_refused_by_its_row(where, value, fault):
    rows = np.tile(ROWS, (100, 1))
    rows[3500, where] = value
    with pytest.raises(EmbeddingError, match=f"row 3500 .*{fault}") as refusal:
        make().protect(rows)
    assert refusal.value.row == 3500


@pytest.mark.parametrize(
    ("rows", "row"),
    [(ROWS[:, :63], 0), ([ROWS[0], ROWS[1, :9]], 1), (ROWS[None], None), (ROWS * 1j, None), ("face", None)],
)
def test_a_wrong_shape_or_type_is_refused(rows, row):
    with pytest.raises(EmbeddingError) as refusal:
        make().probe(rows)
    assert refusal.value.row == row


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "iom-grp", "bits": 2048}, "takes m, q, received bits"),
        ({"scheme": "sign", "bits": 64}, "no parameters"),
        ({"scheme": "sign", "center": CENTER}, "need a key"),
        ({"scheme": "sign", "per_subject": True}, "need a key"),
        ({"scheme": "bio"}, "one of the schemes"),
        ({"bits": 16385}, "bits must be"),
        ({"bits": 64.0}, "whole number"),
        ({"dimension": 1}, "dimension must be"),
        ({"scheme": "iom-grp", "m": 10**9}, "m, with q=16"),
        ({"scheme": "iom-grp", "q": 256, "dimension": 16384}, "dimension x m x q"),
        ({"scheme": "iom-urp", "k": 65}, "exceed the dimension"),
        ({"scheme": "iom-urp", "p": 17}, "p must be"),
        ({"center": np.ones(64)}, "shorter than"),
        ({"center": CENTER * np.nan}, "shorter than"),
        ({"center": CENTER[:5]}, "centre of 64"),
        ({"scheme": type("Mine", (Flipped,), {"name": "biohash"})}, "does not use"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InvalidInputError, match=message):
        make(**options)


def test_only_sign_goes_without_a_key():
    with pytest.raises(InvalidInputError, match="expected a Key"):
        Protector(None, dimension=64)
    with pytest.raises(InvalidInputError, match="protects nothing"):
        Protector(KEY, dimension=64, scheme="sign")


@pytest.mark.parametrize("scheme", [*SCHEMES, Flipped])
@pytest.mark.parametrize("similarity", [0.2, 0.55, 0.9])
def test_the_threshold_is_the_mean_distance(scheme, similarity):
    protector = make(scheme, dimension=100)
    measured = distances(*map(protector.protect, pairs(similarity, 100))).mean()
    assert protector.threshold(cosine_similarity=similarity) == pytest.approx(measured, abs=2.5)
    assert protector.threshold(cosine_distance=1 - similarity) == pytest.approx(measured, abs=2.5)
    assert protector.threshold(cosine_distance=0) == 0


def test_with_a_centre_the_threshold_still_takes_the_models_similarity():
    center = np.full(256, 0.05)
    first, second = (center + 0.6 * rows for rows in pairs(0.5, 256))
    protector = make(dimension=256, center=center)
    measured = distances(protector.protect(first), protector.protect(second)).mean()
    assert protector.threshold(cosine_similarity=0.64 + 0.36 * 0.5) == pytest.approx(measured, rel=0.01)


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"cosine_similarity": 1, "cosine_distance": 0},
        {"cosine_similarity": 55},
        {"cosine_distance": np.nan},
    ],
)
def test_a_threshold_needs_one_cosine_in_range(given):
    with pytest.raises(InvalidInputError, match="cosine_"):
        make().threshold(**given)


@pytest.mark.parametrize("dimension", [2, 3, 4, 8, 63, 64, 65, 127, 300, 512])
def test_biohash_mixes_even_the_sparsest_embeddings(dimension):
    axes = np.eye(dimension)[[0, dimension // 2 - 1, dimension - 1]]
    protector = make(dimension=dimension, bits=16384)
    for angle in (0.2, 0.6, 1.2):
        mates = np.cos(angle) * axes + np.sin(angle) * np.roll(axes, 1, axis=1)
        share = distances(protector.protect(axes), protector.protect(mates)) / 16384
        assert share == pytest.approx(angle / np.pi, abs=0.015)


@pytest.mark.parametrize("dimension", [2, 5, 100, 128])
def test_biohash_frames_are_orthonormal(dimension):
    directions = make(dimension=dimension, bits=32 * dimension)._scheme._directions
    frames = directions.reshape(32, dimension, dimension) / 4000
    assert np.abs(frames @ frames.swapaxes(1, 2) - np.eye(dimension)).max() < 1e-3


def test_the_largest_dimension_stays_exact_in_float32():
    protector = make(dimension=16384, bits=33)
    assert np.linalg.norm(protector._scheme._directions, axis=1).max() <= 4064
    assert protector.protect(np.arange(16384)).bits.shape == (1, 5)


def test_only_modelled_schemes_have_hints():
    derived = type("Derived", (SCHEMES["biohash"],), {"name": "derived"})
    for protector in (make(), make("iom-grp")):
        assert protector.probe(ROWS).hints.shape == (40, protector.format.symbols)
        assert protector.protect(ROWS).hints is None
    for protector in (make("sign"), make("iom-urp"), make(derived), make(dimension=63)):
        assert protector.probe(ROWS[:, : protector.format.dimension]).hints is None


def test_a_secret_keeps_distances_and_another_makes_a_stranger():
    protector = make(dimension=100, per_subject=True)
    first, second = pairs(0.8, 100)
    secrets = np.arange(1000).astype(str)
    enrolled = protector.protect(first, secret=secrets)
    own, other = (distances(enrolled, protector.probe(second, secret=s)) for s in (secrets, secrets[::-1]))
    assert own.mean() == pytest.approx(2048 * np.arccos(0.8) / np.pi, abs=3)
    assert other.mean() == pytest.approx(1024, abs=10)
    for secret in ("777", b"777", ["777"]):
        assert np.array_equal(protector.protect(first[777], secret=secret).bits, enrolled[777].bits)
    by_key, by_bytes = (protector.protect(first, secret=secret).bits for secret in (KEY, bytes(range(32))))
    assert np.array_equal(by_key, by_bytes)


@pytest.mark.parametrize(
    ("per_subject", "secret"),
    [(False, "a"), (True, None), (True, ""), (True, 7), (True, ["a"]), (True, [None] * 40)],
)
def test_a_missing_or_needless_secret_is_refused(per_subject, secret):
    with pytest.raises(InvalidInputError, match="secret"):
        make(per_subject=per_subject).protect(ROWS, secret=secret)


@pytest.mark.parametrize(
    "options",
    [{"bits": 33, "center": CENTER, "model": "m"}, {"scheme": "iom-urp", "p": 3}, {"scheme": "sign"}],
)
def test_a_format_rebuilds_its_protector(options):
    original = make(**options)
    format = TemplateFormat.from_dict(original.format.to_dict())
    rebuilt = Protector.for_format(KEY if format.key_id else None, format)
    assert np.array_equal(rebuilt.protect(ROWS).bits, original.protect(ROWS).bits)


def test_a_format_that_cannot_be_rebuilt_says_why():
    format = make(center=CENTER).format
    for key, given, error, message in [
        (KEY.derive("other"), format, FormatMismatchError, "wrong key"),
        (KEY, replace(format, center=format.center[::-1]), FormatMismatchError, "altered"),
        (KEY, replace(format, bits=512), FormatMismatchError, "expected bits 512"),
        (KEY, TemplateFormat.external("iris", bits=64), InvalidInputError, "made elsewhere"),
        (KEY, fuse(format, format), InvalidInputError, "format.parts"),
        (KEY, replace(make(Flipped).format, scheme="not-imported"), InvalidInputError, "plug-in"),
    ]:
        with pytest.raises(error, match=message):
            Protector.for_format(key, given)
    with pytest.raises(FormatMismatchError, match="expected the scheme 'biohash', received 'flipped'"):
        Protector.for_format(KEY, format, scheme=Flipped)


def test_a_new_key_can_be_told_from_a_new_centre():
    old = make(center=CENTER)
    new = Protector(KEY.derive("new"), dimension=64, center=old.center)
    assert old.format.center != new.format.center
    assert old.format.without_key() == new.format.without_key() != make(center=-CENTER).format.without_key()


def test_a_plug_in_is_recorded_rebuilt_and_checked():
    format = make(Flipped).format
    assert (format.scheme, format.parameters) == ("flipped", {"top": 1})
    assert Protector.for_format(KEY, format, scheme=Flipped).format == format
    with pytest.raises(InvalidInputError, match="from 0 to 1"):
        make(Flipped, top=2).protect(ROWS)


def test_a_ring_made_from_the_key_probes_a_gallery_of_a_plug_in(embedded_client):
    protector = make(Flipped)
    gallery = embedded_client.create_gallery("g", protector.format, threshold=5)
    gallery.enrol(["a", "b"], protector.protect(ROWS[:2]))
    assert gallery.identify(KeyRing(KEY).probe(ROWS[1])).match.subject == "b"


def test_fused_distances_add_up():
    protectors = [make(bits=33), make("iom-urp", m=7), make("iom-grp", m=13, q=5)]
    ours, theirs = ([each.probe(rows) for each in protectors] for rows in (ROWS, ROWS[::-1]))
    fused = fuse(fuse(ours[0], ours[2]), ours[1])
    assert np.array_equal(
        distances(fused, fuse(theirs[0], theirs[2], theirs[1])), sum(map(distances, ours, theirs))
    )
    assert fused.format == fuse(*(protectors[part].format for part in (0, 2, 1)))
    assert (fused.format.bits, len(fused.format.parts), fused.hints) == (6 * 53, 3, None)
    assert fuse(fused.format, make(per_subject=True).format).per_subject
    assert len(fuse(ours[0][:0], ours[1][:0])) == 0


def test_fusion_pads_narrow_symbols_in_front():
    narrow = Templates(b"\x80\0\0\1", TemplateFormat.external("a", bits=32))
    wide = Templates(b"\xde\xad\xbe\xef", TemplateFormat.external("b", bits=32, symbol_bits=2))
    assert fuse(narrow, wide).bits.tobytes().hex() == "4000000000000001deadbeef"
    for parts in ([narrow], [narrow, wide[:0]], [narrow, wide.format]):
        with pytest.raises(InvalidInputError):
            fuse(*parts)


def test_importing_loads_neither_numba_nor_cryptography():
    check = "import sys, veildex.protection; assert not {'numba', 'cryptography'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(
    "dimension, bits", [(512, 2048), (512, 1100), (128, 2048), (1024, 512), (64, 16_384)]
)
def test_a_lone_row_gets_the_bits_of_a_batch_and_nearly_its_hints(dimension, bits, centred):
    """After the first few, its projections are estimated, and only the doubtful ones computed."""
    random = np.random.default_rng(bits)
    center = 0.8 * random.standard_normal(dimension) / dimension**0.5 if centred else None
    protector = Protector(KEY, dimension=dimension, bits=bits, center=center)
    sparse = np.eye(dimension)[:50] + (random.random((50, dimension)) < 0.01)
    scales = 10.0 ** random.integers(-30, 30, (400, 1))
    rows = np.concatenate((scales * random.standard_normal((400, dimension)), sparse))
    bands_apart = []
    for same in (rows, rows.astype(np.float32), np.asfortranarray(100 * rows[400:]).astype(np.int8)):
        together, alone = protector.probe(same), Templates.concatenate([protector.probe(row) for row in same])
        assert np.array_equal(alone.bits, together.bits)
        assert np.array_equal(np.sort(alone.hints), np.sort(together.hints))
        bands_apart.append(np.abs(alone.hints.astype(int) - together.hints))
    assert bands_apart[0].max() == 1 and np.concatenate(bands_apart).mean() < 0.005
    lone = protector.protect(rows[0])
    assert lone.hints is None and np.array_equal(lone.bits, protector.protect(rows).bits[:1])
    for value, fault in ((np.nan, "NaN"), (np.inf, "infinite"), (1, "constant")):
        with pytest.raises(EmbeddingError, match=fault):
            protector.probe([1] * (dimension - 1) + [value])
    # A wrong estimate would be just as exact, since the bound is measured, but every bit would be in doubt.
    assert protector._lone_rows.error_max < 0.1 * 4000**2 / dimension**0.5
