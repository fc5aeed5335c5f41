"""Subjects whose time has come. Reads pass over them by the clock, until the writer has deleted them."""

import math
import time
from dataclasses import replace
from datetime import UTC, datetime

from veildex.errors import InvalidInputError
from veildex_server.engine import subjects
from veildex_server.engine.values import Effect
from veildex_server.storage.draft import Draft
from veildex_server.storage.state import Gallery
from veildex_server.storage.texts import Texts

_CLOCKS_APART_S = 60  # A caller's "now" may be so far behind ours.


def require_not_past(moment: float | None, subject: str) -> None:
    """A slip in the year would erase somebody."""
    if moment and moment < time.time() - _CLOCKS_APART_S:
        raise InvalidInputError(
            f"subject {subject!r} would have expired at {datetime.fromtimestamp(moment, UTC):%F %T} UTC, "
            "which has passed; nothing was changed"
        )


def is_due(gallery: Gallery) -> bool:
    return gallery.next_expiry != math.inf and gallery.next_expiry <= time.time()


def expired_subjects(gallery: Gallery) -> Texts:
    now, columns = time.time(), [Texts.of([])]
    for _, segment in gallery.segments():
        if segment.next_expiry <= now:
            columns.append(segment.rows.subjects.take(segment.expired_rows(now)).pruned())
    return Texts.concatenate(columns).canonical()


def present(gallery: Gallery) -> Gallery:
    """The gallery without those who have expired."""
    if not is_due(gallery):
        return gallery
    latest: Gallery = gallery.memo.get("present", gallery)
    if is_due(latest):
        expired = expired_subjects(latest)
        latest = replace(latest.without(latest.find(expired)), subjects=latest.subjects - expired.entries)
        gallery.memo["present"] = latest
    return latest


def delete_expired(draft: Draft, name: str) -> Effect | None:
    gallery = draft.state.galleries.get(name)
    if gallery is None or not is_due(gallery):
        return None
    return subjects.delete(draft, name, expired_subjects(gallery), missing_ok=False)
