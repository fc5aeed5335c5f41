"""Each stated limit, just under and far over, in a process whose memory and processor time are capped."""

import itertools
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

import veildex
from support import ROOT, Server, external, random_templates
from veildex import LimitError
from veildex_server.storage.catalog import Catalog

CAPPED = (
    "import resource, runpy, sys; "
    "resource.setrlimit(resource.RLIMIT_DATA, (3 << 30,) * 2); "
    "resource.setrlimit(resource.RLIMIT_CPU, (90,) * 2); "
)


def same(template, count):
    return veildex.Templates(np.repeat(template.bits, count, axis=0), template.format)


def try_every_limit(db):
    key, random = veildex.Key(bytes(32)), np.random.default_rng(0)
    widest = veildex.Protector(key, dimension=16_384, bits=64).protect(random.standard_normal(16_384))
    gallery = db.create_gallery("g", widest.format, threshold=64)
    many = random_templates(random, 1_000_000, widest.format)
    gallery.enrol("x" * 256, many[:10_000], attributes={"": "x" * 1024})
    gallery.enrol([str(row) for row in range(2000)], many[:2000], force=True)  # Everybody matches.
    assert len(gallery.identify(widest, k=1000).candidates) == 1000
    for bits in (32, 16_384):
        template = random_templates(random, 1, external(bits))
        assert db.create_gallery(str(bits), template.format, threshold=0).enrol_if_new("s", template)

    for far_over in (
        lambda: external(10**9),
        lambda: veildex.Protector(key, dimension=10**9),
        lambda: veildex.Protector(key, dimension=512, bits=10**9),
        lambda: gallery.enrol("x" * 10**6, widest),
        lambda: gallery.enrol("x" * 10**8, widest),
        lambda: gallery.delete("x" * 10**8),
        lambda: gallery.enrol("s", many),
        lambda: gallery.enrol("s", widest, attributes={"": "x" * 10**6}),
        lambda: gallery.enrol("s", widest, groups={str(number) for number in range(10**5)}),
        lambda: gallery.search(widest, k=10**9),
        lambda: gallery.calibrate(same(widest, 10**7), fpir=0.01),
        lambda: gallery.enrol_batches(itertools.repeat(veildex.Rows(["s"] * 10**6, many))),
    ):
        with pytest.raises(LimitError):
            far_over()
    assert gallery.info().templates == 12_000


def test_limits_hold_embedded(embedded_client, tmp_path):
    # The fixture has compiled the kernels, so that does not count against the cap.
    code = CAPPED + "import veildex, test_limits; test_limits.try_every_limit(veildex.open(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", code, tmp_path / "capped"], check=True, cwd=ROOT / "tests")


def test_limits_hold_on_a_server(embedded_client, tmp_path):
    command = [sys.executable, "-c", CAPPED + "runpy.run_module('veildex', run_name='__main__')"]
    with Server(tmp_path / "capped", command=command) as server, server.connect() as db:
        try_every_limit(db)


def test_lmdb_does_not_fill_its_map(embedded_client, tmp_path, random):
    """By default it has a map of 10 MiB."""
    for name in map(str, range(200)):
        format = veildex.TemplateFormat(scheme="test", bits=32, model=name, center=bytes(100_000))
        template = random_templates(random, 1, format)
        gallery = embedded_client.create_gallery(name, format, threshold=0)
        gallery.enrol("s", template)
        assert gallery.identify(template).match.subject == "s"
    assert (tmp_path / "data" / "catalog.lmdb").stat().st_size > 10 << 20


def test_lmdb_does_not_run_out_of_readers(tmp_path):
    """By default it has 126. Searches use none, so these are scans, each of which holds one until it ends."""
    Catalog.create(tmp_path, {b"first": b"", b"second": b""})
    with closing(Catalog(tmp_path)) as catalog:
        scans = [catalog.scan(b"") for _ in range(200)]
        assert [next(scan)[0] for scan in scans] == [b"first"] * 200
        assert [[key for key, _ in scan] for scan in scans] == [[b"second"]] * 200


MANY_BLOCKS = """
import resource, sys, numpy as np, veildex
format = veildex.TemplateFormat.external("test", bits=512)
templates = veildex.Templates(np.random.default_rng(0).integers(256, size=(2048, 64), dtype=np.uint8), format)
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
resource.setrlimit(resource.RLIMIT_AS, (32 << 30, 32 << 30))
with veildex.open(sys.argv[1]) as db:
    for name in range(80):
        db.create_gallery(str(name), format).enrol(map(str, range(2048)), templates)
with veildex.open(sys.argv[1]) as db:
    db.gallery("0").delete("0")
    db.purge()
    assert db.check() == [] and db.gallery("79").search(templates[5]).candidates[0].subject == "5"
    hoard = []
    try:
        while True:
            hoard.append(open("/dev/null"))
    except OSError:
        pass
    try:
        db.gallery("0").enrol("late", templates[0])
    except veildex.StorageError as error:
        print(error)
    hoard.clear()
"""


def test_more_blocks_than_open_files_fit_a_small_address_space(tmp_path):
    done = subprocess.run([sys.executable, "-c", MANY_BLOCKS, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "limit of 64 open files" in done.stdout
