"""A gallery as a whole: its creation, its settings, and the renewal of its format."""

import secrets
from dataclasses import replace

import numpy as np

from veildex import limits, results
from veildex.errors import AlreadyExistsError, LimitError, RenewalError
from veildex.templates import TemplateFormat
from veildex_server.engine import editing
from veildex_server.engine.values import Effect, GalleryFigures
from veildex_server.storage.draft import Draft
from veildex_server.storage.state import Collection, Gallery, distinct_subjects

_GROWTH_UNTIL_DUE = 2


def checked_threshold(threshold: int | None, format: TemplateFormat) -> int | None:
    return None if threshold is None else limits.within("the threshold", threshold, 0, format.symbols)


def require_one_format(gallery: Gallery, action: str) -> Collection:
    if gallery.in_renewal:
        raise RenewalError(f"gallery {gallery.name!r} is in renewal; {action} must wait until that ends")
    return gallery.collections[0]


def require_renewal(gallery: Gallery) -> tuple[Collection, ...]:
    if not gallery.in_renewal:
        raise RenewalError(f"gallery {gallery.name!r} is not in renewal; call begin_renewal first")
    return gallery.collections


def calibration_due(gallery: Gallery) -> str:
    """Why the gallery should be calibrated again, if it should."""
    calibration = gallery.collections[0].calibration if len(gallery.collections) == 1 else None
    if calibration and calibration.inherited:
        return f"its rate of {calibration.fpir:g} was measured before a renewal, and may no longer hold"
    if calibration and gallery.templates >= _GROWTH_UNTIL_DUE * calibration.templates:
        return (
            f"it has grown from {calibration.templates:,} to {gallery.templates:,} templates since it was "
            "measured, and its threshold now rejects more mates than it need"
        )
    return ""


def describe(gallery: Gallery) -> results.GalleryInfo:
    newest = gallery.collections[-1] if gallery.collections else None
    calibration = newest.calibration if newest else None
    kept = gallery.collections[0].strangers if gallery.collections else None
    pending = distinct_subjects(gallery.collections[0].segments).entries if gallery.in_renewal else 0
    return results.GalleryInfo(
        name=gallery.name,
        subjects=gallery.subjects,
        templates=gallery.templates,
        threshold=gallery.thresholds[-1] if newest else None,
        formats=[collection.format for collection in gallery.collections],
        thresholds=gallery.thresholds,
        pending_renewal=pending,
        fpir=calibration.fpir if calibration and not calibration.inherited else None,
        pattern_bits=gallery.pattern_bits,
        tree=gallery.tree,
        disk_bytes=gallery.disk_bytes,
        damage=gallery.damage,
        templates_by_format=[collection.live_count for collection in gallery.collections],
        calibration_due=calibration_due(gallery),
        kept_strangers=len(kept.words) if kept else 0,
        renewals_from_templates=gallery.collections[0].renewals_from_templates if newest else 0,
        last_enrolment=max((segment.last_enrolment for _, segment in gallery.segments()), default=0),
    )


def figures(gallery: Gallery) -> GalleryFigures:
    return GalleryFigures(
        name=gallery.name,
        subjects=gallery.subjects,
        templates=gallery.templates,
        disk_bytes=gallery.disk_bytes,
        damaged=bool(gallery.damage),
        in_renewal=gallery.in_renewal,
        renewal_pending_templates=gallery.collections[0].live_count if gallery.in_renewal else 0,
        threshold=gallery.thresholds[-1] if gallery.collections else None,
        calibration_due=bool(calibration_due(gallery)),
    )


def create(
    draft: Draft, name: str, format: TemplateFormat, threshold: int | None, pattern_bits: int, tree: bool
) -> Effect:
    limits.within("pattern_bits", pattern_bits, 1, limits.PATTERN_BITS_MAX)
    if name in draft.state.galleries:
        raise AlreadyExistsError(f"gallery {name!r} exists already")
    if len(draft.state.galleries) >= limits.GALLERIES_MAX:
        raise LimitError(f"a data folder holds at most {limits.GALLERIES_MAX:,} galleries; drop one first")
    collection = Collection(format, checked_threshold(threshold, format))
    draft.put(Gallery(name, pattern_bits, tree, (collection,), id=secrets.token_hex(8)))
    return Effect(threshold=threshold)


