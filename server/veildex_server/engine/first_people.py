"""Check a fixed threshold against the first people enrolled under it, since an empty gallery shows nothing.

It catches a face model's threshold given in the wrong unit, and embeddings that needed centring.
"""

import math

import numpy as np

from veildex.errors import UnsafeChangeError
from veildex.templates import TemplateFormat
from veildex_server.engine import sampling
from veildex_server.engine.galleries import changes_only_the_key
from veildex_server.storage.rows import StoredRows
from veildex_server.storage.state import Gallery

PEOPLE_MIN = 10
_SAMPLE_ROWS = 512
_OFFSET_COSINE_MIN = 0.5  # between different people. Above it, the false-positive rate depends on the key.
_CHANCE_MATCHES_MIN = 0.05  # for each probe. Below it, those who match are duplicates and not strangers.
FORCE = "If it is meant, give force=True or --force"


def require_no_offset(
    gallery: Gallery, format: TemplateFormat, strangers: sampling.StrangerDistances
) -> None:
    """Bits are spent on what all faces share, so a threshold from the model's own admits too many."""
    if format.scheme == "biohash":
        cosine = math.cos(math.pi * strangers.median / format.symbols)
    elif format.scheme == "iom-grp":  # Roughly: its symbols differ as often as log2(q) independent bits.
        agreeing = (1 - strangers.median / format.symbols) ** (1 / math.log2(format.parameters.get("q", 2)))
        cosine = math.cos(math.pi * (1 - agreeing))
    else:
        return
    if cosine > _OFFSET_COSINE_MIN and not format.center:
        raise UnsafeChangeError(
            f"different subjects of gallery {gallery.name!r} have a cosine similarity of about {cosine:.2f}, "
            "so their embeddings share an offset, and a fixed threshold would admit too many strangers; "
            "nothing was changed. Centre them: make the gallery with Protector.fit(key, embeddings), or with "
            f"`veildex enrol --create` from {PEOPLE_MIN} people or more. Or calibrate the threshold. {FORCE}"
        )


def admits_strangers(strangers: sampling.StrangerDistances, threshold: int, templates: int) -> bool:
    """Whether the threshold reaches into the mass of strangers' distances, in a gallery of this size."""
    deviations = (strangers.median - threshold) / strangers.deviation
    return templates * math.erfc(deviations / math.sqrt(2)) / 2 > _CHANCE_MATCHES_MIN


def too_loose(gallery: Gallery, threshold: int, matching: int, sampled: int) -> UnsafeChangeError:
    return UnsafeChangeError(
        f"at the threshold {threshold}, {matching:,} of {sampled:,} sampled subjects of gallery "
        f"{gallery.name!r} match another subject, so most strangers would match too; nothing was changed. "
        f"Check whether the model's threshold is a cosine similarity, a cosine distance or a Euclidean "
        f"distance, or calibrate. {FORCE}"
    )


def check(gallery: Gallery, rows: StoredRows) -> None:
    """Before new rows join the newest collection. It looks only when they bring it to enough people."""
    newest = gallery.collections[-1]
    format, threshold = newest.format, newest.threshold
    held = newest.live_count if gallery.in_renewal else gallery.subjects
    if held >= PEOPLE_MIN or threshold is None or not format.dimension or format.per_subject:
        return
    if held + rows.subjects.entries < PEOPLE_MIN or (newest.calibration and newest.calibration.capacities):
        return
    old = gallery.collections[0]
    if gallery.in_renewal and old.threshold == threshold and changes_only_the_key(old.format, format):
        return  # The threshold is not new.
    new = rows.take(sampling.some_of(len(rows), _SAMPLE_ROWS)).detached()
    people = sampling.one_each([*sampling.some_rows(newest, _SAMPLE_ROWS), new])
    if len(people.words) < PEOPLE_MIN:
        return
    strangers = sampling.StrangerDistances.among(people, format.symbol_bits)
    if admits_strangers(strangers, threshold, len(people.words)):
        within = sampling.distance_matrix(people.words, people.words, format.symbol_bits) <= threshold
        matching = int(np.count_nonzero(within.sum(axis=1) > 1))
        if 2 * matching > len(people.words):
            raise too_loose(gallery, threshold, matching, len(people.words))
    require_no_offset(gallery, format, strangers)
