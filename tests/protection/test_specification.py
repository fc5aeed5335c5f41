"""The product, the golden vectors and the plain reading of docs/protection.md agree bit for bit."""

import hashlib
import json
import struct
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from protection import plain_protection as plain
from veildex import hints
from veildex.protection import Key, Protector

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text(encoding="utf-8"))
MATERIAL = bytes.fromhex(GOLDEN["key"])
KEY = Key(MATERIAL)
each_case = pytest.mark.parametrize("case", GOLDEN["cases"], ids=lambda case: case["name"])


def protector_for(case):
    return Protector(
        None if case["scheme"] == "sign" else KEY,
        dimension=len(case["embedding"]),
        scheme=case["scheme"],
        center=case.get("center"),
        per_subject="secret" in case,
        **case["parameters"],
    )


@each_case
def test_the_product_gives_the_golden_template(case):
    protector = protector_for(case)
    for make in (protector.protect, protector.probe):
        assert make(case["embedding"], secret=case.get("secret")).bits.tobytes().hex() == case["template"]


@each_case
def test_the_specification_gives_the_golden_template(case):
    arguments = [case.get(name) for name in ("embedding", "scheme", "parameters", "center", "secret")]
    assert plain.template(MATERIAL, *arguments).hex() == case["template"]


def test_key_ids_and_derived_keys_are_pinned():
    assert KEY.id == GOLDEN["key_id"] == plain.stream(MATERIAL, 8, "id").hex()
    assert GOLDEN["derived_for_staff"] == plain.stream(MATERIAL, 32, "derive", "staff").hex()
    assert KEY.derive("staff") == Key(bytes.fromhex(GOLDEN["derived_for_staff"]))


def test_the_centre_travels_as_specified():
    case = next(case for case in GOLDEN["cases"] if "center" in case)
    format = protector_for(case).format
    clear = struct.pack(f"<{format.dimension}f", *case["center"])
    assert format.center == AESSIV(plain.stream(MATERIAL, 64, "center")).encrypt(clear, None)
    assert format.parameters["center_check"] == int(hashlib.sha256(clear).hexdigest()[:8], 16) >> 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_batches_agree_with_the_specification(dtype):
    rng = np.random.default_rng(1)
    rows, center = rng.standard_normal((6, 70)).astype(dtype), rng.standard_normal(70) / 20
    secrets, parameters = ["a", "b", "a", b"c", "b", "d"], {"m": 300, "p": 2, "k": 60}
    protector = Protector(KEY, dimension=70, scheme="iom-urp", center=center, per_subject=True, **parameters)
    for row, secret, made in zip(rows, secrets, protector.protect(rows, secret=secrets).bits, strict=True):
        assert made.tobytes() == plain.template(MATERIAL, row.tolist(), "iom-urp", parameters, center, secret)


def test_hints_rank_the_specified_margins():
    row = np.random.default_rng(2).standard_normal(64).tolist()
    unit = plain.normalise(row)
    largest = map(max, plain.grp_projections(plain.stream(MATERIAL, 32, "scheme", "iom-grp"), unit, 64, 4))
    key = plain.stream(MATERIAL, 32, "scheme", "biohash")
    frame = [plain.quantise(plain.rotate(axis, key, "frame", 0)) for axis in np.eye(64).tolist()]
    for options, margins in [
        ({"scheme": "iom-grp", "m": 64, "q": 4}, list(largest)),
        ({"bits": 64}, [abs(plain.dot(plain.quantise(unit), direction)) for direction in frame]),
    ]:
        probe = Protector(KEY, dimension=64, **options).probe(row)
        assert np.array_equal(probe.hints, hints.from_margins(np.array([margins], float)))


def test_no_normal_quantile_depends_on_a_math_library():
    quantiles = [4096 * NormalDist().inv_cdf((draw + 0.5) / 65536) for draw in range(65536)]
    assert min(abs(value % 1 - 0.5) for value in quantiles) > 1e-6
