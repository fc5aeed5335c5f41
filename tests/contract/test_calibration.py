"""Calibrated thresholds, against the binomial distribution that random templates follow."""

import numpy as np
import pytest
from scipy.stats import beta, binom

import veildex
from support import external, near, random_templates, unpack
from veildex_server.engine.calibration import upper_bound


def true_fpir(threshold, size):
    return 1 - binom.sf(threshold, 256, 0.5) ** size


def grow(gallery, random, count):
    first = gallery.info().templates
    bits = random.integers(256, size=(count, 32), dtype=np.uint8)
    gallery.enrol([f"s{first + row}" for row in range(count)], veildex.Templates(bits, external()))


@pytest.mark.parametrize(("events", "trials"), [(0, 299), (1, 100), (30, 4069), (5000, 1_000_000)])
def test_bound_is_clopper_pearson(events, trials):
    assert upper_bound(events, trials) == pytest.approx(beta.ppf(0.95, events + 1, trials - events), rel=1e-6)


def test_threshold_is_the_loosest_that_the_count_supports(gallery, templates):
    gallery.enrol([f"s{row}" for row in range(200)], templates[:200])
    found = gallery.calibrate(templates[1000:], fpir=0.05)
    stored = unpack(templates[:200])
    nearest = np.array([(stored != stranger).sum(axis=1).min() for stranger in unpack(templates[1000:])])
    bounds = [
        beta.ppf(0.95, (nearest <= t).sum() + 1, (nearest > t).sum())
        for t in (found.threshold, found.threshold + 1)
    ]
    assert bounds[0] == pytest.approx(found.fpir_bound) and bounds[0] <= 0.05 < bounds[1]
    assert (found.false_matches, found.extrapolated) == ((nearest <= found.threshold).sum(), False)
    assert (gallery.info().threshold, gallery.info().fpir, gallery.info().templates) == (
        found.threshold,
        0.05,
        200,
    )


def test_threshold_tightens_with_growth_but_not_for_verify(gallery, templates, random):
    gallery.enrol([f"s{row}" for row in range(200)], templates[:200])
    calibrated = gallery.calibrate(templates[1000:], fpir=0.01).threshold
    probe = near(random, templates[0], calibrated)
    assert gallery.identify(probe)
    for more in (1800, 18_000, 180_000):
        grow(gallery, random, more)
        info = gallery.info()
        assert 1e-5 < true_fpir(info.threshold, info.templates) <= 0.01
    assert not gallery.identify(probe) and gallery.verify("s0", probe)
    gallery.configure(threshold=calibrated, force=True)  # At this size it admits every stranger.
    assert gallery.identify(probe) and gallery.info().fpir is None


def test_small_sample_is_extrapolated_and_a_smaller_one_refused(gallery, templates, random):
    grow(gallery, random, 500)
    found = gallery.calibrate(templates[:400], fpir=0.001)
    assert found.extrapolated and 1e-7 < true_fpir(found.threshold, 500) <= found.fpir_bound <= 0.001
    with pytest.raises(veildex.CalibrationError, match="299 strangers to be counted, or 100"):
        gallery.calibrate(templates[:99], fpir=0.01)
    with pytest.raises(veildex.CalibrationError, match="extrapolated"):
        gallery.calibrate(templates, fpir=1e-7)
    assert gallery.info().threshold == found.threshold


def test_own_subjects_calibrate_and_show_duplicates(gallery, templates, random):
    gallery.enrol([f"s{row}" for row in range(3000)], templates)
    gallery.enrol([f"s{row}" for row in range(3000)], near(random, templates, 20))
    gallery.enrol("alias", near(random, templates[5], 30))
    found = gallery.calibrate(fpir=0.01)
    assert 1e-3 < true_fpir(found.threshold, 3001) <= 0.01
    assert found.duplicates[0] == ("alias", "s5", 30)


def test_enrolled_people_among_the_strangers_are_exposed(gallery, random):
    templates = random_templates(random, 400, external())
    gallery.enrol([f"s{row}" for row in range(50)], templates[:50])
    with pytest.raises(veildex.CalibrationError, match="somebody enrolled"):
        gallery.calibrate(templates, fpir=0.01)