def configure(draft: Draft, name: str, threshold: int | None, tree: bool | None) -> Effect:
    """A threshold takes the place of any calibration, and of the strangers that it kept."""
    gallery = draft.state.gallery(name)
    if threshold is not None:
        only = require_one_format(gallery, "a new threshold")
        checked = checked_threshold(threshold, only.format)
        fixed = replace(only, threshold=checked, calibration=None, strangers=None)
        gallery = gallery.with_collection(0, fixed)
        if only.strangers:
            draft.owe_erasure()
    draft.put(gallery if tree is None else replace(gallery, tree=tree))
    return Effect(threshold=threshold)


def drop(draft: Draft, name: str) -> Effect:
    draft.drop(draft.state.gallery(name, even_damaged=True).name)
    return Effect()


def changes_only_the_key(old: TemplateFormat, new: TemplateFormat) -> bool:
    return old.without_key() == new.without_key()


def begin_renewal(draft: Draft, name: str, format: TemplateFormat, threshold: int | None) -> Effect:
    gallery = draft.state.gallery(name)
    old = require_one_format(gallery, "a second renewal")
    if format == old.format:
        raise RenewalError(
            f"gallery {name!r} has this very format and key already; a renewal needs a new key"
        )
    if format.key_id and format.key_id == old.format.key_id:
        raise RenewalError(
            f"gallery {name!r} has this key already; a renewal needs a new one, such as key.derive(...)"
        )
    if format.key_id in old.retired_keys:
        raise RenewalError(
            f"gallery {name!r} was renewed away from this key, and its old templates would match again; "
            "a renewal needs a key that the gallery has never had"
        )
    # Which strangers match depends on the key, so the new format has the calibration but not its promise.
    calibration = old.calibration and old.calibration._replace(inherited=True)
    if threshold is not None:
        fixed = calibration and calibration._replace(capacities=())
        new = Collection(format, checked_threshold(threshold, format), fixed)
    elif old.threshold is None or changes_only_the_key(old.format, format):
        new = Collection(format, old.threshold, calibration)
    else:
        changes = old.format.without_key().differences(format.without_key())
        raise RenewalError(
            f"more than the key changes ({changes}), so the renewal needs a threshold of its own"
        )
    retired_keys = (*old.retired_keys, old.format.key_id) if old.format.key_id else old.retired_keys
    draft.put(replace(gallery, collections=(old, replace(new, retired_keys=retired_keys))))
    return Effect(threshold=new.threshold)


def finish_renewal(draft: Draft, name: str, drop_pending: bool) -> Effect:
    """The answer is how many subjects were dropped."""
    gallery = draft.state.gallery(name)
    old, new = require_renewal(gallery)
    pending = distinct_subjects(old.segments)
    if pending.entries and not drop_pending:
        raise RenewalError(
            f"{pending.entries:,} subjects of gallery {name!r} still have templates of the old format; "
            "renew them, or finish with drop_pending"
        )
    successor = np.zeros(pending.entries, np.int64)  # for each pending subject, an enrolment that stays
    going = []
    for rows in gallery.find(pending):
        if rows.collection == 0:
            going.append(rows)
        else:
            successor[rows.owners] = rows.enrolments
    dropped = int(np.count_nonzero(successor == 0))
    draft.put(replace(gallery, collections=(new,), subjects=gallery.subjects - dropped))
    draft.owe_erasure()
    if dropped:
        editing.forget(draft, name, pending.recoded(np.flatnonzero(successor == 0)).canonical())
    effect = Effect(np.array([dropped]))
    if going:
        gone = np.concatenate([rows.enrolments for rows in going])
        successors = successor[np.concatenate([rows.owners for rows in going])]
        stays = successors != 0
        effect.deleted, effect.succeeded, effect.successors = gone[~stays], gone[stays], successors[stays]
    return effect


def cancel_renewal(draft: Draft, name: str) -> Effect:
    gallery = draft.state.gallery(name)
    old, new = require_renewal(gallery)
    if new.live_count:
        raise RenewalError(
            f"the new format of gallery {name!r} holds {new.live_count:,} templates, which cancelling "
            "would lose; finish the renewal"
        )
    draft.put(replace(gallery, collections=(old,)))
    return Effect()
