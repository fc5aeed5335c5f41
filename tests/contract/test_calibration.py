"""Calibrated thresholds, against the binomial distribution that random templates follow."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import beta, binom

import veildex
from operations.tools import eventually, metric
from support import external, ids, near, random_templates, unpack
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


@pytest.mark.parametrize("fpir", [0.001, 0.002], ids=["extrapolated", "counted"])
def test_a_threshold_that_a_look_alike_decides_is_not_applied(gallery, templates, random, fpir):
    gallery.enrol(ids(500), templates[:500])
    strangers = veildex.Templates.concatenate([templates[1000:], near(random, templates[42], 40)])
    with pytest.raises(veildex.CalibrationError, match=r"row 2000 is 40 from 's42'"):
        gallery.calibrate(strangers, fpir=fpir)
    assert (gallery.info().threshold, gallery.info().fpir) == (60, None)
    forced = gallery.calibrate(strangers, fpir=fpir, force=True)
    assert (forced.threshold, forced.look_alikes) == (39, [(2000, "s42", 40)])


def test_a_look_alike_who_decides_nothing_is_only_listed(gallery, templates, random):
    gallery.enrol(ids(500), templates[:500])
    strangers = veildex.Templates.concatenate([templates[1000:], near(random, templates[42], 40)])
    found = gallery.calibrate(strangers, fpir=0.05)
    assert found.look_alikes == [(2000, "s42", 40)] and found.threshold > 90


def test_a_threshold_that_duplicates_decide_is_not_applied(gallery, templates, random):
    gallery.enrol(ids(3000), templates)
    gallery.enrol(ids(170, "again"), near(random, templates[:170], 45))
    for fpir in (0.01, 0.05):
        with pytest.raises(veildex.CalibrationError, match=r"170 suspected duplicates.*'again0' and 's0'"):
            gallery.calibrate(fpir=fpir)
    assert gallery.info().threshold == 60


def test_a_dry_run_reports_the_old_threshold_and_the_mates_that_would_be_lost(gallery, templates, random):
    gallery.enrol(ids(200), templates[:200])
    captures = veildex.Templates.concatenate([near(random, templates[row], 50 + row) for row in range(70)])
    found = gallery.calibrate(
        templates[1000:], fpir=0.01, mates=veildex.Rows(ids(70), captures), dry_run=True
    )
    assert (found.previous_threshold, found.mates) == (60, (70, 59, 119 - found.threshold))
    assert (gallery.info().threshold, gallery.info().fpir) == (60, None)
    gallery.enrol(ids(70), captures)
    found = gallery.calibrate(templates[1000:], fpir=0.01)
    assert found.mates == (140, 118, 2 * (119 - found.threshold))


def test_calibration_is_due_from_twofold_growth(gallery, templates, random):
    grow(gallery, random, 200)
    gallery.calibrate(templates, fpir=0.01)
    grow(gallery, random, 199)
    assert not gallery.info().calibration_due
    grow(gallery, random, 1)
    assert "from 200 to 400 templates" in gallery.info().calibration_due
    gallery.calibrate(templates, fpir=0.01)
    assert not gallery.info().calibration_due


def test_a_metric_says_that_calibration_is_due(grpc_client, shared_server, templates, random):
    gallery = grpc_client.create_gallery("staff", external())
    grow(gallery, random, 200)
    gallery.calibrate(templates, fpir=0.01)
    assert metric(shared_server, "veildex_gallery_calibration_due", gallery="staff") == 0
    grow(gallery, random, 200)
    assert metric(shared_server, "veildex_gallery_calibration_due", gallery="staff") == 1


def test_kept_strangers_measure_again_in_the_background(gallery, templates, random):
    grow(gallery, random, 200)
    gallery.calibrate(templates, fpir=0.01, keep_strangers=True)
    grow(gallery, random, 20_000)
    eventually(lambda: not gallery.info().calibration_due)
    info, fresh = gallery.info(), gallery.calibrate(templates, fpir=0.01, dry_run=True)
    assert (info.threshold, info.fpir, info.kept_strangers) == (fresh.threshold, 0.01, 3000)


def test_kept_strangers_who_are_enrolled_later_lock_nobody_out(client, gallery, templates, random):
    grow(gallery, random, 200)
    gallery.calibrate(templates, fpir=0.01, keep_strangers=True)
    gallery.enrol(ids(300, "joiner"), near(random, templates[:300], 20))
    client.compact()
    assert gallery.info().threshold > 85 and gallery.info().calibration_due


@pytest.mark.parametrize("threshold", [None, 90])
def test_after_a_renewal_the_rate_is_no_longer_claimed(client, random, threshold):
    old, new = (replace(external(), key_id=key) for key in "ab")
    gallery = client.create_gallery("g", old)
    gallery.enrol(ids(200), random_templates(random, 200, old))
    calibrated = gallery.calibrate(random_templates(random, 1000, old), fpir=0.01).threshold
    gallery.begin_renewal(new, threshold=threshold)
    gallery.renew(ids(200), random_templates(random, 200, new))
    assert gallery.info().fpir is None
    gallery.finish_renewal()
    info = gallery.info()
    assert (info.fpir, info.threshold) == (
        None,
        threshold or calibrated,
    ) and "renewal" in info.calibration_due
    gallery.calibrate(random_templates(random, 1000, new), fpir=0.01)
    assert (gallery.info().fpir, gallery.info().calibration_due) == (0.01, "")


def test_a_calibration_that_lacks_something_says_what(gallery, templates):
    with pytest.raises(veildex.CalibrationError, match="is empty"):
        gallery.calibrate(templates[1000:], fpir=0.01)
    gallery.enrol(ids(20), templates[:20])
    with pytest.raises(veildex.CalibrationError, match=r"subjects to be counted.*received 20"):
        gallery.calibrate(fpir=0.01)
    with pytest.raises(veildex.InvalidInputError, match="needs strangers"):
        gallery.calibrate(fpir=0.01, keep_strangers=True)
    with pytest.raises(veildex.SubjectNotFoundError, match="'nobody'"):
        gallery.calibrate(templates[1000:], fpir=0.01, mates=veildex.Rows(["s0", "nobody"], templates[:2]))
    assert (gallery.info().threshold, gallery.info().fpir) == (60, None)


def test_suspended_subjects_count_since_they_may_be_resumed(gallery, templates, random):
    gallery.enrol(ids(500), templates[:500])
    gallery.suspend("s42")
    strangers = veildex.Templates.concatenate([templates[1000:], near(random, templates[42], 40)])
    assert gallery.calibrate(strangers, fpir=0.05).look_alikes == [(2000, "s42", 40)]
