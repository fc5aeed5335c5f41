"""Exact search equals brute force, and bins equal a plain reading of the paper, however rows are stored."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import veildex
from support import brute_force, external, listed, near, pack, random_templates, unpack
from veildex_server.index import searcher
from veildex_server.storage import tails


class Mirror:
    """A gallery, and its live rows as plain arrays."""

    def __init__(self, client, format, **settings):
        self.gallery, self.format = client.create_gallery("g", format, **settings), format
        self.subjects, self.enrolments = [], []
        self.symbols = np.empty((0, format.symbols), np.uint8)

    def enrol(self, subjects, templates):
        ids = self.gallery.enrol(subjects, templates)
        stored = set(zip(self.subjects, map(bytes, self.symbols), strict=True))
        rows = dict(
            zip(zip(subjects, map(bytes, unpack(templates)), strict=True), range(len(ids)), strict=True)
        )
        new = [row for key, row in rows.items() if key not in stored]  # The same bits are kept once.
        self.subjects += [subjects[row] for row in new]
        self.enrolments += [ids[row] for row in new]
        self.symbols = np.concatenate([self.symbols, unpack(templates)[new]])

    def delete(self, subjects):
        self.gallery.delete(*subjects)
        kept = [row for row, subject in enumerate(self.subjects) if subject not in subjects]
        self.subjects, self.enrolments = (
            [column[row] for row in kept] for column in (self.subjects, self.enrolments)
        )
        self.symbols = self.symbols[kept]

    def expected(self, probe, k, threshold=None, rows=None):
        rows = range(len(self.subjects)) if rows is None else rows
        subjects, enrolments = ([column[row] for row in rows] for column in (self.subjects, self.enrolments))
        return brute_force(subjects, enrolments, self.symbols[rows], unpack(probe)[0], k, threshold)


def fill(mirror, random, sizes):
    """Blocks and a tail, with subjects that span them, twins, and deletions. Returns probes."""
    format, everyone, first = mirror.format, sum(sizes) // 2, None
    for size in sizes:
        templates = random_templates(random, size, format)
        first = first or templates
        twins = min(size // 4, 8)
        templates.bits[:twins] = first.bits[:twins]
        names = [f"{number}é"[::-1] for number in random.integers(everyone, size=size)]
        mirror.enrol(names, templates)
    mirror.delete(set(random.choice(mirror.subjects, len(mirror.subjects) // 10).tolist()))
    stored = pack(mirror.symbols[[0, 1, -1, len(mirror.symbols) // 2]], format)
    extremes = pack([[0] * format.symbols, [(1 << format.symbol_bits) - 1] * format.symbols], format)
    probes = [
        first[:3],
        near(random, stored, format.symbols // 4),
        random_templates(random, 3, format),
        extremes,
    ]
    return veildex.Templates.concatenate(probes)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(tails, "_ROWS_MAX", 60)
    monkeypatch.setattr(searcher, "_HELPER_NS_MIN", 1)  # Even these galleries then use every thread.


@pytest.mark.parametrize(
    ("bits", "symbol_bits", "threads"),
    [
        *[
            (bits, 1, threads)
            for bits, threads in [(32, 1), (33, 2), (100, 3), (512, 1), (512, 4), (2048, 2)]
        ],
        (16384, 1, 2),
        *[(37 * width, width, 2) for width in range(2, 9)],
        (2048, 4, 1),
        (3072, 6, 3),
    ],
)
def test_exact_equals_brute_force(tmp_path, random, small_blocks, bits, symbol_bits, threads):
    with veildex.open(tmp_path, threads) as client:
        mirror = Mirror(client, external(bits, symbol_bits))
        probes = fill(mirror, random, [513, 1100, 64, 20] if bits < 9000 else [513, 64, 20])
        symbols, gallery = mirror.format.symbols, mirror.gallery
        for k in (1, 10, 1000):
            expected = [mirror.expected(probe, k) for probe in probes]
            assert [listed(result) for result in gallery.search_many(probes, k=k)] == expected
            assert [listed(gallery.search(probe, k=k)) for probe in probes] == expected
        edge = mirror.expected(probes[-3], 5)[-1][2]
        for threshold in (0, symbols // 4 - 1, symbols // 4, edge - 1, edge, symbols):
            batch = gallery.identify_many(probes, k=7, threshold=threshold)
            for probe, batched in zip(probes, batch, strict=True):
                expected = mirror.expected(probe, 8, threshold)
                for result in (batched, gallery.identify(probe, k=7, threshold=threshold)):
                    assert listed(result) == expected[:7]
                    assert (result.ambiguous, result.truncated) == (len(expected) > 1, len(expected) > 7)
                    assert (result.compared, result.penetration) == (len(mirror.subjects), 1)
        assert client.check() == []


@pytest.mark.parametrize("size", [511, 512, 65535, 65536, 65537, 131073])
def test_every_edge_of_a_block_is_searched(tmp_path, random, small_blocks, size):
    with veildex.open(tmp_path, 2) as client:
        templates = veildex.Templates(random.integers(256, size=(size, 8), dtype=np.uint8), external(64))
        gallery = client.create_gallery("g", templates.format, pattern_bits=1, threshold=1)
        gallery.enrol([str(row) for row in range(size)], templates)
        # A block keeps the order of its rows within each bin, here "mostly zeros" and "mostly ones".
        stored = np.argsort(unpack(templates).sum(axis=1) > 32, kind="stable")
        edges = (np.arange(0, size, 512)[:, None] + [-1, 0]).ravel().tolist()
        rows = stored[[*edges, size - 1]]
        results = gallery.identify_many(near(random, templates[rows], 1))
        assert [result.match and result.match.subject for result in results] == [str(row) for row in rows]


@pytest.mark.parametrize("density", [0.03, 0.97])
def test_exact_does_not_rely_on_balanced_bits(tmp_path, random, small_blocks, density):
    with veildex.open(tmp_path) as client:
        mirror = Mirror(client, external(200))
        mirror.enrol(
            [str(row) for row in range(2000)], pack(random.random((2000, 200)) < density, mirror.format)
        )
        for probe in pack(random.random((12, 200)) < np.linspace(0, 1, 12)[:, None], mirror.format):
            expected = mirror.expected(probe, 20)
            assert listed(mirror.gallery.search(probe, k=20)) == expected
            assert listed(mirror.gallery.identify(probe, k=20, threshold=expected[-1][2])) == expected


def test_any_number_of_threads_may_search(tmp_path, random, small_blocks):
    with veildex.open(tmp_path, 3) as client:
        mirror = Mirror(client, external(256))
        probes = list(fill(mirror, random, [3000, 700, 20]))
        with ThreadPoolExecutor(200) as pool:
            results = list(pool.map(mirror.gallery.search, probes * 40))
        assert [listed(result) for result in results] == [mirror.expected(probe, 10) for probe in probes] * 40


def patterns_by_count(bits, width):
    text = "".join(map(str, bits))
    counts = Counter(int(text[at : at + width], 2) for at in range(len(text) - width + 1))
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))


@pytest.mark.parametrize(
    ("bits", "symbol_bits", "pattern_bits"),
    [
        (33, 1, 1),
        (33, 1, 2),
        (100, 1, 3),
        (512, 1, 4),
        (100, 1, 5),
        (120, 6, 7),
        (2048, 4, 11),
        (2048, 1, 16),
        (16384, 1, 4),
    ],
)
def test_bins_equal_the_papers_method(tmp_path, random, small_blocks, bits, symbol_bits, pattern_bits):
    with veildex.open(tmp_path, 2) as client:
        mirror = Mirror(client, external(bits, symbol_bits), pattern_bits=pattern_bits)
        probes = fill(
            mirror, random, [1500, 100, 20] if bits < 1000 else [300, 20] if bits < 9000 else [70, 20]
        )
        as_bits = np.unpackbits(pack(mirror.symbols, mirror.format).bits, axis=1, count=bits).tolist()
        bins = np.array([patterns_by_count(row, pattern_bits)[0][0] for row in as_bits])
        threshold = mirror.format.symbols // 4
        for probe in probes:
            counted = patterns_by_count(np.unpackbits(probe.bits, count=bits).tolist(), pattern_bits)
            order = [pattern for pattern, count in counted if count >= 2]
            for max_bins in (1, 3, None):
                rows = np.flatnonzero(np.isin(bins, order[:max_bins]))
                result = mirror.gallery.search(probe, strategy="bins", max_bins=max_bins)
                assert (listed(result), result.compared) == (mirror.expected(probe, 10, rows=rows), len(rows))
                assert (result.strategy, result.penetration) == ("bins", len(rows) / len(bins))

                matching = set(bins[(mirror.symbols != unpack(probe)).sum(axis=1) <= threshold].tolist())
                stop = next((at + 1 for at, pattern in enumerate(order) if pattern in matching), None)
                rows = np.flatnonzero(np.isin(bins, order[:stop][:max_bins]))
                result = mirror.gallery.identify(
                    probe, threshold=threshold, strategy="bins", max_bins=max_bins
                )
                assert (listed(result), result.compared) == (
                    mirror.expected(probe, 10, threshold, rows),
                    len(rows),
                )
