"""Renew a gallery's key with no embeddings: estimate each from its template, and protect it again.

The estimates stay in memory, a batch at a time. The mathematics is in `protection.inversion`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from veildex.blocking.gallery import Gallery
from veildex.errors import EnrolmentNotFoundError, InvalidInputError, RenewalError, UnsafeChangeError
from veildex.protection import center as centers
from veildex.protection.arithmetic import chunks
from veildex.protection.biohash import BioHash
from veildex.protection.inversion import Bits, Inverter
from veildex.protection.key import Key
from veildex.protection.protector import Protector
from veildex.results import GalleryInfo, Rows
from veildex.templates import TemplateFormat, Templates

SIMILARITY_MIN = 0.95  # With 4 bits for each dimension, as by default, any model reaches 0.958.
_PAGE_SUBJECTS = 2000  # in one commit, and enough to show which dimensions a model uses
_BATCH_VALUES = 1 << 21
_PAGE_ATTEMPTS_MAX = 10


@dataclass(frozen=True)
class RenewalForecast:
    """What a renewal from templates is about to do."""

    subjects: int  # who are still to be renewed
    similarity: float  # the cosine to expect between an estimate and what its template was made from
    loss: str  # the same in words, and what it does to matches
    earlier_renewals: int  # from templates, whose losses add to this one's


class _Page(NamedTuple):
    """Every old template of some subjects. Each field has an item for each template."""

    subjects: list[str]
    enrolments: list[int]
    bits: Bits


def renew_from_templates(
    gallery: Gallery,
    old_key: Key,
    new_key: Key,
    *,
    bits: int | None = None,
    threshold: int | None = None,
    force: bool = False,
    confirm: Callable[[RenewalForecast], object] | None = None,
    progress: Callable[[int], object] | None = None,
) -> int:
    """Move a `biohash` gallery to a new key, from beginning to finish. Returns how many subjects it renewed.

    After an interruption, call it again. It also completes a renewal to `new_key` that began with embeddings.

    Args:
        gallery: It serves throughout, to clients that have both keys.
        old_key: The key that its templates were made with.
        new_key: The key to move to.
        bits: Another width, which needs a `threshold`. A wider template regains nothing that was lost.
        threshold: In place of the present one. Estimates are a little further from mates and strangers
            alike, so the present one stays safe, and `calibrate` finds how far it can be loosened.
        force: Go on although the templates are too narrow for good estimates, which otherwise raises
            `UnsafeChangeError`.
        confirm: Called before anything changes. It stops the renewal by raising an exception.
        progress: Called with the number of subjects in each commit.
    """
    info = gallery.info()
    resuming = len(info.formats) > 1
    old, new = protectors(info, old_key, new_key, bits)
    _check_threshold(info, new.format, threshold)
    inverter = _inverter(gallery, old, resuming)
    similarity = inverter.similarity if inverter else 1.0
    loss = _loss(similarity, old.format, info.thresholds[0])
    if similarity < SIMILARITY_MIN and not force:
        raise UnsafeChangeError(
            f"templates of {old.format.bits:,} bits are too narrow to renew gallery {gallery.name!r} from, "
            f"which takes a cosine of {SIMILARITY_MIN}. {loss} Renew from embeddings, or accept that loss "
            "with force=True (--force)"
        )
    if confirm:
        subjects = info.pending_renewal if resuming else info.subjects
        confirm(RenewalForecast(subjects, similarity, loss, info.renewals_from_templates))
    if not resuming:
        gallery.begin_renewal(new.format, threshold=threshold)
    renewed = _renew_pending(gallery, inverter, old, new, progress) if inverter else 0
    gallery.finish_renewal()
    return renewed


def require_invertible(format: TemplateFormat) -> None:
    """Refuse a format whose templates no key turns back into embeddings."""
    if format.scheme != BioHash.name:
        problem = f"takes the scheme {BioHash.name!r}, but the gallery has {format.scheme!r}"
    elif format.per_subject:
        problem = "would take every subject's own secret, as the gallery is per-subject"
    elif format.bits < format.dimension:
        similarity = math.sqrt(2 / math.pi * format.bits / format.dimension)  # for one orthonormal frame
        problem = (
            f"takes at least a bit for each of the {format.dimension:,} dimensions, but the gallery has "
            f"{format.bits:,}; estimates would keep a cosine of only {similarity:.2f} with the embeddings"
        )
    else:
        return
    raise RenewalError(f"renewal from templates {problem}; renew from embeddings")


def protectors(
    info: GalleryInfo, old_key: Key, new_key: Key, bits: int | None
) -> tuple[Protector, Protector]:
    """For a gallery's old format, and for the new one, which has the same model and centre."""
    old_format, newest = info.formats[0], info.formats[-1]
    require_invertible(old_format)
    if not isinstance(new_key, Key):
        raise InvalidInputError(f"expected the new key as a Key, received {type(new_key).__name__}")
    if new_key.id == old_format.key_id:
        raise RenewalError(
            "the gallery has this key already, so a renewal to it is done; another needs a new key"
        )
    old = Protector.for_format(old_key, old_format)
    new = Protector(
        new_key,
        dimension=old_format.dimension,
        bits=newest.bits if bits is None else bits,
        model=old_format.model,
        center=old.center,
    )
    if len(info.formats) > 1 and new.format != newest:
        raise RenewalError(
            f"gallery {info.name!r} is already in renewal, to another format "
            f"({newest.differences(new.format)}); go on as that renewal began, or cancel it"
        )
    return old, new


