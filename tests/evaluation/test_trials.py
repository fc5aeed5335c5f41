"""The evaluation's answers are a gallery's."""

import numpy as np
import pytest

import veildex
from support import external, random_templates, unpack
from veildex_tools.evaluation import trials

ENROLLED, PROBES = 150, 220


def assert_answers_equal_a_gallerys(client, references, probes):
    trial = trials.open_set(references, probes)
    gallery = client.create_gallery("trial", references.format, pattern_bits=4)
    gallery.enrol([f"{row:04}" for row in range(len(references))], references)

    def firsts(results):
        return [
            (each.candidates[0].distance, int(each.candidates[0].subject)) if each.candidates else None
            for each in results
        ]

    def listed(answers):
        pairs = zip(answers.distances.tolist(), answers.references.tolist(), strict=True)
        return [None if pair[0] == trials.NOBODY else pair for pair in pairs]

    assert listed(trial.exhaustive) == firsts(gallery.search_many(probes))
    assert len(trial.binned) == 16
    for max_bins, (answers, penetration) in enumerate(trial.binned, 1):
        results = gallery.search_many(probes, strategy="bins", max_bins=max_bins)
        assert listed(answers) == firsts(results)
        assert penetration == pytest.approx(np.mean([each.penetration for each in results]))
    return trial


@pytest.mark.parametrize("scheme", ["sign", "biohash", "iom-grp", "iom-urp"])
def test_open_set_equals_searching_a_gallery(embedded_client, random, scheme):
    people = random.normal(size=(PROBES, 64))
    protector = veildex.Protector(
        None if scheme == "sign" else veildex.Key(bytes(32)), dimension=64, scheme=scheme
    )
    references = protector.protect(people[:ENROLLED])
    probes = protector.protect(people + 2 * random.normal(size=people.shape))
    assert_answers_equal_a_gallerys(embedded_client, references, probes)


def test_ties_empty_bins_and_ranks_on_short_templates(embedded_client, random, monkeypatch):
    monkeypatch.setattr(trials, "_CHUNK_DISTANCES", 7 * 20)
    references, probes = (random_templates(random, count, external(32)) for count in (20, 60))
    trial = assert_answers_equal_a_gallerys(embedded_client, references, probes)
    assert trials.NOBODY in trial.binned[0][0].distances
    apart = (unpack(probes)[:20, None] != unpack(references)).sum(axis=2)
    ranks = [np.argsort(row, kind="stable").tolist().index(mate) + 1 for mate, row in enumerate(apart)]
    assert trial.ranks.tolist() == ranks


def test_a_mate_as_a_stranger_finds_what_a_gallery_without_them_does(embedded_client, random, monkeypatch):
    monkeypatch.setattr(trials, "_CHUNK_DISTANCES", 7 * 20)
    references, probes = (random_templates(random, count, external(32)) for count in (20, 30))
    trial = trials.open_set(references, probes, mates_as_strangers=True)
    gallery = embedded_client.create_gallery("trial", references.format, pattern_bits=4)
    gallery.enrol(map(str, range(20)), references)

    def nearest_others(**options):
        searches = [*range(20, 30), *range(20)]
        results = [gallery.search(probes[row], k=2, **options).candidates for row in searches]
        return [
            min((each.distance for each in found if each.subject != str(row)), default=trials.NOBODY)
            for row, found in zip(searches, results, strict=True)
        ]

    assert trial.exhaustive.strangers.tolist() == nearest_others()
    assert trial.binned[1].answers.strangers.tolist() == nearest_others(strategy="bins", max_bins=2)
    apart, is_mate = (unpack(probes)[:, None] != unpack(references)).sum(axis=2), np.eye(30, 20, dtype=bool)
    assert trial.verification.mated_counts.tolist() == np.bincount(apart[is_mate], minlength=33).tolist()
    assert trial.verification.non_mated_counts.tolist() == np.bincount(apart[~is_mate], minlength=33).tolist()


def test_open_set_equals_searching_a_sealed_block(embedded_client, random, tmp_path):
    references, probes = (random_templates(random, count, external(128)) for count in (2100, 2200))
    assert_answers_equal_a_gallerys(embedded_client, references, probes)
    assert list((tmp_path / "data").glob("*.block"))
