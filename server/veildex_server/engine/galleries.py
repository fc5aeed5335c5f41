"""Changes to a gallery as a whole: its creation, its settings, and the renewal of its format."""

from dataclasses import replace

import numpy as np

from veildex import limits
from veildex.errors import AlreadyExistsError, LimitError, RenewalError
from veildex.templates import TemplateFormat
from veildex_server.kernels.jit import Ints
from veildex_server.storage.draft import Draft
from veildex_server.storage.state import Collection, Gallery, distinct_subjects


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


def create(
    draft: Draft, name: str, format: TemplateFormat, threshold: int | None, pattern_bits: int, tree: bool
) -> None:
    limits.within("pattern_bits", pattern_bits, 1, limits.PATTERN_BITS_MAX)
    if name in draft.state.galleries:
        raise AlreadyExistsError(f"gallery {name!r} exists already")
    if len(draft.state.galleries) >= limits.GALLERIES_MAX:
        raise LimitError(f"a data folder holds at most {limits.GALLERIES_MAX:,} galleries; drop one first")
    draft.put(Gallery(name, pattern_bits, tree, (Collection(format, checked_threshold(threshold, format)),)))


def update(draft: Draft, name: str, threshold: int | None, tree: bool | None) -> None:
    gallery = draft.state.gallery(name)
    if threshold is not None:
        only = require_one_format(gallery, "a new threshold")
        threshold = checked_threshold(threshold, only.format)
        gallery = gallery.with_collection(0, replace(only, threshold=threshold, calibration=None))
    draft.put(gallery if tree is None else replace(gallery, tree=tree))


def drop(draft: Draft, name: str) -> None:
    draft.drop(draft.state.gallery(name, even_damaged=True).name)


def begin_renewal(draft: Draft, name: str, format: TemplateFormat, threshold: int | None) -> None:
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
    new = Collection(format, checked_threshold(threshold, format))
    if threshold is None and format.without_key() == old.format.without_key():
        new = Collection(format, old.threshold, old.calibration)
    elif threshold is None and old.threshold is not None:
        changes = old.format.without_key().differences(format.without_key())
        raise RenewalError(
            f"more than the key changes ({changes}), so the renewal needs a threshold of its own"
        )
    draft.put(replace(gallery, collections=(old, new)))


def pending_count(gallery: Gallery) -> int:
    if not gallery.in_renewal:
        return 0
    return distinct_subjects(gallery.collections[0].segments).entries


def finish_renewal(draft: Draft, name: str, drop_pending: bool) -> Ints:
    """Returns how many subjects were dropped."""
    gallery = draft.state.gallery(name)
    old, new = require_renewal(gallery)
    pending = distinct_subjects(old.segments)
    if pending.entries and not drop_pending:
        raise RenewalError(
            f"{pending.entries:,} subjects of gallery {name!r} still have templates of the old format; "
            "renew them, or finish with drop_pending"
        )
    gallery = replace(gallery, collections=(new,))
    dropped = np.ones(pending.entries, bool)
    for found in gallery.find(pending):
        dropped[found.owners] = False
    draft.put(replace(gallery, subjects=gallery.subjects - int(dropped.sum())))
    draft.owe_erasure()
    return np.array([dropped.sum()])


def cancel_renewal(draft: Draft, name: str) -> None:
    gallery = draft.state.gallery(name)
    old, new = require_renewal(gallery)
    if new.live_count:
        raise RenewalError(
            f"the new format of gallery {name!r} holds {new.live_count:,} templates, which cancelling "
            "would lose; finish the renewal"
        )
    draft.put(replace(gallery, collections=(old,)))