def _check_threshold(info: GalleryInfo, new: TemplateFormat, threshold: int | None) -> None:
    if len(info.formats) > 1:
        if threshold not in (None, info.threshold):
            raise RenewalError(
                f"the running renewal has the threshold {info.threshold}, received {threshold}"
            )
    elif threshold is None and info.threshold is not None and new.bits != info.formats[0].bits:
        raise RenewalError("the width changes, so the renewal needs a threshold of its own")


def _inverter(gallery: Gallery, old: Protector, resuming: bool) -> Inverter | None:
    """Fitted to the first subjects who are to be renewed. None if there is nobody."""
    list_subjects = gallery.pending_renewal if resuming else gallery.subjects
    page = _fetch(gallery, list_subjects(limit=_PAGE_SUBJECTS), old.format)
    row_by_subject = {subject: row for row, subject in enumerate(page.subjects)}
    if not row_by_subject:
        return None
    assert isinstance(old.scheme, BioHash)
    return Inverter(old.scheme.unit_directions(), page.bits[list(row_by_subject.values())])


def _loss(similarity: float, format: TemplateFormat, threshold: int | None) -> str:
    loss = f"Estimates would keep a cosine of {similarity:.3f} with what the templates were made from"
    if not threshold or 2 * threshold >= format.bits:
        return f"{loss}."
    # A mate's cosine shrinks by the same factor, and a distance is an angle.
    cosine_needed = min(math.cos(math.pi * threshold / format.bits) / similarity, 1)
    reach = round(format.bits * math.acos(cosine_needed) / math.pi)
    if reach == threshold:
        return f"{loss}."
    return (
        f"{loss}, so mates at distances from about {reach} to the threshold of {threshold} would be missed."
    )


def _renew_pending(
    gallery: Gallery,
    inverter: Inverter,
    old: Protector,
    new: Protector,
    progress: Callable[[int], object] | None,
) -> int:
    renewed, after, attempts = 0, "", 0
    # A merge or a move can give old templates to somebody who has been passed, so the end wraps round.
    while subjects := _next_subjects(gallery, after) or _next_subjects(gallery, ""):
        page = _fetch(gallery, subjects, old.format)
        attempts += 1
        try:
            if page.subjects:
                templates = _protected_again(page.bits, inverter, new)
                gallery.renew(page.subjects, templates, from_enrolments=page.enrolments)
        except EnrolmentNotFoundError:  # Somebody changed one of these subjects meanwhile.
            if attempts == _PAGE_ATTEMPTS_MAX:
                raise RenewalError(
                    f"subjects of gallery {gallery.name!r} keep changing while they are renewed; "
                    "run the renewal again, and it goes on from here"
                ) from None
            continue
        count = len(set(page.subjects))
        renewed, after, attempts = renewed + count, subjects[-1], 0
        if progress:
            progress(count)
    return renewed


def _next_subjects(gallery: Gallery, after: str) -> list[str]:
    """The last page takes up to twice as many, so that no interruption leaves too few for a sample."""
    subjects = gallery.pending_renewal(after=after, limit=2 * _PAGE_SUBJECTS)
    return subjects if len(subjects) < 2 * _PAGE_SUBJECTS else subjects[:_PAGE_SUBJECTS]


def _fetch(gallery: Gallery, subjects: Sequence[str], format: TemplateFormat) -> _Page:
    batches: list[Rows] = []
    if subjects and gallery.export_rows(batches.append, subjects=subjects) != format:
        raise RenewalError(f"somebody else has renewed gallery {gallery.name!r} meanwhile")
    no_rows = np.empty((0, format.row_bytes), np.uint8)
    return _Page(
        subjects=[subject for rows in batches for subject in rows.subjects],
        enrolments=[enrolment for rows in batches for enrolment in rows.enrolments or ()],
        bits=np.concatenate([no_rows, *(rows.templates.bits for rows in batches)]),
    )


def _protected_again(bits: Bits, inverter: Inverter, new: Protector) -> Templates:
    parts = []
    for chunk in chunks(len(bits), new.format.dimension, _BATCH_VALUES):
        estimates = inverter.estimate(bits[chunk])
        if new.center is not None:  # The templates are of centred embeddings, and `protect` centres again.
            estimates = centers.restore(estimates, new.center)
        parts.append(new.protect(estimates))
    return Templates.concatenate(parts)
